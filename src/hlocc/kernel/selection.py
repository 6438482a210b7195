"""The element that one window of a select-and-scatter picks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack

from hlocc.fusion import indexing
from hlocc.hlo.graph import Instruction
from hlocc.index import flat
from hlocc.index.expr import Index
from hlocc.kernel.generator import Generator
from hlocc.kernel.ir import I1, I32, Value

MAX_UNROLLED_WINDOW = 9


class Window:
    """The window that belongs to the element of the source at index `source`."""

    def __init__(self, generator: Generator, instruction: Instruction, source: Index) -> None:
        self.generator, self.b, self.indices = generator, generator.b, generator.memory.indices
        self.instruction, self.source = instruction, source

    def winner(self, lanes: int = 1) -> Value:
        """The number of the element that it picks, or -1 if it holds only padding."""
        b, generator = self.b, self.generator
        operand, _, initial = self.instruction.operands
        best = b.variable(b.splat(generator.element(initial, ()), lanes))
        winner = b.variable(b.constant(I32.with_lanes(lanes), -1))
        is_first = b.variable(b.constant(I1, 1))
        for number, index in self.candidates():
            value = generator.element(operand, index)
            stays = generator.apply(self.instruction["select"], [best.get(), value])[0] & ~is_first.get()
            best.set(b.select(stays, best.get(), value))
            winner.set(b.select(stays, winner.get(), number))
            is_first.set(b.constant(I1, 0))
        return winner.get()

    def candidates(self) -> Iterator[tuple[Value, Index]]:
        """Each element of the window that is not padding, with its number."""
        sizes = tuple(window.size for window in self.instruction["window"])
        if math.prod(sizes) <= MAX_UNROLLED_WINDOW:
            for tap in indexing.points(sizes):
                yield from self._if_inside(tap, sizes)
        else:
            with self.indices.loop("tap", 0, math.prod(sizes)) as number:
                yield from self._if_inside(flat.unflatten(number, sizes), sizes)

    def _if_inside(self, tap: Index, sizes: tuple[int, ...]) -> Iterator[tuple[Value, Index]]:
        b, indices, dims = self.b, self.indices, self.instruction.dims
        steps = zip(self.source, tap, self.instruction["window"], strict=True)
        index = [i * window.stride + k - window.low for i, k, window in steps]
        inside = b.constant(I1, 1)
        for i, n in zip(index, dims, strict=True):
            if i.low < 0 or i.high >= n:
                inside &= b.compare("ult", indices.value(i), n)
        number = b.resize(indices.value(flat.flatten(tap, sizes)), I32, signed=False)
        with ExitStack() as stack:
            if inside.op != "constant" or not inside.number:
                stack.enter_context(b.when(inside))
            yield number, tuple(i.clamp(0, n - 1) for i, n in zip(index, dims, strict=True))
