"""Running reductions, which arrive as a reduce-window as long as its dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hlocc.cpu.tile import Tile
from hlocc.fusion.tiles import Point, at_point
from hlocc.hlo.patterns import scan_of
from hlocc.index.expr import Expr, constant
from hlocc.kernel.generator import reducing_opcode
from hlocc.kernel.indices import lane_of
from hlocc.kernel.ir import Value

LONG_SCAN = 64  # steps, beyond which a float sum restarts in blocks, so that its error grows slowly


def emit_scan(tile: Tile) -> None:
    """Vectors lie along the last dimension. If the scan does too, each vector is scanned in its register."""
    (along,) = tile.stage.whole
    last, lanes = len(tile.spans) - 1, tile.width
    with tile.loops([p for p in range(last) if p != along]) as outer:
        if along == last:
            _Scan(tile, outer, 1).emit(along, 1 if tile.is_plain else lanes)
        else:
            for vector, width in tile.vectors(last, 4 * lanes):
                _Scan(tile, outer | vector, width).emit(along, 1)


class _Scan:
    def __init__(self, tile: Tile, point: Point, width: int) -> None:
        self.tile, self.b, self.point, self.width = tile, tile.b, point, width
        self.root = tile.stage.roots[0]
        self.scan = self.root.instruction
        self.neutral = tile.generator.start(self.scan)[0]
        self.is_backwards = (scan_of(self.scan) or (0, False))[1]

    def _combine(self, x: Value, y: Value) -> Value:
        """`x` is from the elements met first."""
        x, y = (y, x) if self.is_backwards else (x, y)
        return self.tile.generator.combine(self.scan, [x], [y])[0]

    def emit(self, along: int, lanes: int) -> None:
        b, size = self.b, self.tile.stage.dims[along]
        neutral = b.splat(self.neutral, max(lanes, self.width))
        steps, rest = divmod(size, lanes)
        is_blocked = steps > LONG_SCAN and self.scan.dtype.is_float and reducing_opcode(self.scan) == "add"
        length = max(math.isqrt(steps), LONG_SCAN // 2) if is_blocked else max(steps, 1)
        carry = b.variable(neutral)
        with self.tile.indices.loop("block", 0, math.ceil(steps / length)) as block:
            base = carry.get() if is_blocked else None
            carry.set(neutral)
            for step in self._steps(block * length, length, steps):
                carry.set(self._step(along, step * lanes, lanes, carry.get(), base))
            if base:
                carry.set(self._combine(base, carry.get()))
        if rest:
            self._step(along, constant(size - rest), rest, b.extract(carry.get(), 0), None)

    def _steps(self, start: Expr, length: int, limit: int) -> Iterator[Expr]:
        if limit:
            with self.tile.indices.run("step", start, length, limit) as step:
                yield step

    def _step(self, along: int, start: Expr, lanes: int, carry: Value, base: Value | None) -> Value:
        """Scan `lanes` elements, and give the next carry."""
        b, tile = self.b, self.tile
        position = start + lane_of(lanes).expr
        position = tile.stage.dims[along] - 1 - position if self.is_backwards else position
        index = at_point(self.root.at, self.point | {tile.stage.variables[along]: position})
        prefix = b.splat(tile.generator.element(self.scan.operands[0], index), max(lanes, self.width))
        half = 1
        while half < lanes:  # the upper half of each block takes in the last of the lower half
            sources = [lane // half * half - 1 if lane & half else lanes for lane in range(lanes)]
            prefix = self._combine(b.shuffle(prefix, sources, b.splat(self.neutral, lanes)), prefix)
            half *= 2
        running = self._combine(carry, prefix)
        tile.memory.store(tile.views[self.scan], index, self._combine(base, running) if base else running)
        return self._combine(carry, b.shuffle(prefix, [lanes - 1] * lanes)) if lanes > 1 else running
