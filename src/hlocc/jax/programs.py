"""From a module that JAX has lowered to a program in this process, by way of the cache."""

from __future__ import annotations

import ctypes
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir

from hlocc import hlo, natives
from hlocc.errors import Error, Source, UnsupportedError
from hlocc.hlo.graph import Instruction, Module
from hlocc.jax import callbacks, places, sites
from hlocc.jax.ffi import handlers
from hlocc.llvm.target import machine_for, why_host_cannot_run
from hlocc.options import Options
from hlocc.passes.expand import boundary_shapes
from hlocc.passes.expand.building import translate
from hlocc.runtime import cache, compiling
from hlocc.runtime.abi import Image
from hlocc.runtime.collectives.team import Team
from hlocc.runtime.library import library
from hlocc.runtime.program import Program

if TYPE_CHECKING:
    from hlocc.compiler import Compilation

_CALLBACK, _HANDLER = map(natives.symbol_of, (sites.CALLBACK, sites.HANDLER))
natives.BOUND_WHEN_LOADED.update((sites.CALLBACK, sites.HANDLER))


class JaxProgram:
    def __init__(
        self, module: ir.Module, functions: Sequence[callbacks.Callback], options: Options, partitioned: Any = None
    ) -> None:
        """`partitioned` is the HloModule that each device runs, if `module` is sharded."""
        machine = machine_for(options)
        if reason := why_host_cannot_run(machine):
            raise UnsupportedError(f"cannot run this program: {reason}")
        self._options, self._bytecode = options, _bytecode(module)
        self.partitioned_proto: bytes = partitioned.as_serialized_hlo_module_proto() if partitioned else b""
        # This text has no source locations, so a program is found again wherever it is traced from.
        text = str(module.operation.get_asm(assume_verified=True, use_local_scope=True))
        if partitioned:
            text += f"{partitioned.spmd_parameters_shardings} {partitioned.spmd_output_sharding}"
        self.key = cache.key(text, options, machine)
        image = cache.get(self.key) if options.cache else None
        if image is None:
            with compiling.undisturbed(), self._compilation() as compilation:
                image = compilation.image()
            if options.cache:
                cache.put(self.key, image)
        self.name, self.aliases = image.signature.name, image.signature.aliases
        self.code_bytes = sum(map(len, image.objects))
        self.runnable = Program(image, machine.threads, library(options.cache), self._bind(image, functions))
        self.team = Team(image, self.runnable, options.cache) if image.grid != (1, 1) else None

    def optimized_hlo(self) -> str:
        with self._compilation() as compilation:
            return compilation.hlo

    def fail(self, status: int) -> NoReturn:
        """Raise the error that a run's status stands for."""
        sites.raise_failure()
        fail: Callable[[int], NoReturn] = self.runnable.table.fail
        fail(status)

    @contextmanager
    def _compilation(self) -> Iterator[Compilation]:
        """Metadata would double the text to parse, so only errors look at it."""
        from hlocc.compiler import Compilation  # slow to load, and a warm cache never needs it

        if self.partitioned_proto:
            computation = _hlo.XlaComputation(self.partitioned_proto)
        else:
            computation = _jax.mlir.mlir_module_to_xla_computation(self._bytecode)
        text = computation.as_hlo_text(print_large_constants=True)
        try:
            module = _row_major(hlo.parse(Source(f"{computation.name()} (as HLO)", text)))
            yield Compilation(translate(module, _redirect) if "custom-call" in text else module, self._options)
        except Error as error:
            places.point_at_python(error, computation.get_hlo_module().to_string())
            raise error.with_traceback(None) from None

    def _bind(self, image: Image, functions: Sequence[callbacks.Callback]) -> dict[str, int]:
        bound: dict[str, Any] = {}
        if _CALLBACK in image.imports:
            self._callback_target = callbacks.new_target(functions)
            bound[_CALLBACK] = ctypes.cast(self._callback_target, ctypes.c_void_p).value
        if _HANDLER in image.imports:
            bound[_HANDLER] = handlers.caller()
        return bound


def _bytecode(module: ir.Module) -> bytes:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return stream.getvalue()


def _row_major(module: Module) -> Module:
    """JAX expects this of arguments and results, whatever layouts the conversion to HLO has made up for them."""
    parameters, result = boundary_shapes(module)
    return replace(
        module, entry_layout=(tuple(shape.without_layout() for shape in parameters), result.without_layout())
    )


def _redirect(original: Instruction, instruction: Instruction) -> Instruction:
    if not sites.is_site(instruction):
        return instruction
    redirected = sites.redirect(instruction)
    if redirected["custom_call_target"] == sites.HANDLER:
        handlers.handler_for(instruction["custom_call_target"], instruction.span)
    return redirected
