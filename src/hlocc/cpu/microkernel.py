"""Large dots and convolutions call a microkernel that takes its strides as arguments.

A program needs only a few of those, however many shapes it has. Contractions that do not fit one, or are too small
to repay a call, get the same loops from the general nest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from hlocc.cpu.blocking import plan_contraction, row_blocks
from hlocc.cpu.nest import emit_nest
from hlocc.cpu.space import Access, Axis, Space, chunk_counts, chunk_starts
from hlocc.cpu.tile import Tile
from hlocc.fusion.packing import MICROKERNEL_TYPES
from hlocc.fusion.placement import panel_width
from hlocc.fusion.tiles import Point, at_point
from hlocc.hlo.patterns import REARRANGEMENTS
from hlocc.index.expr import ZERO, Expr
from hlocc.kernel.access import LINE_BYTES
from hlocc.kernel.builder import Builder
from hlocc.kernel.indices import whole_runs
from hlocc.kernel.ir import I1, Operand, Pointer, Type, Value
from hlocc.kernel.pair_products import add_pair_products

MIN_CYCLES = 500  # for each call
PACKED_BYTES = 1024  # of each row, where a tile packs as it goes
PACKED_AHEAD = 6  # rows
PREFETCHING_ROWS = 256  # with more, waiting for a panel is a small part of the time spent on it
ROWS_PER_POINTER = 3  # x86 can address base, base + stride and base + 2 * stride
_ADDRESSING = REARRANGEMENTS | {"dynamic-slice", "constant"}  # these only say where a factor lies


def emit_contraction(tile: Tile) -> None:
    space = Space(tile)
    axes = plan_contraction(tile, space, tile.stage.roots[0].instruction["packs_in_tiles"])
    calls = axes and _Calls(tile, space, axes)
    if calls and calls.is_possible():
        calls.emit()
    else:
        emit_nest(tile)


class Variant(NamedTuple):
    element: Type
    height: int
    lanes: int
    is_paired: bool
    prefetches: bool


class _Panel(NamedTuple):
    """The vectors that one column of blocks reads."""

    start: Pointer
    strides: list[int]  # along each of the microkernel's loops
    following: Pointer | None  # the next panel, if it is worth fetching meanwhile


class _Calls:
    def __init__(self, tile: Tile, space: Space, axes: Sequence[Axis]) -> None:
        self.tile, self.b, self.indices, self.space = tile, tile.b, tile.indices, space
        self.product = tile.stage.roots[0].instruction
        self.reduced = [axis for axis in axes if axis.is_reduced]
        self.inner = [axis for axis in self.reduced if axis.chunk != 1]  # the microkernel's own loops
        self.kept = [axis for axis in axes if not axis.is_reduced]
        self.vector, self.rows = max(self.kept, key=lambda axis: axis.lanes), self.kept[-1]
        self.accesses = sorted(space.accesses, key=lambda access: (access.is_store, self._lane_stride(access) != 0))

    def _lane_stride(self, access: Access) -> int | None:
        return self.space.lane_stride(access, self.vector, self.vector.lanes)

    def is_possible(self) -> bool:
        """Scalars of one array in memory, times vectors of another, into vectors of the result."""
        stepped = [self.rows, *self.inner]
        terms = math.prod(axis.chunk or axis.extent for axis in self.inner)
        return (
            self.rows.jam > 1
            and len(self.inner) in (1, 2)
            and terms * self.rows.extent * self.vector.lanes >= 2 * MIN_CYCLES * self.tile.width
            and self.product.dtype in MICROKERNEL_TYPES
            and all(member.opcode in _ADDRESSING for member in self.tile.stage.members)
            and [self._lane_stride(access) for access in self.accesses] == [0, 1, 1]
            and all(access.position.stride(axis.variable) is not None for access in self.accesses for axis in stepped)
        )

    def emit(self) -> None:
        chunks, outside = chunk_counts(self.reduced), self.kept.index(self.vector)
        packs = self.product["packs_in_tiles"] and len(self.inner) == 1
        group = PACKED_BYTES // self.product.dtype.bytes if packs else self.vector.extent
        with ExitStack() as stack:
            batch = self._open(stack, self.kept[:outside])
            for first, width in self.indices.blocks(self.vector.extent, group):
                with self.indices.loop("chunk", 0, math.prod(chunks.values())) as chunk:
                    starts = dict.fromkeys(self.reduced, ZERO) | chunk_starts(chunks, chunk)
                    trips = [
                        self.indices.value((axis.extent - starts[axis]).clamp(0, axis.chunk or axis.extent))
                        for axis in self.inner
                    ]
                    is_later = self.b.compare("ne", self.indices.value(chunk), 0)
                    adds = self.b.constant(I1, 1) if self.tile.resumes else is_later
                    corner = batch | {axis.variable: start for axis, start in starts.items()}
                    panels = self._packed(corner, first, width, trips[0]) if packs else self._in_place(corner)
                    for column, lanes, panel in panels:
                        self._column_of_blocks(corner | {self.vector.variable: column}, lanes, panel, trips, adds)

    def _in_place(self, corner: Point) -> Iterator[tuple[Expr, int, _Panel]]:
        """Each panel's first column, its width, and where it is."""
        vectors, shape = self.accesses[1], self.accesses[1].view.shape
        rows = math.prod(axis.extent for axis in self.kept[self.kept.index(self.vector) + 1 :])
        is_far = panel_width(shape) and shape.bytes > self.b.machine.l2_bytes // 2 and rows <= PREFETCHING_ROWS
        for column, lanes in self.indices.blocks(self.vector.extent, self.vector.lanes):
            start = self._address(vectors, corner | {self.vector.variable: column})
            following = is_far and self._address(vectors, corner | {self.vector.variable: column + self.vector.lanes})
            yield column, lanes, _Panel(start, self._strides(vectors), following or None)

    def _packed(self, corner: Point, first: Expr, width: int, depth: Value) -> Iterator[tuple[Expr, int, _Panel]]:
        """The same for `width` columns, once they are copied row by row into panels in scratch."""
        b, vectors, (axis,), step = self.b, self.accesses[1], self.inner, self.vector.lanes
        source, (stride,) = self._address(vectors, corner | {self.vector.variable: first}), self._strides(vectors)
        spacing = (axis.chunk or axis.extent) | 1  # an odd number of rows, so that panels start in different sets
        scratch = self.tile.scratch(source.element, spacing * (width + step))
        with b.loop("row", 0, depth) as row:
            for column, lanes in self.indices.blocks(width, step):
                here = self.indices.advance(b.advance(source, row * stride), column)
                for line in range(0, lanes, LINE_BYTES // self.product.dtype.bytes):
                    b.prefetch(b.advance(here, PACKED_AHEAD * stride + line), is_for_writing=False)
                b.store(
                    self.indices.advance(b.advance(scratch, row * step), column * spacing), 0, b.load(here, 0, lanes)
                )
        for column, lanes in self.indices.blocks(width, step):
            yield first + column, lanes, _Panel(self.indices.advance(scratch, column * spacing), [step], None)

    def _open(self, stack: ExitStack, axes: Sequence[Axis]) -> Point:
        return {axis.variable: stack.enter_context(self.indices.loop("i", 0, axis.extent)) for axis in axes}

    def _address(self, access: Access, point: Point) -> Pointer:
        return self.indices.advance(access.view.pointer, access.position.substitute(point))

    def _strides(self, access: Access) -> list[int]:
        return [access.position.stride(axis.variable) or 0 for axis in self.inner]

    def _column_of_blocks(self, corner: Point, lanes: int, panel: _Panel, trips: Sequence[Value], adds: Value) -> None:
        b, (scalars, _, result) = self.b, self.accesses
        loops: list[tuple[Operand, ...]] = [*zip(trips, self._strides(scalars), panel.strides, strict=True)]
        counts = [count for loop in [(1, 0, 0), *loops][-2:] for count in b.unify(*loop)]
        row_strides = [access.position.stride(self.rows.variable) or 0 for access in (scalars, result)]
        runs = row_blocks(self.rows.extent, self.rows.jam)
        step = math.ceil(self.vector.lanes / sum(blocks for _, blocks, _ in runs))  # all blocks together fetch a panel
        terms, done = math.prod(axis.chunk or axis.extent for axis in self.inner), 0
        with ExitStack() as stack:
            corner = corner | self._open(stack, self.kept[self.kept.index(self.vector) + 1 : -1])
            for row, blocks, height in runs:
                first, needed = self._needed(corner | {self.rows.variable: ZERO + row}, lanes, height, blocks)
                point = corner | {self.rows.variable: first * height + row}
                ahead = b.advance(panel.following, done * terms * step) if panel.following else panel.start
                pointers = self._address(scalars, point), panel.start, self._address(result, point), ahead
                variant = Variant(
                    panel.start.element, height, lanes, "is_paired" in self.product.attributes, bool(panel.following)
                )
                numbers = b.unify(step, self.indices.value(needed), *row_strides)
                b.procedure(microkernel, variant, *(each.address for each in pointers), adds, *numbers, *counts)
                done += blocks

    def _needed(self, point: Point, lanes: int, height: int, blocks: int) -> tuple[Expr, Expr]:
        """Of the blocks of rows from `point` on, the first to compute and how many. None wholly outside a triangle."""
        if triangle := self.product.attributes.get("triangle"):
            at = at_point(self.tile.stage.roots[0].at, self.space.coordinates)
            test = at[triangle.greater] - at[triangle.lesser] + triangle.shift
            steps = test.stride(self.rows.variable), test.stride(self.vector.variable)
            if steps == (-1, 1):
                return ZERO, (test.substitute(point) + (lanes + height - 1)).clamp(0, blocks * height) // height
            if steps == (1, -1):
                first = (0 - test.substitute(point)).clamp(0, blocks * height) // height
                return first, blocks - first
        return ZERO, ZERO + blocks


def microkernel(b: Builder, variant: Variant, *arguments: Value) -> None:
    """For each block of rows: a block of totals in registers, summed over two loops, then stored or added."""
    element, height, lanes, is_paired, prefetches = variant
    scalars, vectors, result, following = (Pointer(address, element) for address in arguments[:4])
    adds, ahead_step, blocks, scalar_row, result_row = arguments[4:9]
    outer, scalar_outer, vector_outer, inner, scalar_step, vector_step = arguments[9:]
    ahead = b.variable(following.address)
    runs = whole_runs(lanes, b.machine.vector_bytes * 8 // element.bits)

    def multiply_add(x: Value, y: Value, total: Value) -> Value:
        if is_paired:
            return add_pair_products(b, x, y, total)
        return b.multiply_add(x, y, total) if element.is_float else total + x * y

    with b.loop("block", 0, blocks) as block:
        totals = [[b.variable(b.constant(element.with_lanes(n), 0)) for _, n in runs] for _ in range(height)]
        with b.loop("outer", 0, outer) as trip:
            corner = b.advance(scalars, block * height * scalar_row + trip * scalar_outer)
            starts = [b.advance(corner, scalar_row * row) for row in range(0, height, ROWS_PER_POINTER)]
            cursors = [b.variable(start.address) for start in [b.advance(vectors, trip * vector_outer), *starts]]
            with b.loop("term", 0, inner):
                panel, *rows = (Pointer(cursor.get(), element) for cursor in cursors)
                if prefetches:
                    b.prefetch(line := Pointer(ahead.get(), element), is_for_writing=False, level=2)
                    ahead.set(b.advance(line, ahead_step).address)
                columns = [b.load(panel, start, n) for start, n in runs]
                for row, row_totals in enumerate(totals):
                    x = b.load(
                        rows[row // ROWS_PER_POINTER],
                        scalar_row * (row % ROWS_PER_POINTER) if row % ROWS_PER_POINTER else 0,
                    )
                    for total, y in zip(row_totals, columns, strict=True):
                        total.set(multiply_add(x, y, total.get()))
                for cursor, here in zip(cursors, [panel, *rows], strict=True):
                    cursor.set(b.advance(here, vector_step if here is panel else scalar_step).address)

        places = [
            (total, b.advance(b.advance(result, (block * height + row) * result_row), start))
            for row, row_totals in enumerate(totals)
            for total, (start, _) in zip(row_totals, runs, strict=True)
        ]
        with b.when(adds):
            for total, place in places:
                total.set(b.load(place, lanes=total.type.lanes) + total.get())
        for total, place in places:
            b.store(place, 0, total.get())
