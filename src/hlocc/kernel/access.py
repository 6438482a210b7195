"""Loads and stores at index expressions. The algebra tells how the lanes lie in memory, and that picks the code."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.fusion.placement import allocated_size, position_in
from hlocc.hlo.shapes import Shape
from hlocc.index.expr import ZERO, Clamp, Expr, Index, Lane, Variable, constant
from hlocc.kernel import formats, shuffles
from hlocc.kernel.builder import Builder
from hlocc.kernel.indices import Indices
from hlocc.kernel.ir import Pointer, Type, Value
from hlocc.kernel.runs import gather

LINE_BYTES = 64
MAX_SHUFFLED_STRIDE = 4  # up to here, loading all that lies between the lanes beats loading them one by one


class View(NamedTuple):
    """An array in memory, or the one tile of it that starts at `origin`."""

    pointer: Pointer
    shape: Shape
    origin: Index | None = None
    ahead: int = 0  # loads of vectors also ask for what lies this many elements further on
    bypasses_caches: bool = False  # when whole vectors are stored

    def position(self, index: Index) -> Expr:
        if self.origin:
            index = tuple([i - start for i, start in zip(index, self.origin, strict=True)])
        return position_in(self.shape, index)


class Store(NamedTuple):
    view: View
    position: Expr
    value: Value


def lane_offsets(position: Expr, lane: Lane) -> tuple[Expr, list[int] | None]:
    """The position of lane 0 and, if they are constants, how far each lane is from it."""
    first, lanes = position.substitute({lane: ZERO}), range(lane.high + 1)
    if (stride := position.stride(lane)) is not None:
        return first, [stride * k for k in lanes]
    offsets = []
    for k in lanes:
        if (offset := position.substitute({lane: constant(k)}) - first).terms:
            return first, None
        offsets.append(offset.offset)
    return first, offsets


def short_row(view: View, position: Expr) -> int:
    """How many columns an array has, if they are few and only loop counters choose between them. Otherwise 0."""
    shape = view.shape
    if shape.rank < 2 or shape.layout or view.origin or shape.dtype.bytes != 4 or not 2 <= shape.dims[-1] <= 4:
        return 0
    picks_rows = all(weight % shape.dims[-1] == 0 or isinstance(atom, Variable) for atom, weight in position.terms)
    return shape.dims[-1] if picks_rows else 0


def transpose_square(b: Builder, variant: tuple[Type, int], *arguments: Value) -> None:
    """Takes the source, the target, and the distance between the rows of each."""
    (element, side), (source_row, target_row) = variant, arguments[2:]
    source, target = (Pointer(address, element) for address in arguments[:2])
    for k, column in enumerate(shuffles.transpose(b, [b.load(source, source_row * k, side) for k in range(side)])):
        b.store(target, target_row * k, column)


class Memory:
    def __init__(self, indices: Indices) -> None:
        self.indices, self.b = indices, indices.b
        # While a schedule sets this, arrays that are contiguous along it are read through transposed tiles.
        self.tile_variable: Variable | None = None
        self._tiles: dict[tuple[View, Expr], Pointer] = {}

    def load(self, view: View, index: Index) -> Value:
        return formats.decode(self.b, view.shape.dtype, self._load(view, view.position(index)))

    def _load(self, view: View, position: Expr) -> Value:
        lane = position.lane
        first, offsets = lane_offsets(position, lane) if lane else (position, None)
        if not offsets:
            found = self._clamped_run(view, position) or self._from_rows(view, position)
            return found or gather(self.b, self.indices.advance(view.pointer, position))
        low, high = min(offsets), max(offsets)
        if high - low < MAX_SHUFFLED_STRIDE * len(offsets):
            stride = offsets[1]
            if stride > 1 and low == 0:
                # Whole groups, where they exist: neighbouring strided reads then share one load.
                before = first.offset % stride
                if before <= first.low and first.high - before + stride * len(offsets) <= allocated_size(view.shape):
                    low, high = -before, max(high, stride * len(offsets) - before - 1)
            start = self.indices.advance(view.pointer, first + low)
            for offset in range(0, high - low + 1, LINE_BYTES // view.shape.dtype.bytes) if view.ahead else ():
                self.b.prefetch(self.b.advance(start, view.ahead + offset), is_for_writing=False)
            return self.b.shuffle(self.b.load(start, lanes=high - low + 1), [offset - low for offset in offsets])
        if tiled := self._through_tile(view, first, offsets):
            return tiled
        pointer = self.indices.advance(view.pointer, first)
        return self.b.assemble([self.b.load(pointer, offset) for offset in offsets])

    def _clamped_run(self, view: View, position: Expr) -> Value | None:
        """A vector from one part of a pad or concatenation, at a place that only the running program knows.

        Lanes that the clamp moves belong to another part, and are never used. So only a vector that straddles
        an end of this part needs a gather.
        """
        b, lane = self.b, position.lane
        varying = [(atom, weight) for atom, weight in position.terms if lane in atom.variables]
        if not lane or len(varying) != 1:
            return None
        ((clamp, weight),) = varying
        if not isinstance(clamp, Clamp) or clamp.inner.stride(lane) != 1 or clamp.high - clamp.low < lane.high:
            return None
        wanted = clamp.inner.substitute({lane: ZERO})
        start = wanted.clamp(clamp.low, clamp.high - lane.high)
        usual = self._load(view, position + (start + lane.expr - clamp.expr) * weight)
        moved = self.indices.value(wanted) - self.indices.value(start)
        straddles = b.compare("ult", b.intrinsic("smax", moved, -moved) - 1, lane.high)
        return b.patch(usual, straddles, lambda: b.load(self.indices.advance(view.pointer, position)), is_long=True)

    def _from_rows(self, view: View, position: Expr) -> Value | None:
        """One column of gathered rows, such as a colour of pixels. Each row is loaded whole, once for all columns."""
        b, length = self.b, short_row(view, position)
        if not (length and position.lane) or b.machine.is_gpu or any(weight % length for _, weight in position.terms):
            return None
        column = position.offset % length
        if (pointer := self.indices.advance(view.pointer, position - column)).address.type.lanes == 1:
            return None
        base, offsets = pointer.address.operands
        starts = (b.resize(b.extract(offsets, k), b.index_type, signed=True) for k in range(offsets.type.lanes))
        rows = [b.load(pointer._replace(address=base), start, length) for start in starts]
        return shuffles.columns(b, rows)[column]

    def _through_tile(self, view: View, first: Expr, offsets: Sequence[int]) -> Value | None:
        b, across, lanes = self.b, self.tile_variable, len(offsets)
        if not across or first.stride(across) != 1:
            return None
        side = min(b.machine.vector_bytes * 8 // view.pointer.element.bits, lanes, across.high + 1)
        is_even = all(offset == k * offsets[1] for k, offset in enumerate(offsets))
        if not is_even or side & side - 1 or lanes % side or (across.high + 1) % side:
            return None
        corner = first.substitute({across: ZERO})
        key = view, corner + across.expr * lanes
        if key not in self._tiles:
            source, tile = (
                self.indices.advance(view.pointer, corner),
                b.local(view.pointer.element, lanes * (across.high + 1)),
            )
            with b.beside(source.address, view.pointer.settled or source.address):
                strides = b.unify(offsets[1], lanes)
                for top, left in itertools.product(range(0, lanes, side), range(0, across.high + 1, side)):
                    places = b.advance(source, offsets[top] + left), b.advance(tile, left * lanes + top)
                    b.procedure(transpose_square, (tile.element, side), *(x.address for x in places), *strides)
            self._tiles[key] = tile
        return b.load(self.indices.advance(self._tiles[key], across.expr * lanes), lanes=lanes)

    def store(self, view: View, index: Index, value: Value) -> None:
        self.store_all([Store(view, view.position(index), value)])

    def store_all(self, stores: Sequence[Store]) -> None:
        """Strided stores that fill each other's gaps become one."""
        runs: dict[object, list[Store]] = {}
        for view, position, value in stores:
            lane = position.lane
            value = self.b.splat(formats.encode(self.b, view.shape.dtype, value), lane.high + 1 if lane else 1)
            runs.setdefault((view, position.terms), []).append(Store(view, position, value))
        for run in runs.values():
            run.sort(key=lambda store: store.position.offset)
            view, position, _ = run[0]
            lane = position.lane
            is_woven = [store.position.offset - position.offset for store in run] == list(range(len(run)))
            if lane and len(run) > 1 and is_woven and position.stride(lane) == len(run):
                woven = shuffles.interleave(self.b, [store.value for store in run])
                self._store_run(view, position.substitute({lane: ZERO}), woven)
            else:
                for store in run:
                    self._store(*store)

    def _store_run(self, view: View, start: Expr, value: Value) -> None:
        pointer = self.indices.advance(view.pointer, start)
        if view.bypasses_caches:
            self.b.store_past_caches(pointer, value)
        else:
            self.b.store(pointer, 0, value)

    def _store(self, view: View, position: Expr, value: Value) -> None:
        b, lane = self.b, position.lane
        if not lane:
            b.store(self.indices.advance(view.pointer, position), 0, value)
            return
        first, offsets = lane_offsets(position, lane)
        if offsets and sorted(offsets) == list(range(min(offsets), min(offsets) + len(offsets))):
            in_order = b.shuffle(value, sorted(range(len(offsets)), key=offsets.__getitem__))
            self._store_run(view, first + min(offsets), in_order)
        elif offsets:
            pointer = self.indices.advance(view.pointer, first)
            for k, offset in enumerate(offsets):
                b.store(pointer, offset, b.extract(value, k))
        else:
            for k in range(lane.high + 1):
                at = position.substitute({lane: constant(k)})
                b.store(self.indices.advance(view.pointer, at), 0, b.extract(value, k))
