"""Select-and-scatter, the gradient of pooling: each window picks one element, which receives the source's value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hlocc.cpu.tile import Tile
from hlocc.fusion import indexing
from hlocc.fusion.tiles import Point, at_point
from hlocc.index import flat
from hlocc.index.expr import Expr, Index
from hlocc.kernel.ir import I1, I32, Value

MAX_UNROLLED_WINDOW = 9


def emit_select_and_scatter(tile: Tile) -> None:
    """Vectors lie along the last dimension that no window slides over."""
    stage, root = tile.stage, tile.stage.roots[0]
    still = [p for p in range(len(stage.dims)) if p not in stage.whole]
    vector = still.pop() if still else None
    lanes = 2 * tile.width
    outside = [p for p in still if p < min(stage.whole, default=0)]
    with tile.loops(outside) as outer:
        initial = tile.generator.element(root.instruction.operands[2], ())
        last = len(stage.dims) - 1 if len(outside) < len(stage.dims) else None
        with tile.loops([p for p in range(last or 0) if p not in outside]) as inner:
            for here, _ in tile.vectors(last, lanes):
                tile.memory.store(tile.views[root.instruction], at_point(root.at, outer | inner | here), initial)
        with tile.loops([p for p in still if p not in outside]) as inner, _windows(tile) as window:
            for here, width in tile.vectors(vector, lanes):
                _Window(tile, outer | inner | here, window, width).emit()


@contextmanager
def _windows(tile: Tile) -> Iterator[dict[int, Expr]]:
    """Loops over the source, along the dimensions that windows slide over."""
    instruction = tile.stage.roots[0].instruction
    with ExitStack() as stack:
        yield {
            d: stack.enter_context(tile.indices.loop("window", 0, instruction.operands[1].dims[d]))
            for d, window in enumerate(instruction["window"])
            if window[:4] != (1, 1, 0, 0)
        }


class _Window:
    def __init__(self, tile: Tile, point: Point, window: dict[int, Expr], width: int) -> None:
        self.tile, self.b, self.width = tile, tile.b, width
        root = tile.stage.roots[0]
        self.instruction = root.instruction
        self.source = tuple(window[d] if d in window else i.substitute(point) for d, i in enumerate(root.at))

    def emit(self) -> None:
        b, generator, memory = self.b, self.tile.generator, self.tile.memory
        operand, source, initial = self.instruction.operands
        best = b.variable(b.splat(generator.element(initial, ()), self.width))
        winner = b.variable(b.constant(I32.with_lanes(self.width), -1))
        is_first = b.variable(b.constant(I1, 1))
        for number, index in self._candidates():
            value = generator.element(operand, index)
            stays = generator.apply(self.instruction["select"], [best.get(), value])[0] & ~is_first.get()
            best.set(b.select(stays, best.get(), value))
            winner.set(b.select(stays, winner.get(), number))
            is_first.set(b.constant(I1, 0))

        update, view = generator.element(source, self.source), self.tile.views[self.instruction]
        for number, index in self._candidates():
            old = memory.load(view, index)
            (new,) = generator.apply(self.instruction["scatter"], [old, update])
            memory.store(view, index, b.select(b.compare("eq", winner.get(), number), new, old))

    def _candidates(self) -> Iterator[tuple[Value, Index]]:
        """Each element of the window that is not padding, with its number."""
        sizes = tuple(window.size for window in self.instruction["window"])
        if math.prod(sizes) <= MAX_UNROLLED_WINDOW:
            for tap in indexing.points(sizes):
                yield from self._if_inside(tap, sizes)
        else:
            with self.tile.indices.loop("tap", 0, math.prod(sizes)) as number:
                yield from self._if_inside(flat.unflatten(number, sizes), sizes)

    def _if_inside(self, tap: Index, sizes: tuple[int, ...]) -> Iterator[tuple[Value, Index]]:
        b, indices, dims = self.b, self.tile.indices, self.instruction.dims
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
