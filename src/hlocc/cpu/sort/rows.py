"""What the sorts share: each finds the order of a row's positions, and only then moves the operands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlocc.cpu.tile import Tile
from hlocc.fusion.tiles import Point, at_point
from hlocc.hlo.dtypes import S32, S64
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import Expr, Index
from hlocc.kernel import elementwise, formats
from hlocc.kernel.indices import lane_of
from hlocc.kernel.ir import I32, I64, Pointer, Value


class Rows:
    """The row of a sort's operands at `point`, or `width` rows if there is a lane in it."""

    def __init__(self, tile: Tile, point: Point, width: int = 1) -> None:
        self.tile, self.b, self.point, self.width = tile, tile.b, point, width
        self.root = tile.stage.roots[0]
        self.sort = self.root.instruction
        (self.dimension,) = self.sort["dimensions"]
        self.length: int = self.sort.operands[0].dims[self.dimension]
        extents = self.sort.attributes.get("extents_read", [self.length] * len(self.sort.operands))
        self.wanted: int = max(extents)  # how much of the sorted row anything reads
        self.results = {y: x for x, y, n in zip(self.sort.operands, self.root.outputs, extents, strict=True) if n}
        self._copies: dict[Instruction, Pointer] = {}

    def _index(self, position: Expr) -> Index:
        index = at_point(self.root.at, self.point)
        return (*index[: self.dimension], position, *index[self.dimension + 1 :])

    def is_position(self, operand: Instruction) -> bool:
        return operand.opcode == "iota" and operand["iota_dimension"] == self.dimension

    def vectors(self, lanes: int) -> Iterator[tuple[Expr, Expr, int]]:
        """Loop along one row. Gives each vector's start, positions and width. The last may overlap the one before."""
        lanes = min(lanes, 1 << self.length.bit_length() - 1)
        with self.tile.indices.loop("vector", 0, -(-self.length // lanes)) as number:
            start = (number * lanes).clamp(0, self.length - lanes)
            yield start, start + lane_of(lanes).expr, lanes

    def element(self, operand: Instruction, position: Expr) -> Value:
        return self.tile.generator.element(operand, self._index(position))

    def copy(self, operands: Iterable[Instruction], start: Expr, position: Expr, lanes: int) -> None:
        """Keep elements for `fetch`, which otherwise computes each one that it is asked for."""
        for operand in dict.fromkeys(operands):
            if not self.is_position(operand):
                copy = self.tile.scratch(formats.memory_type(operand.dtype), self.length * self.width)
                stored = self.b.splat(formats.encode(self.b, operand.dtype, self.element(operand, position)), lanes)
                self.b.store(self.tile.indices.advance(copy, start * self.width), 0, stored)
                self._copies[operand] = copy

    def fetch(self, operand: Instruction, source: Value) -> Value:
        """The element that was at position `source`, in each row."""
        b = self.b
        if self.is_position(operand):
            return elementwise.convert(b, source, S32 if source.type.bits == 32 else S64, operand.dtype)
        source = b.resize(source, I64 if self.width == 1 else I32, signed=False)
        if operand not in self._copies:
            return self.element(operand, self.tile.indices.symbol("source", source, 0, self.length - 1))
        slot = source * self.width + b.vector(source.type, range(self.width))
        return formats.decode(b, operand.dtype, b.load(self._copies[operand], slot))

    def store(self, output: Instruction, position: Expr, value: Value) -> None:
        self.tile.memory.store(self.tile.views[output], self._index(position), value)

    def move(self, source: Value, position: Expr) -> None:
        """Write the results at `position`."""
        for output, operand in self.results.items():
            self.store(output, position, self.fetch(operand, source))


def batch_loops(tile: Tile) -> list[int]:
    return [position for position in range(len(tile.spans)) if position not in tile.stage.whole]
