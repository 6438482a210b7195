"""Reductions across tiles. Each task keeps a partial result, and those are combined in a fixed order.

Every level adds only a few dozen terms one after another, so that the error of a sum grows slowly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlocc.cpu.nest import LONG_SUM
from hlocc.cpu.streaming import STREAMS
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Kind
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.index.expr import ZERO, Expr, Index
from hlocc.kernel import formats
from hlocc.kernel.access import Memory, View
from hlocc.kernel.generator import Generator
from hlocc.kernel.indices import lane_of, vector_runs
from hlocc.kernel.ir import Pointer, Value
from hlocc.memory.assignment import partial_offsets

TASKS_TOGETHER = 8

Totals = dict[Instruction, View]


class Partials:
    def __init__(self, kernel: Kernel, memory: Memory, workspace: Pointer) -> None:
        self.kernel, self.memory, self.workspace = kernel, memory, workspace
        self.b, self.indices = memory.b, memory.indices
        self.offsets, self.share = partial_offsets(kernel)

    def of_task(self, task: Expr) -> Totals:
        return {reduction: self._view(reduction, task) for reduction in self.offsets}

    def tiles_together(self, count: int) -> int:
        """How many of a task's `count` tiles may add to one total."""
        kernel, additions = self.kernel, 0
        for stage in filter(kernel.accumulates, kernel.stages):
            terms = math.prod(stage.dims[p] for p in stage.reduced)
            is_chunked = stage.kind is Kind.LOOP and len(stage.dims) - 1 not in stage.reduced
            additions = max(additions, count, terms // kernel.tasks // STREAMS if is_chunked else 0)
        return max(count * math.isqrt(additions) // additions, 1) if additions > LONG_SUM else count

    def start(self, totals: Totals) -> None:
        for reduction, view in totals.items():
            for index in self._elements(reduction):
                self.memory.store(_flat(view), index, self._initial(reduction))

    def add(self, totals: Totals, parts: Totals) -> None:
        for reduction, view in totals.items():
            for index in self._elements(reduction):
                total, part = (self.memory.load(_flat(each), index) for each in (view, parts[reduction]))
                self.memory.store(_flat(view), index, self._combine(reduction, total, part))

    def finish(self, results: Totals) -> None:
        for reduction in self.offsets:
            for index in self._elements(reduction):
                total = self._over_tasks(reduction, index, ZERO, self.kernel.tasks)
                self.memory.store(_flat(results[reduction]), index, total)

    def _over_tasks(self, reduction: Instruction, index: Index, first: Expr, tasks: int) -> Value:
        if tasks == 1:
            return self.memory.load(_flat(self._view(reduction, first)), index)
        lane = index[0].lane
        total = self.b.variable(self.b.splat(self._initial(reduction), lane.high + 1 if lane else 1))
        for start, count in self.indices.blocks(tasks, TASKS_TOGETHER if tasks > 2 * TASKS_TOGETHER else 1):
            part = self._over_tasks(reduction, index, first + start, count)
            total.set(self._combine(reduction, total.get(), part))
        return total.get()

    def _view(self, reduction: Instruction, task: Expr) -> View:
        start = self.indices.advance(self.workspace, task * self.share + self.offsets[reduction])
        return View(start._replace(element=formats.memory_type(reduction.dtype)), reduction.shape)

    def _initial(self, reduction: Instruction) -> Value:
        return Generator(self.memory, reduction.operands[1:], {}).start(reduction)[0]

    def _combine(self, reduction: Instruction, x: Value, y: Value) -> Value:
        return Generator(self.memory, (), {}).combine(reduction, [x], [y])[0]

    def _elements(self, reduction: Instruction) -> Iterator[Index]:
        width = self.b.machine.vector_bytes // 4
        for start, lanes in self.indices.blocks(reduction.size, 2 * width):
            yield from ((start + at + lane_of(run).expr,) for at, run in vector_runs(lanes, width))


def _flat(view: View) -> View:
    return view._replace(shape=Shape(view.shape.dtype, (view.shape.size,)))
