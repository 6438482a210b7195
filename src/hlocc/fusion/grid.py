"""Chooses a kernel's tiles: small enough for the cache, many enough for the cores, long enough for vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlocc.fusion import cost, indexing
from hlocc.fusion.kernel import Axis, GridAxis
from hlocc.fusion.packing import vector_factor
from hlocc.fusion.placement import panel_width, position_in
from hlocc.fusion.stage import Kind, Stage, loop_variable
from hlocc.hlo.graph import Instruction
from hlocc.index import flat
from hlocc.index.expr import Index, variables_of
from hlocc.machine import Machine

MAX_PARTIAL = 1 << 15  # elements of a reduction's result, if every task is to keep its own copy
LONG_SUM = 2048  # terms; a sum this long may keep copies four times the size
TILE_TERMS, TILE_POINTS = 512, 1 << 14  # a tile of sums takes whichever is more, so that their error stays small
PARTIAL_CYCLES = 64  # of a task's work, for each element of its copies
LONG_TASK = 400_000  # cycles; a longer one leaves other cores idle
MIN_RUN = 256  # elements in a row, for the prefetcher's sake
STREAMED_RUN = 1024  # the same, where waiting for memory is all that a stage does
STREAMED_BYTES = 1 << 22
STREAMED_REUSE = 16  # uses of each element
MIN_TRANSPOSED = 32
# Each tile of a contraction's rows reads all of the other operand, so the further away that is, the more rows.
CONTRACTION_ROWS = {1 << 17: 12, 1 << 21: 32, 1 << 24: 64, 1 << 63: 128}  # by its bytes
MIN_CONTRACTION_DEPTH = 64
SIFT_OPERATIONS = 50


def extent_of(axis: Axis) -> int:
    stage, position = next(iter(axis.items()))
    return stage.dims[position]


def own_axes(stage: Stage) -> list[Axis]:
    """The loops of a stage that may be cut into tiles, best first."""
    is_long = math.prod(stage.dims[p] for p in stage.reduced) >= LONG_SUM
    may_split_sums = _partial_size(stage) <= MAX_PARTIAL * (4 if is_long else 1)
    free = [p for p in range(len(stage.dims)) if p not in stage.whole and (may_split_sums or p not in stage.reduced)]
    largest = max(stage.loads, key=lambda load: _elements_read(stage, *load), default=None) if stage.reduced else None
    if largest and _elements_read(stage, *largest) >= 8 * sum(output.size for output in stage.outputs):
        address = position_in(largest.array.shape, largest.at).unclamped()  # follow it through memory
        free.sort(key=lambda position: -abs(address.stride(stage.variables[position]) or 0))
    return [{stage: position} for position in free]


def _partial_size(stage: Stage) -> int:
    return sum(output.size for root in stage.roots if root.terms is not None for output in root.outputs)


def _elements_read(stage: Stage, array: Instruction, at: Index) -> int:
    used = variables_of(at)
    return min(array.size, math.prod(n for v, n in zip(stage.variables, stage.dims, strict=True) if v in used))


def least_tile(stage: Stage, position: int) -> int:
    """The shortest tile along one of a stage's loops that keeps the stage efficient."""
    if position not in stage.least_tiles:
        stage.least_tiles[position] = _least_tile(stage, position)
    return stage.least_tiles[position]


def _is_streamed_along(stage: Stage, position: int) -> bool:
    """Whether a loop runs along the rows of a large matrix that is summed over with little work for each element."""
    variable = stage.variables[position]
    return position not in stage.reduced and any(
        array.shape.bytes >= STREAMED_BYTES
        and not array.shape.layout
        and array.size * STREAMED_REUSE >= stage.points
        and variable in at[-1].variables
        and any(stage.variables[p] in variables_of(at) for p in stage.reduced)
        for array, at in stage.loads
    )


def _least_tile(stage: Stage, position: int) -> int:
    if _is_streamed_along(stage, position):
        return STREAMED_RUN
    if stage.kind is Kind.CONTRACTION:
        return _least_contraction_tile(stage, position)
    if stage.kind is Kind.SORT:  # short rows are sorted side by side, one in each lane
        return 16 if max((stage.dims[p] for p in stage.whole), default=1) <= MIN_RUN else 1
    inner = math.prod(stage.dims[position + 1 :])
    variable = loop_variable(position, stage.dims[position])
    accesses = [*stage.loads, *(() if stage.kind is Kind.SCATTER else stage.stores())]  # its stores land anywhere
    along = [(x, at) for x, at in accesses if at and x.size * 4 > stage.points and variable in at[-1].variables]
    strides = (flat.flatten(at, array.dims).stride(variable) for array, at in along)
    is_transposed = any(stride is not None and abs(stride) < MIN_TRANSPOSED for stride in strides)
    return max(-(-MIN_RUN // inner), MIN_TRANSPOSED if is_transposed else 1)


def _least_contraction_tile(stage: Stage, position: int) -> int:
    if position in stage.reduced:
        return -(-MIN_CONTRACTION_DEPTH // math.prod(stage.dims[p] for p in stage.reduced if p > position))
    along, columns = vector_factor(stage)
    used = variables_of(columns.at) | {stage.variables[p] for p in stage.reduced}
    rows = [p for p, variable in enumerate(stage.variables) if variable not in used]
    height = math.prod(stage.dims[p] for p in rows)
    if stage.roots[0].instruction["packs_in_tiles"] and (position in rows or stage.variables[position] is along):
        return stage.dims[position] if position in rows else MIN_RUN
    if stage.variables[position] is along:
        return 256 if height > 256 else 64
    if position not in rows:
        return 1  # a batch dimension
    size = (along.high + 1) * math.prod(stage.dims[p] for p in stage.reduced) * columns.array.dtype.bytes
    wanted = next(count for limit, count in CONTRACTION_ROWS.items() if size <= limit)
    return -(-min(wanted, max(height // 4, 32)) // math.prod(stage.dims[p] for p in rows if p > position))


def least_tiles(axes: Sequence[Axis], work: dict[Stage, int]) -> list[int]:
    """The shortest useful tile along each axis. Stages with a small share of the work have no say."""
    threshold = max(work[stage] for stage in axes[0]) // 8 if axes else 0
    return [
        min(extent_of(axis), max(least_tile(stage, p) for stage, p in axis.items() if work[stage] >= threshold))
        for axis in axes
    ]


def tile_bytes(stages: Sequence[Stage], arrays: set[Instruction], axes: Sequence[Axis], tiles: Sequence[int]) -> int:
    """The memory that one tile of some outputs of `stages` takes."""
    shares = [(axis, tile / extent_of(axis)) for axis, tile in zip(axes, tiles, strict=True)]
    total = 0.0
    for stage in stages:
        for root in stage.roots:
            if size := sum([output.shape.bytes for output in root.outputs if output in arrays]):
                uncut = () if root.terms is None else stage.reduced
                total += size * math.prod([share for axis, share in shares if axis[stage] not in uncut])
    return math.ceil(total)


def choose_grid(
    stages: Sequence[Stage], axes: Sequence[Axis], work: dict[Stage, int], machine: Machine
) -> tuple[list[GridAxis], int]:
    """The grid, and how many tasks share it."""
    total = sum(work[stage] for stage in stages)
    tasks = cost.tasks_for(total)
    if tasks == 1:
        return [], 1
    contracts = any(stage.kind is Kind.CONTRACTION for stage in stages)
    wanted, first = tasks, stages[0]
    is_stencil = len(set(first.loads)) > len({load.array for load in first.loads})
    if len(stages) > 1 or (not contracts and is_stencil):
        loaded = {load.array for stage in stages for load in stage.loads if load.array.size * 4 > stage.points}
        touched = sum(array.shape.bytes for array in loaded.union(*(stage.outputs for stage in stages)))
        wanted = max(wanted, touched // (machine.l2_bytes // 2 if contracts or is_stencil else 2 * machine.l1_bytes))
    elif not contracts and any(axis[first] in first.reduced for axis in axes):
        columns = math.prod(first.dims[max(first.reduced) + 1 :])
        if columns > 1 or axes[0][first] in first.reduced:  # whole rows are summed in blocks anyway
            wanted = max(wanted, first.points // max(TILE_TERMS * columns, TILE_POINTS))

    def plan(along: Sequence[Axis]) -> tuple[list[GridAxis], int]:
        grid = _cut_into(wanted, stages, along, work)
        tiles = math.prod(axis.tiles for axis in grid)
        shared = tiles if tasks >= tiles else 1 << tasks.bit_length() - 1
        return grid, min(shared, most_tasks(stages, [axis.positions for axis in grid], total))

    best = plan(axes)
    if not best[0] and first.kind is Kind.SCATTER:
        return [], _scatter_tasks(first, machine)
    if best[1] * LONG_TASK < total and best[1] < tasks:  # too few for many cores, perhaps because sums are cut
        whole_sums = plan([axis for axis in axes if not any(axis[stage] in stage.reduced for stage in stages)])
        return whole_sums if whole_sums[1] > 2 * best[1] else best
    return best


def _cut_into(wanted: int, stages: Sequence[Stage], axes: Sequence[Axis], work: dict[Stage, int]) -> list[GridAxis]:
    """A grid of about `wanted` tiles. A short last tile needs code of its own, so only the last axis may have one."""
    total = sum(work[stage] for stage in stages)
    even: list[GridAxis] = []
    ragged: list[GridAxis] = []
    for axis, least in zip(axes, least_tiles(axes, work), strict=True):
        extent, cut = extent_of(axis), [each.positions for each in even + ragged]
        tiles = math.prod(each.tiles for each in even + ragged)
        if wanted < 2 * tiles:
            break
        if cut and most_tasks(stages, [*cut, axis], total) < min(most_tasks(stages, cut, total), tiles + 1):
            continue
        target = max(extent // (wanted // tiles), least)
        tile = _even_tile(extent, target, least, max(_panel_width(stage, p) for stage, p in axis.items()))
        if extent % tile == 0 and tile < extent:
            even.append(GridAxis(axis, extent, tile))
        elif tile < extent and all(each.tiles < extent // tile for each in ragged):
            ragged = [GridAxis(axis, extent, tile)]
    return even + ragged


def most_tasks(stages: Sequence[Stage], axes: Sequence[Axis], work: int) -> int:
    """Where tiles along `axes` cut through sums, each task must repay its own copy of their results."""
    partials = sum(_partial_size(stage) for stage in stages if any(axis[stage] in stage.reduced for axis in axes))
    return max(2, 1 << (work // (PARTIAL_CYCLES * partials)).bit_length() >> 1) if partials else cost.MAX_TASKS


def _scatter_tasks(stage: Stage, machine: Machine) -> int:
    """Tasks can share a scatter by the rows that they write, if windows are one row high and worth sifting for."""
    scatter = stage.roots[0].instruction
    moved = scatter["scatter_dims_to_operand_dims"]
    window = math.prod(scatter.operands[-1].dims[d] for d in scatter["update_window_dims"])
    if not moved or indexing.scatter_reads(scatter, stage.roots[0].at)[1][moved[0]].high:
        return 1
    if cost.operations(stage) < 12:
        return 1  # memory is the limit, and skipping rows defeats the prefetcher
    return max(
        1, min(machine.threads, cost.operations(stage) * window // cost.lanes(stage, machine) // SIFT_OPERATIONS)
    )


def _panel_width(stage: Stage, position: int) -> int:
    """Tiles must not cut through the panels of a packed array."""
    variable = loop_variable(position, stage.dims[position])
    for array, at in [*stage.loads, *stage.stores()]:
        layout = array.shape.layout
        if layout and panel_width(array.shape) and variable in at[layout.minor_to_major[0]].variables:
            return panel_width(array.shape)
    return 1


def _even_tile(extent: int, target: int, least: int, multiple: int) -> int:
    """A tile near `target`. One that divides the extent halves the code, and a round one suits vectors."""
    low, high = max(least, target // 3), min(extent, 2 * target)
    counts = range(-(-extent // high), extent // low + 1)
    candidates = range(low, high + 1) if high - low < len(counts) else (extent // count for count in counts)
    divisors = [
        tile for tile in candidates if extent % tile == tile % multiple == 0 and (tile < extent or target == extent)
    ]
    if not divisors and extent < 2 * least:
        return extent
    if not divisors:
        return -(-target // multiple) * multiple if target < 64 or multiple > 1 else target // 32 * 32

    def badness(tile: int) -> float:
        count = extent // tile
        return abs(math.log2(tile / target)) - 0.4 * math.log2(math.gcd(tile, 32)) + 12 * (count % 2) / count

    return min(divisors, key=badness)
