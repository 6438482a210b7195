"""Running a module on XLA:CPU, by way of jaxlib."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from hlocc import hlo
from hlocc.checking.editing import edit_module
from hlocc.errors import MissingExtraError, UnsupportedError
from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction, Module
from hlocc.hlo.lapack import problem_of
from hlocc.reference import Value, leaves, nest


def require_jax() -> None:
    if not find_spec("jax"):
        raise MissingExtraError("running XLA", "jax")


class XlaProgram:
    """A module that XLA has compiled. If XLA refuses it, that is an UnsupportedError."""

    def __init__(self, module: Module, **compiler_options: Any) -> None:
        require_jax()
        import jax
        from jax._src import compiler
        from jaxlib import _hlo, _jax
        from jaxlib.cpu import _lapack

        if any(problem_of(x) for each in module.computations() for x in each.instructions if x.opcode == "custom-call"):
            _lapack.initialize()  # JAX does this as it traces; without it, XLA calls a null pointer
        self._jax: Any = jax
        self._result_shape = module.entry.root.shape
        self._device = jax.devices("cpu")[0]
        options = compiler.get_compile_options(1, 1, env_options_overrides=compiler_options)
        try:
            proto = _hlo.hlo_module_from_text(text_for_xla(module)).as_serialized_hlo_module_proto()
            stablehlo = _jax.mlir.hlo_to_stablehlo(proto)
            self._program = self._device.client.compile_and_load(stablehlo, _jax.DeviceList((self._device,)), options)
        except RuntimeError as error:
            raise UnsupportedError(f"XLA refuses the module: {error}") from None

    def __call__(self, *arguments: Value) -> Value:
        return nest(self._result_shape, [np.array(result) for result in self.execute(self.put(arguments))])

    @property
    def temporary_bytes(self) -> int:
        return int(self._program.get_compiled_memory_stats().temp_size_in_bytes)

    def put(self, arguments: Sequence[Value]) -> list[Any]:
        """Hand the arguments to XLA, so that `execute` can be timed alone."""
        with self._jax.enable_x64():
            return [self._jax.device_put(array, self._device) for array in leaves(arguments)]

    def execute(self, buffers: list[Any]) -> list[Any]:
        """Run, and wait for the results."""
        return [result.block_until_ready() for result in self._program.execute(buffers)]


def text_for_xla(module: Module) -> str:
    """The module as jaxlib takes it: calls in place of fusions, and no tuples or layouts in the entry's signature."""
    entry = edit_module(module, _fusion_as_call).entry

    def flat_entry(*arrays: Instruction) -> Instruction:
        remaining = iter(arrays)
        arguments = [ops.nest(parameter.shape, remaining) for parameter in entry.parameters]
        call = Instruction("call", entry.root.shape, arguments, {"to_apply": entry})
        return ops.make_tuple(ops.leaves(call))

    shapes = [leaf.without_layout() for parameter in entry.parameters for leaf in parameter.shape.leaves()]
    return hlo.to_text(Module(module.name, ops.computation("flat_entry", shapes, flat_entry), tables=module.tables))


def _fusion_as_call(instruction: Instruction) -> Instruction:
    if instruction.opcode != "fusion":
        return instruction
    return Instruction("call", instruction.shape, instruction.operands, {"to_apply": instruction["calls"]})
