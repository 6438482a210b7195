"""A JAX primitive that calls a function compiled by hlocc from inside a program compiled by XLA.

It is one of JAX's call primitives. So differentiating or batching it gives more calls of the same kind, and those
compile through hlocc too.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
from jax._src import core, ffi
from jax._src import linear_util as lu
from jax._src.interpreters import ad, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.state.types import AbstractRef

from hlocc.errors import Error, UnsupportedError
from hlocc.jax import sites
from hlocc.jax.ffi import native
from hlocc.jax.lifetimes import forever, new_capsule
from hlocc.jax.pjrt.client import is_hlocc
from hlocc.jax.programs import JaxProgram
from hlocc.options import Options

_TARGET = "hlocc_run"

_call: Any = core.ClosedCallPrimitive("hlocc")
_is_for_hlocc = ContextVar("hlocc will compile what is being lowered", default=False)
_programs: dict[str, JaxProgram] = forever({})  # XLA may still be running one after its caller has been dropped
_serial_numbers = itertools.count()


def call(traced: Any, leaves: Sequence[Any], options: Options) -> Any:
    """Call a traced function on the leaves of its arguments, and have hlocc compile it."""
    params = _call.get_bind_params({"call_jaxpr": traced.jaxpr, "options": options, "name": traced.fun_name})
    return traced.out_tree.unflatten(_call.bind(*traced._consts, *leaves, **params))


def can_pass_through_xla(program: JaxProgram) -> bool:
    return not any(map(sites.is_packed_by_xla, program.runnable.parameters + program.runnable.results))


def compile_traced(traced: Any, options: Options) -> tuple[JaxProgram, Any]:
    """A program, and the details of its lowering."""
    with _lowering_for_hlocc():
        lowered = traced.lower(lowering_platforms=("cpu",))
    details = lowered._lowering.compile_args
    return JaxProgram(lowered.compiler_ir(), details["host_callbacks"], options), details


@contextmanager
def _lowering_for_hlocc() -> Iterator[None]:
    token = _is_for_hlocc.set(True)
    try:
        yield
    finally:
        _is_for_hlocc.reset(token)


def _lower(context: Any, *operands: Any, call_jaxpr: Any, options: Options, name: str) -> Sequence[Any]:
    backend = context.module_context.get_backend(optional=True)
    if _is_for_hlocc.get() or (backend and is_hlocc(backend)):
        return mlir.core_call_lowering(context, *operands, name=name, call_jaxpr=call_jaxpr)  # type: ignore[no-any-return]
    if any(isinstance(aval, AbstractRef) for aval in context.avals_in):
        raise UnsupportedError("a function under hlocc.jit cannot take a Ref")
    traced = jax.jit(core.jaxpr_as_fun(call_jaxpr), keep_unused=True).trace(*map(_abstract, call_jaxpr.in_avals))
    program, details = compile_traced(traced, options)
    if not can_pass_through_xla(program):
        raise UnsupportedError("XLA cannot pass types narrower than a byte to or from a function under hlocc.jit")

    ordered = details["ordered_effects"]
    tokens = [core.abstract_token] * len(ordered)
    with_tokens = context.replace(avals_in=[*tokens, *context.avals_in], avals_out=[*tokens, *context.avals_out])
    lowering = ffi.build_ffi_lowering_function(_TARGET, has_side_effect=bool(call_jaxpr.effects))
    key = _publish(program, is_unique=bool(details["host_callbacks"]))
    results = lowering(with_tokens, *map(context.tokens_in.get, ordered), *operands, key=key).results
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet(dict(zip(ordered, results, strict=False)))))
    return list(results)[len(ordered) :]


def _abstract(aval: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)  # type: ignore[no-untyped-call]


def _publish(program: JaxProgram, is_unique: bool) -> str:
    """The key by which XLA finds the program. Programs with equal text may differ in their callbacks."""
    _register_handler()
    key = (f"{next(_serial_numbers):08x}" * is_unique + program.key)[: native.KEY_LENGTH]
    if _programs.setdefault(key, program) is program:
        native.add_entry(key, ctypes.addressof(program.runnable.table))
    return key


@functools.cache
def _register_handler() -> None:
    native.provide("describe_failure", _describe_failure)
    jax.ffi.register_ffi_target(_TARGET, new_capsule(native.addresses()["run_for_xla"]), platform="cpu")


def _describe_failure(key: int, status: int) -> int:
    program = _programs.get(ctypes.string_at(key, native.KEY_LENGTH).decode())
    try:
        if program is None:
            raise Error("this program calls a function under hlocc.jit that another process compiled")
        program.fail(status)
    except BaseException as error:
        return sites.lasting_message(str(error) or type(error).__name__)


def _run_eagerly(fn: lu.WrappedFun, *operands: Any, **params: Any) -> Any:
    return jax.jit(lambda *tracers: _call.bind(*tracers, subfuns=(fn,), **params))(*operands)


def _transpose(cotangents: Any, *operands: Any, call_jaxpr: Any, **params: Any) -> None:
    jaxpr = pe.convert_constvars_jaxpr(call_jaxpr.jaxpr)
    transpose: Callable[..., None] = ad.call_transpose_fancy
    transpose(_call, cotangents, *call_jaxpr.consts, *operands, call_jaxpr=jaxpr, **params)


def _types(*avals: Any, call_jaxpr: Any, **params: Any) -> Any:
    return call_jaxpr.out_avals, core.positional_effects(call_jaxpr)


_call.def_impl(_run_eagerly)
_call.def_effectful_abstract_eval(_types)
core.custom_typechecks[_call] = _types
ad.fancy_transposes[_call] = _transpose
pe.dce_rules[_call] = pe.dce_rules[core.closed_call_p]
pe.partial_eval_jaxpr_custom_rules[_call] = pe.partial_eval_jaxpr_custom_rules[core.closed_call_p]
mlir.register_lowering(_call, _lower, platform="cpu", cacheable=False)
