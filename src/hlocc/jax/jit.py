"""`hlocc.jit`: JAX traces a function and lowers it to HLO, and hlocc compiles and runs that."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from hlocc import compiler
from hlocc.errors import ArgumentError, UnsupportedError
from hlocc.options import Options

try:
    import jax
    from jax._src import api_util, config

    from hlocc.jax import leaves
except ModuleNotFoundError as error:
    raise UnsupportedError(f"hlocc.jit needs JAX: {error}", hint="pip install 'hlocc[jax]'") from None

_flatten = jax.tree_util.default_registry.flatten
_is_tracing = ContextVar("hlocc.jit is tracing", default=False)


def jit(fn: Callable[..., Any] | None = None, /, **keywords: Any) -> Any:
    """Like `jax.jit`, with hlocc in place of XLA. Use it as `jit(fn, ...)`, `@jit` or `@jit(...)`.

    The keywords are `static_argnums`, `static_argnames`, `donate_argnums`, `donate_argnames` and hlocc's options.
    """
    return functools.partial(Jitted, **keywords) if fn is None else Jitted(fn, **keywords)


class Jitted:
    """A function, and what has been compiled for each kind of arguments that it has met."""

    def __init__(
        self,
        fn: Callable[..., Any],
        /,
        static_argnums: int | Sequence[int] | None = None,
        static_argnames: str | Iterable[str] | None = None,
        donate_argnums: int | Sequence[int] | None = None,
        donate_argnames: str | Iterable[str] | None = None,
        target: str = "cpu",
        **options: object,
    ) -> None:
        Options.resolve(target, options)  # a bad option is an error here, not at the first call
        functools.update_wrapper(self, fn, updated=())
        self._target, self._options = target, options
        self._static_numbers, self._static_names = _numbers_and_names(fn, static_argnums, static_argnames)
        static: dict[str, Any] = {"static_argnums": self._static_numbers, "static_argnames": self._static_names}
        self._traceable = jax.jit(fn, keep_unused=True, **static)
        self._donating = jax.jit(
            fn, keep_unused=True, donate_argnums=donate_argnums, donate_argnames=donate_argnames, **static
        )
        self._compiled: dict[Hashable, _Compiled] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._static_numbers or self._static_names:
            static, dynamic = self._split(args, kwargs)
        else:
            static, dynamic = (), (args, kwargs)
        values, tree = _flatten(dynamic)
        key = (tree, static, config.trace_context(), *map(leaves.kind_of, values))
        compiled = self._compiled.get(key)
        if compiled is None:
            if _is_tracing.get():  # the outer hlocc.jit compiles this function with the rest
                return self._traceable(*args, **kwargs)
            compiled = self._compiled[key] = self._specialize(args, kwargs, values)
        return compiled.call(values)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, Any]]:
        """The static arguments as part of a key, and the others. 1, 1.0 and True are equal, so types count too."""
        positional, named = list(args), dict(kwargs)
        static: list[tuple[int | str, type, Any]] = []
        for number in self._static_numbers:
            if -len(args) <= number < len(args):
                static.append((number, type(args[number]), args[number]))
                positional[number] = None
        static += [(name, type(kwargs[name]), named.pop(name)) for name in self._static_names if name in kwargs]
        for place, kind, value in static:
            try:
                hash(value)
            except TypeError:
                raise ArgumentError(
                    f"static argument {place} must be hashable, and this {kind.__name__} is not"
                ) from None
        return tuple(static), (positional, named)

    def _specialize(self, args: tuple[Any, ...], kwargs: dict[str, Any], values: list[Any]) -> _Compiled:
        token = _is_tracing.set(True)
        try:
            traced = self._donating.trace(*args, **kwargs)
            donated = [number for number, info in enumerate(jax.tree.leaves(traced.args_info)) if info.donated]
            if donated and not any(leaves.can_be_overwritten(values[number]) for number in donated):
                # An alias to an argument that cannot be overwritten would only add a copy.
                traced, donated = self._traceable.trace(*args, **kwargs), []
        finally:
            _is_tracing.reset(token)
        name = traced.fun_name
        if any(isinstance(value, jax.core.Tracer) for value in (*values, *traced._consts)):
            raise UnsupportedError(
                f"{name} is under hlocc.jit, and was called inside a JAX transformation",
                hint="put hlocc.jit outermost, as in hlocc.jit(jax.grad(f))",
            )
        lowered = traced.lower(lowering_platforms=("cpu",))
        if any(lowered._lowering.compile_args[effect] for effect in ("host_callbacks", "ordered_effects", "mut")):
            raise UnsupportedError(f"{name} has side effects (a callback, a print or a Ref), which are not supported")
        text = lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)
        executable = compiler.compile(text, self._target, **self._options)
        if donated:
            return _Compiled(functools.partial(executable, donate=donated), traced, values)
        return _Compiled(executable, traced, values)


class _Compiled:
    """An executable, and how to carry leaves to it and back."""

    def __init__(self, run: Callable[..., Any], traced: Any, values: list[Any]) -> None:
        self._run = run
        converters = map(leaves.to_numpy, values, traced.jaxpr.in_avals)
        self._conversions = [(number, convert) for number, convert in enumerate(converters) if convert]
        self._wrappers = [leaves.from_numpy(aval) for aval in traced.jaxpr.out_avals]
        self._unflatten = traced.out_tree.unflatten

    def call(self, values: list[Any]) -> Any:
        for number, convert in self._conversions:
            values[number] = convert(values[number])
        results = self._run(*values)
        if type(results) is tuple:
            return self._unflatten([wrap(result) for wrap, result in zip(self._wrappers, results, strict=True)])
        return self._unflatten([self._wrappers[0](results)])


def _numbers_and_names(fn: Callable[..., Any], numbers: Any, names: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """As in JAX, an argument chosen by position is chosen by name too, and the other way round."""
    if numbers is None and names is None:
        return (), ()
    return api_util.infer_argnums_and_argnames(inspect.signature(fn), numbers, names)
