"""Which stages share a GPU kernel, and its tiles. A tile is a block's work, and its scratch is shared memory."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import cached_property

from hlocc.fusion import grid
from hlocc.fusion.grouping import Grouping
from hlocc.fusion.groups import Group
from hlocc.fusion.kernel import Axis, GridAxis, Kernel
from hlocc.fusion.stage import Kind, Stage
from hlocc.fusion.tiles import Span, part_written, spans_of
from hlocc.gpu import coalescing
from hlocc.gpu.block import PROCESSORS, RESIDENT_BLOCKS, SCRATCH_BYTES, WARP, power_below
from hlocc.gpu.launches import THREADS
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import ZERO

TILE_POINTS = (8192, 4096, 2048, 1024)  # the first makes a warp for each row of 1,000
LONG_TILE = 16384  # points; a few blocks may take this long, since another launch would take longer
ENOUGH_BLOCKS = 2 * PROCESSORS
SHORT_ROW = 16  # terms that one thread sums as fast as several would
CACHED_POINTS = 1 << 20  # so few come from the cache, where whole sectors are enough for full speed


class BlockGrouping(Grouping):
    def own_axes(self, stage: Stage) -> list[Axis]:
        return grid.own_axes(stage) if stage.kind is Kind.LOOP else []

    def kernel(self, stages: list[Stage], axes: list[Axis], work: int) -> Kernel:
        if len(stages) > 1:
            return Kernel(stages, work, self._shared_grid(stages, axes)[0])
        return Kernel(stages, work, reduction_grid(stages[0]) if is_reduction(stages[0]) else [])

    def is_spoilt(self, group: Group, other_work: int, axes: list[Axis]) -> bool:
        return False  # a launch costs more than any order of tiles

    def fits(self, stages: list[Stage], axes: list[Axis], work: int) -> bool:
        if not all(self._may_share(stage) for stage in stages):
            return False
        tiles, scratch = self._shared_grid(stages, axes)
        is_parallel = _tile_points(stages, tiles) <= LONG_TILE or _blocks(tiles) >= PROCESSORS
        return is_parallel and scratch <= SCRATCH_BYTES

    def _may_share(self, stage: Stage) -> bool:
        """Large transposes and reductions in order need tiles of their own."""
        is_small = stage.points <= TILE_POINTS[-1]
        return stage.kind is Kind.LOOP and (is_small or not (stage.whole or coalescing.transposed_loads(stage)))

    @cached_property
    def _readers(self) -> dict[Instruction, set[Stage]]:
        readers: dict[Instruction, set[Stage]] = {}
        for stage, links in self.inputs.items():
            for link in links:
                readers.setdefault(link.array, set()).add(stage)
        return readers

    def _shared_grid(self, stages: list[Stage], axes: list[Axis]) -> tuple[list[GridAxis], int]:
        """The largest tiles whose scratch leaves room for several blocks on a processor, and that scratch."""
        inside = {x for stage in stages for x in stage.outputs if x in self._readers and self._readers[x] <= {*stages}}
        for target in TILE_POINTS:
            tiles = _cut(stages, axes, min(target, _fair_share(stages)))
            if (scratch := _scratch_bytes(stages, tiles, inside)) <= SCRATCH_BYTES // 2:
                break
        return tiles, scratch


class LoneGrouping(BlockGrouping):
    """For the plain schedule: every stage is a kernel."""

    def fits(self, stages: list[Stage], axes: list[Axis], work: int) -> bool:
        return False


def is_reduction(stage: Stage) -> bool:
    return stage.kind is Kind.LOOP and bool(stage.reduced)


def is_summed(axis: Axis) -> bool:
    return any(position in stage.reduced for stage, position in axis.items())


def reduction_grid(stage: Stage) -> list[GridAxis]:
    terms, fastest = math.prod(stage.dims[p] for p in stage.reduced), coalescing.fastest_loop(stage)
    results, target = stage.points // terms, min(TILE_POINTS[0], _fair_share([stage]))
    if stage.whole:
        target = terms * min(max(results // PROCESSORS, WARP), THREADS)
    elif fastest not in stage.reduced or terms <= SHORT_ROW:  # a thread for each result, if there are enough
        blocks = ENOUGH_BLOCKS if terms <= THREADS else RESIDENT_BLOCKS
        target = max(target, terms * min(THREADS * coalescing.lanes_along(stage, fastest), results // blocks))
    return _cut([stage], grid.own_axes(stage), target)


def _fair_share(stages: Sequence[Stage]) -> int:
    return max(TILE_POINTS[-1], max(stage.points for stage in stages) // RESIDENT_BLOCKS)


def _cut(stages: Sequence[Stage], axes: Sequence[Axis], target: int) -> list[GridAxis]:
    """Tiles of about `target` points. Sums are split only if need be, as that takes a second pass."""
    tiles: list[GridAxis] = []
    largest = max(stage.points for stage in stages)
    large = [stage for stage in stages if 8 * stage.points > largest]

    def cut(axis: Axis, wanted: int) -> None:
        if (points := _tile_points(stages, tiles)) > wanted:
            extent, least = grid.extent_of(axis), max(_least_tile(stage, axis[stage]) for stage in large)
            tile = max(power_below(extent * wanted // points), least)
            tiles.extend([GridAxis(axis, extent, tile)] if tile < extent else [])

    for axis in axes:
        if not is_summed(axis):
            cut(axis, target)
    is_lone = len(stages) == 1
    if _tile_points(stages, tiles) > (LONG_TILE if is_lone else 2 * target) and _blocks(tiles) < ENOUGH_BLOCKS:
        # A stage sums over all of the axes that are split, or over none, so that a block knows which sum it adds to.
        summed = [(axis, [axis[stage] in stage.reduced for stage in stages]) for axis in axes if is_summed(axis)]
        for axis, summers in summed:
            if summers == summed[0][1]:
                cut(axis, max(TILE_POINTS[0], _fair_share(stages)) if is_lone else target)
    return tiles


def _least_tile(stage: Stage, position: int) -> int:
    """Along the fastest loop, tiles are whole vectors and long enough to coalesce."""
    if position != coalescing.fastest_loop(stage):
        return 1
    if position in stage.reduced:
        return THREADS * coalescing.MAX_LANES
    if stage.points <= CACHED_POINTS:
        return 8
    return stage.dims[position] if stage.dims[position] <= THREADS else WARP * coalescing.MAX_LANES


def _blocks(tiles: Sequence[GridAxis]) -> int:
    return math.prod(axis.tiles for axis in tiles)


def _tile_points(stages: Sequence[Stage], tiles: Sequence[GridAxis]) -> int:
    points = max(stage.points for stage in stages)
    return points // math.prod(axis.extent for axis in tiles) * math.prod(axis.tile for axis in tiles)


def _scratch_bytes(stages: Sequence[Stage], tiles: Sequence[GridAxis], arrays: Container[Instruction]) -> int:
    total = 0
    for stage in stages:
        spans = spans_of(stage, tiles, [Span(ZERO, axis.tile) for axis in tiles])
        for root in stage.roots:
            for array in filter(arrays.__contains__, root.outputs):
                size = math.prod(span.size for span in part_written(stage, root, array, spans))
                total += size * array.dtype.bytes + 15
    return total
