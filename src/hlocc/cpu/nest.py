"""Emits a planned loop nest: elementwise results, reductions along rows or columns, windows and contractions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlocc.cpu.blocking import row_blocks
from hlocc.cpu.nesting import plan_nest
from hlocc.cpu.space import Axis, chunk_counts, chunk_starts
from hlocc.cpu.streaming import bypassing_stores
from hlocc.cpu.tile import Tile
from hlocc.cpu.totals import total_lanes
from hlocc.fusion.stage import Kind, Root
from hlocc.fusion.tiles import Point, at_point
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import ZERO, Expr, constant
from hlocc.kernel import shuffles
from hlocc.kernel.access import LINE_BYTES, Store
from hlocc.kernel.builder import Variable
from hlocc.kernel.generator import reducing_opcode
from hlocc.kernel.indices import lane_of, vector_runs, whole_runs
from hlocc.kernel.ir import Value

MIN_SKEWED_BLOCKS = 8
LONG_SUM = 64  # terms in one lane, beyond which a float sum is taken in blocks
LONG_PLAIN_PRODUCT = 4096  # terms; up to here a plain contraction keeps the one total that Polly can reorder around


class Total(NamedTuple):
    """The running result of one reduction, at one of the points that the body is copied for."""

    root: Root
    copy: int
    variables: list[Variable]

    def get(self) -> list[Value]:
        return [variable.get() for variable in self.variables]

    def set(self, values: Sequence[Value]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.set(value)


def emit_nest(tile: Tile) -> None:
    _Nest(tile).emit()


class _Nest:
    def __init__(self, tile: Tile) -> None:
        self.tile, self.b, self.generator, self.indices = tile, tile.b, tile.generator, tile.indices
        self.space, axes = plan_nest(tile)
        self.kept = [axis for axis in axes if not axis.is_reduced]
        self.reduced = [axis for axis in axes if axis.is_reduced and not axis.is_apart]
        self.apart = next((axis for axis in axes if axis.is_apart), None)
        self.vector = next((axis for axis in axes if axis.lanes > 1), None)
        self.reductions = [root for root in tile.stage.roots if root.terms is not None]
        self.elementwise = [root for root in tile.stage.roots if root.terms is None]
        self.bypassing = bypassing_stores(tile, self.space, axes)
        self.chunks = chunk_counts(self.reduced)
        self.chunk: Expr | None = None  # the number of the chunk of terms that is being summed

    def emit(self) -> None:
        self._kept_loops(self.kept, [{}])

    # The loops over results

    def _kept_loops(self, axes: Sequence[Axis], points: list[Point]) -> None:
        if not axes:
            self._results(points)
            return
        axis, *inner = axes
        if axis is self.vector and self.chunks and not self.chunk:
            with self.indices.loop("chunk", 0, math.prod(self.chunks.values())) as self.chunk:
                self._kept_loops(axes, points)
            self.chunk = None
        elif axis.folded:
            self._folded_rows(axis, *points)
        elif axis.transposed:
            self._transposed_loops(axis, inner, points)
        else:
            for positions in self._steps(axis, points[0]):
                self._kept_loops(inner, [{**point, axis.variable: at} for at in positions for point in points])

    def _transposed_loops(self, across: Axis, inner: Sequence[Axis], points: list[Point]) -> None:
        """Blocks of `across` go outside the vector loop, and the trips within a block inside it."""
        vector, *jammed = inner
        for start, trips in self.indices.blocks(across.extent, across.transposed):
            for runs in self._steps(vector):
                with self.indices.loop("across", 0, trips) as trip:
                    self.tile.memory.tile_variable = next(iter(trip.variables), None)
                    here = [{across.variable: start + trip, vector.variable: lanes} for lanes in runs]
                    self._kept_loops(jammed, [point | each for each in here for point in points])
                    self.tile.memory.tile_variable = None

    def _folded_rows(self, axis: Axis, outer: Point) -> None:
        """Short rows leave their totals in a square, which is folded as a whole. The last square may step back."""
        b, side = self.b, axis.folded
        with self.indices.loop("square", 0, math.ceil(axis.extent / side)) as square:
            start = (square * side).clamp(0, axis.extent - side)
            with self.indices.loop("row", 0, side) as row:
                totals = self._totals_at([outer | {axis.variable: start + row}])
                squares = [b.local(total.variables[0].type.scalar, side * side) for total in totals]
                for total, rows in zip(totals, squares, strict=True):
                    combine = partial(self._combine, total.root.instruction)
                    b.store(rows, self.indices.value(row * side), shuffles.fold(b, total.get()[0], combine, side))
            results = []
            for root, rows in zip(self.reductions, squares, strict=True):
                vectors = [b.load(rows, k * side, side) for k in range(side)]
                results.append([shuffles.fold_each(b, vectors, partial(self._combine, root.instruction))])
            self._finish([outer | {axis.variable: start + lane_of(side).expr}], totals, results)

    def _steps(self, axis: Axis, outer: Point | None = None) -> Iterator[list[Expr]]:
        """Open the loops of an axis in turn. Each gives the positions that one trip covers."""
        step = max(axis.lanes, axis.jam)
        for low, high in itertools.pairwise([0, *axis.cuts, axis.variable.high + 1]):
            if axis.window:
                blocks = self._window_blocks(axis, low, high)
            elif axis.jam > 1 and self.tile.stage.kind is Kind.CONTRACTION and not axis.cuts:
                blocks = self._even_blocks(axis)
            elif outer is not None and (skew := self._skew(axis, outer, low, high)) is not None:
                blocks = self._overlapping_blocks(axis, high - low, skew)
            elif axis.overlaps and high - low > step and (high - low) % step:
                blocks = self._overlapping_blocks(axis, high - low, ZERO)
            else:
                blocks = self.indices.blocks(high - low, step, axis.streams)
            for start, length in blocks:
                first = start + low
                yield self._vectors(axis, first, length) if axis.lanes > 1 else [first + k for k in range(length)]

    def _vectors(self, axis: Axis, first: Expr, length: int) -> list[Expr]:
        runs = (vector_runs if axis.is_reduced else whole_runs)(length, self.tile.width)
        return [first + start + lane_of(lanes).expr for start, lanes in runs]

    def _even_blocks(self, axis: Axis) -> Iterator[tuple[Expr, int]]:
        for first, count, height in row_blocks(axis.extent, axis.jam):
            yield from ((start + first, height) for start, _ in self.indices.blocks(count * height, height))

    def _skew(self, axis: Axis, outer: Point, low: int, high: int) -> Expr | None:
        """How far into a cache line a run of bypassing stores starts, unless it is known to start one."""
        store = next(iter(self.bypassing.values()), None)
        if not store or axis is not self.vector or store.position.stride(axis.variable) != 1:
            return None
        line = min(LINE_BYTES // store.view.shape.dtype.bytes, axis.lanes)
        skew = store.position.substitute(outer | {axis.variable: constant(low)}) % line
        is_known = skew.variables.isdisjoint(each.variable for each in self.kept)
        return skew if skew.high and is_known and high - low >= MIN_SKEWED_BLOCKS * axis.lanes else None

    def _overlapping_blocks(self, axis: Axis, size: int, skew: Expr) -> Iterator[tuple[Expr, int]]:
        """Whole blocks, on a grid that starts `skew` early. Those at the ends move in to fit."""
        step, count = axis.lanes, math.ceil((size + skew.high) / axis.lanes)
        with self.indices.loop("block", 0, count) as block:
            yield (self.indices.dealt(block, count, axis.streams) * step - skew).clamp(0, size - step), step

    def _window_blocks(self, axis: Axis, low: int, high: int) -> Iterator[tuple[Expr, int]]:
        """The part of `low..high` that is in this tile, which is known only at run time."""
        assert axis.window
        size = high - low
        first, last = ((axis.window.start + (end - low)).clamp(0, size) for end in (0, axis.window.size))
        if first.low == size or last.high == 0:
            return
        start, stop = self.indices.value(first), self.indices.value(last)
        for step in dict.fromkeys([axis.lanes, 1]):
            if step <= size:
                trips = self.b.binary("udiv", stop - start, step)
                # The branch keeps loads from being hoisted: in a tile without this part they are out of bounds.
                with self.b.when(self.b.compare("ne", trips, 0)), self.b.loop("block", 0, trips) as block:
                    yield self.indices.symbol("at", start + block * step, 0, size - step), step
                start += trips * step

    def _results(self, points: list[Point]) -> None:
        if not self.reductions:
            self._body(points, [])
            return
        totals = self._totals_at(points)
        results = [total.get() for total in totals]
        if self.vector and self.vector.is_reduced:
            combines = (partial(self._combine, total.root.instruction) for total in totals)
            results = [[shuffles.fold(self.b, x, combine)] for (x,), combine in zip(results, combines, strict=True)]
        self._finish(points, totals, results)

    def _totals_at(self, points: list[Point]) -> list[Total]:
        if self.vector and self.vector.is_reduced:
            widths = [total_lanes(self.vector, self.tile.width)] * len(points)
        else:
            widths = [self._lanes_at(point) for point in points]
        ways = [{self.apart.variable: constant(k)} for k in range(self.apart.extent)] if self.apart else [{}]
        totals, count = self._new_totals(widths * len(ways)), len(points) * len(self.reductions)
        self._reduced_loops(self.reduced, [point | way for way in ways for point in points], totals)
        for total, part in zip(itertools.cycle(totals[:count]), totals[count:]):
            total.set(self.generator.combine(total.root.instruction, total.get(), part.get()))
        return totals[:count]

    def _lanes_at(self, point: Point) -> int:
        lane = point[self.vector.variable].lane if self.vector else None
        return lane.high + 1 if lane else 1

    # The loops over terms

    def _new_totals(self, widths: Sequence[int]) -> list[Total]:
        b, start = self.b, self.generator.start
        return [
            Total(root, copy, [b.variable(b.splat(value, lanes)) for value in start(root.instruction)])
            for copy, lanes in enumerate(widths)
            for root in self.reductions
        ]

    def _reduced_loops(self, axes: Sequence[Axis], points: list[Point], totals: list[Total]) -> None:
        if not axes:
            self._body(points, totals)
            return
        axis, *inner = axes
        for positions, parts in self._term_steps(axis, inner, totals):
            for at in positions:
                self._reduced_loops(inner, [{**point, axis.variable: at} for point in points], parts)

    def _term_steps(
        self, axis: Axis, inner: Sequence[Axis], totals: list[Total]
    ) -> Iterator[tuple[list[Expr], list[Total]]]:
        """Like `_steps`, with the totals to add to. Long float sums are blocked, so that their error grows slowly."""
        if axis.chunk and self.chunk and axis.streams > 1:  # each term of a chunk carries on a stream of its own
            with self.indices.loop("stream", 0, (axis.extent - 1 - self.chunk) // self.chunks[axis] + 1) as stream:
                at = self.indices.value(stream * self.chunks[axis] + self.chunk)
                yield [self.indices.symbol("term", at, 0, axis.extent - 1)], totals
            return
        if axis.chunk and self.chunk:
            start = chunk_starts(self.chunks, self.chunk)[axis]
            with self.indices.run("term", start, axis.chunk, axis.extent) as term:
                yield [term], totals
            return
        trips, below = axis.extent // axis.lanes, math.prod(math.ceil(other.extent / other.lanes) for other in inner)
        is_long = trips * below > LONG_SUM and trips > 1 and not (axis.cuts or axis.jam > 1)
        if not (is_long and self._may_block()):
            for positions in self._steps(axis):
                yield positions, totals
            return
        length = 1 if below > LONG_SUM // 2 else max(math.isqrt(trips // below), LONG_SUM // 2 // below)
        with self.indices.loop("sum", 0, math.ceil(trips / length)) as block:
            parts = self._new_totals([total.variables[0].type.lanes for total in totals[:: len(self.reductions)]])
            with self.indices.run("term", block * length, length, trips) as trip:
                first = self.indices.dealt(trip, trips, axis.streams) * axis.lanes
                yield self._vectors(axis, first, axis.lanes), parts
            for total, part in zip(totals, parts, strict=True):
                total.set(self.generator.combine(total.root.instruction, total.get(), part.get()))
        if rest := axis.extent % axis.lanes:
            yield self._vectors(axis, constant(axis.extent - rest), rest), totals

    def _may_block(self) -> bool:
        stage = self.tile.stage
        is_product = all(root.instruction.opcode in ("dot", "convolution") for root in self.reductions)
        if self.tile.is_plain and is_product and self.space.terms <= LONG_PLAIN_PRODUCT:
            return False
        sums = (root.instruction for root in self.reductions if reducing_opcode(root.instruction) == "add")
        return stage.kind is Kind.LOOP and not stage.whole and any(total.dtype.is_float for total in sums)

    def _coordinates(self, point: Point) -> Point:
        return {variable: expr.substitute(point) for variable, expr in self.space.coordinates.items()}

    def _body(self, points: list[Point], totals: list[Total]) -> None:
        """Everything is read before anything is stored, as outputs may share memory with inputs."""
        generator, coordinates = self.generator, [self._coordinates(point) for point in points]
        stores = []
        for here in coordinates:
            for root in self.elementwise:
                view, at = self.tile.views[root.outputs[0]], at_point(root.at, here)
                view = view._replace(bypasses_caches=True) if root.outputs[0] in self.bypassing else view
                array, index = root.source or (root.instruction, root.at)
                stores.append(Store(view, view.position(at), generator.element(array, at_point(index, here))))

        adjust = None
        if totals and self.vector and self.vector.is_reduced:
            have, wanted = self._lanes_at(points[0]), totals[0].variables[0].type.lanes
            if have < wanted:

                def adjust(value: Value, neutral: Value) -> Value:
                    return shuffles.widen(self.b, self.b.splat(value, have), wanted, neutral)

        for total in totals:
            root, here = total.root, coordinates[total.copy]
            index, position = at_point(root.at, here), at_point(root.terms or (), here)
            total.set(generator.accumulate(root.instruction, total.get(), index, position, adjust))
        self.tile.memory.store_all(stores)

    def _combine(self, reduction: Instruction, x: Value, y: Value) -> Value:
        return self.generator.combine(reduction, [x], [y])[0]

    def _finish(self, points: list[Point], totals: list[Total], results: list[list[Value]]) -> None:
        b, generator, stores = self.b, self.generator, []
        for total, values in zip(totals, results, strict=True):
            reduction = total.root.instruction
            index = at_point(total.root.at, self._coordinates(points[total.copy]))
            views = [self.tile.views[output] for output in total.root.outputs]
            if self.tile.resumes or (self.chunk and self.chunk.terms):
                earlier = self.tile.memory.load(views[0], index)
                if not self.tile.resumes and self.chunk:
                    is_first = b.compare("eq", self.indices.value(self.chunk), 0)
                    earlier = b.select(is_first, generator.start(reduction)[0], earlier)
                values = generator.combine(reduction, [earlier], values)
            stores += [Store(view, view.position(index), value) for view, value in zip(views, values, strict=True)]
        self.tile.memory.store_all(stores)
