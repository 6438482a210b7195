"""From a module that JAX has lowered to a program in this process, by way of the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir

from hlocc.compiler import Compilation
from hlocc.errors import Source
from hlocc.llvm.target import machine_for
from hlocc.options import Options
from hlocc.runtime import cache
from hlocc.runtime.library import library
from hlocc.runtime.program import Program


class JaxProgram:
    def __init__(self, module: ir.Module, callbacks: Sequence[Callable[..., Any]], options: Options) -> None:
        machine = machine_for(options)
        self.key = cache.key(module.operation.get_asm(assume_verified=True), options, machine)
        image = cache.get(self.key) if options.cache else None
        if image is None:
            computation = _jax.mlir.mlir_module_to_xla_computation(mlir.module_to_bytecode(module))
            image = Compilation(Source("x", computation.as_hlo_text(True)), options).image()
            if options.cache:
                cache.put(self.key, image)
        self.name, self.aliases = image.signature.name, image.signature.aliases
        self.code_bytes = sum(map(len, image.objects))
        self.runnable = Program(image, machine.threads, library(options.cache))

    def fail(self, status: int) -> NoReturn:
        self.runnable.table.fail(status)
