"""Several members of a batch side by side in the workspace, one in each lane of a vector."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hlocc.cpu.lapack.numbers import Number
from hlocc.cpu.lapack.task import Task, scalars
from hlocc.hlo.shapes import Shape
from hlocc.kernel import shuffles
from hlocc.kernel.ir import Pointer, Value

Position = Value | int | tuple[Value | int, Value | int]


@dataclass(frozen=True)
class Tile:
    """A scalar, a vector or a matrix in each lane, read as `tile[row, column]`."""

    data: Pointer
    lanes: int
    parts: int
    strides: tuple[int, int]

    @property
    def transposed(self) -> Tile:
        return dataclasses.replace(self, strides=self.strides[::-1])

    def _places(self, position: Position) -> list[Pointer]:
        b, place = self.data.address.builder, self.data
        indices = position if isinstance(position, tuple) else (position,)
        # Outer loops first, so that their share of the address is worked out there.
        steps = [
            index * (stride * self.parts * self.lanes) for index, stride in zip(indices, self.strides, strict=False)
        ]
        for step in sorted(steps, key=lambda step: step.block.depth if isinstance(step, Value) else -1):
            place = b.advance(place, step)
        return [b.advance(place, part * self.lanes) for part in range(self.parts)]

    def __getitem__(self, position: Position) -> Number:
        return Number(self.data.address.builder.load(place, 0, self.lanes) for place in self._places(position))

    def __setitem__(self, position: Position, number: Number) -> None:
        for place, part in zip(self._places(position), number.parts, strict=True):
            number.b.store(place, 0, number.b.splat(part, self.lanes))


class Group:
    """The members from `first` on. Lanes past the end of the batch repeat its last member."""

    def __init__(self, task: Task, first: Value, lanes: int) -> None:
        self.b, self._task, self._first, self.lanes = task.b, task, first, lanes

    def tile(self, shape: Shape) -> Tile:
        data = self._task.reserve(Shape(shape.dtype, (*shape.dims, self.lanes)))
        return Tile(data, self.lanes, scalars(Shape(shape.dtype)), (1, shape.dims[0] if shape.dims else 1))

    def read(self, name: str) -> Tile:
        b, shape = self.b, self._task.problem.operands[name]
        tile = self.tile(shape)
        for members, at, places in self._blocks(tile, shape, lambda member: self._task.operand(name, member)):
            vectors = shuffles.transpose(b, [b.load(member, at, len(members)) for member in members])
            for place, vector in zip(places, vectors, strict=True):
                b.store(place, 0, vector)
        return tile

    def write(self, name: str, tile: Tile) -> None:
        b, shape = self.b, self._task.problem.results[name]
        for members, at, places in self._blocks(tile, shape, lambda member: self._task.result(name, member)):
            vectors = shuffles.transpose(b, [b.load(place, 0, len(places)) for place in places])
            for member, vector in zip(members, vectors, strict=True):
                b.store(member, at, vector)

    def _blocks(
        self, tile: Tile, shape: Shape, locate: Callable[[Value], Pointer]
    ) -> Iterator[tuple[list[Pointer], Value, list[Pointer]]]:
        """Loops over squares of members by scalars: the members, the first scalar, and where the tile has each scalar.

        The last square overlaps the one before it.
        """
        b, size, last = self.b, scalars(shape), self._task.problem.count - 1
        side = min(self.lanes, shuffles.SEGMENT_BITS // tile.data.element.bits, 1 << size.bit_length() - 1)
        with b.loop("lanes", 0, self.lanes // side) as block:
            lane = block * side
            members = [locate(b.intrinsic("smin", self._first + lane + k, last)) for k in range(side)]
            with b.loop("scalars", 0, -(-size // side)) as step:
                at = b.intrinsic("smin", step * side, size - side) if size % side else step * side
                corner = b.advance(b.advance(tile.data, lane), at * self.lanes)
                yield members, at, [b.advance(corner, k * self.lanes) for k in range(side)]
