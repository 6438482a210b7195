"""Scatter: one window of updates after another, in order, so that results repeat.

To share the work, every task reads all the indices and applies the updates that land in rows of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.cpu.tile import Tile
from hlocc.fusion import cost, indexing
from hlocc.fusion.tiles import Point, at_point
from hlocc.index import flat
from hlocc.index.expr import Expr
from hlocc.kernel.ir import I1, I64, Value

BATCH = 256  # windows that a task sifts at a time
OWNED_ROWS = 16  # in a row, so that tasks seldom share a cache line


def emit_scatter(tile: Tile) -> None:
    _Scatter(tile).emit()


class _Scatter:
    def __init__(self, tile: Tile) -> None:
        self.tile, self.b, self.indices = tile, tile.b, tile.indices
        self.root = tile.stage.roots[0]
        self.scatter = scatter = self.root.instruction
        self.starts, self.offsets = indexing.scatter_reads(scatter, self.root.at)
        self.moved = scatter["scatter_dims_to_operand_dims"]
        # The last start at which a window still fits.
        self.limits = [scatter.operands[0].dims[d] - 1 - self.offsets[d].high for d in self.moved]
        inside = {variable for d in scatter["update_window_dims"] for variable in self.root.at[d].variables}
        self.window = [p for p, variable in enumerate(tile.stage.variables) if variable in inside]
        self.outer = [p for p in range(len(tile.spans)) if p not in self.window]

    def emit(self) -> None:
        if self.tile.tasks > 1:
            with self._owned_windows() as point:
                self._apply(point)
        else:
            with self.tile.loops(self.outer) as point, self.b.when(self._fits(point)):
                self._apply(point)

    def _start_values(self, point: Point) -> list[Value]:
        element = self.tile.generator.element
        return [
            self.b.resize(element(array, at_point(at, point)), I64, array.dtype.is_signed) for array, at in self.starts
        ]

    def _fits(self, point: Point) -> Value:
        fits = self.b.constant(I1, 1)
        for start, limit in zip(self._start_values(point), self.limits, strict=True):
            fits &= self.b.compare("ule", start, limit)
        return fits

    def _point(self, number: Expr) -> Point:
        stage = self.tile.stage
        index = flat.unflatten(number, [stage.dims[p] for p in self.outer])
        return {stage.variables[p]: at for p, at in zip(self.outer, index, strict=True)}

    @contextmanager
    def _owned_windows(self) -> Iterator[Point]:
        """Which task owns a window is as good as random, so they are sifted into a list without branching."""
        b, tile = self.b, self.tile
        count = math.prod(tile.stage.dims[p] for p in self.outer)
        owned = b.local(I64, BATCH)
        with self.indices.loop("batch", 0, math.ceil(count / BATCH)) as batch:
            found = b.variable(b.constant(I64, 0))
            with self.indices.run("window", batch * BATCH, BATCH, count) as number:
                point = self._point(number)
                row = b.binary("udiv", self._start_values(point)[0], OWNED_ROWS)
                is_mine = b.compare("eq", b.binary("urem", row, tile.tasks), self.indices.value(tile.task))
                b.store(owned, found.get(), self.indices.value(number))
                found.set(found.get() + b.resize(is_mine & self._fits(point), I64, signed=False))
            with b.loop("owned", 0, found.get()) as k:
                yield self._point(self.indices.symbol("window", b.load(owned, k), 0, count - 1))

    def _apply(self, outer: Point) -> None:
        tile, offsets = self.tile, list(self.offsets)
        for d, start, limit in zip(self.moved, self._start_values(outer), self.limits, strict=True):
            offsets[d] += self.indices.symbol("start", start, 0, limit)
        views = [tile.views[output] for output in self.root.outputs]
        last = self.window[-1] if self.window else None
        if last is not None and tile.stage.variables[last] not in offsets[-1].variables:
            last = None
        lanes = tile.width * (2 if cost.operations(tile.stage) > 12 else 4)
        with tile.loops([p for p in self.window if p != last]) as inner:
            for vector, _ in tile.vectors(last, lanes):
                point = outer | inner | vector
                at, source = at_point(tuple(offsets), point), at_point(self.root.at, point)
                updates = [tile.generator.element(array, source) for array in self.scatter.operands[-len(views) :]]
                old = [tile.memory.load(view, at) for view in views]
                for view, value in zip(
                    views, tile.generator.apply(self.scatter["to_apply"], old + updates), strict=True
                ):
                    tile.memory.store(view, at, value)
