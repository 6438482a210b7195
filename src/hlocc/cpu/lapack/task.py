"""The frame of a LAPACK kernel: its arrays and its workspace."""

from __future__ import annotations

from collections.abc import Mapping

from hlocc.errors import Span
from hlocc.hlo.lapack import Problem
from hlocc.hlo.shapes import Shape
from hlocc.kernel import formats
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I8, I64, POINTER, Pointer, Value
from hlocc.memory import arena


def scalars(shape: Shape) -> int:
    """A complex number counts as two."""
    return shape.size * (1 + shape.dtype.is_complex)


class Task:
    def __init__(self, b: Builder, problem: Problem, span: Span | None) -> None:
        self.b, self.problem, self.span = b, problem, span
        table = b.settle(Pointer(b.parameter("buffers", POINTER), POINTER))
        self.number = b.parameter("task", I64)
        self._workspace = Pointer(b.parameter("workspace", POINTER), I8)
        self.workspace_bytes = 0
        self.imports: list[str] = []
        self.largest = max(shape.size for shape in problem.operands.values())

        def arrays(shapes: Mapping[str, Shape], first: int) -> dict[str, Pointer]:
            return {
                name: Pointer(b.load(table, k), formats.memory_type(shape.dtype.real))
                for k, (name, shape) in enumerate(shapes.items(), first)
            }

        self._operands, self._results = arrays(problem.operands, 0), arrays(problem.results, len(problem.operands))

    def operand(self, name: str, member: Value) -> Pointer:
        """Of one member of the batch."""
        return self.b.advance(self._operands[name], member * scalars(self.problem.operands[name]))

    def result(self, name: str, member: Value) -> Pointer:
        step = 0 if name in self.problem.skipped else scalars(self.problem.results[name])
        return self.b.advance(self._results[name], member * step)

    def reserve(self, shape: Shape) -> Pointer:
        """Part of the workspace."""
        address = self.b.advance(self._workspace, self.workspace_bytes).address
        self.workspace_bytes += arena.aligned(max(shape.bytes, 1))
        return Pointer(address, formats.memory_type(shape.dtype.real))
