"""Plans the loop nest of a large dot or convolution: a block of totals in registers, fed by vectors of one operand
and scalars of the other."""

from __future__ import annotations

import math

from hlocc.cpu.space import Axis, Space
from hlocc.cpu.tile import Tile
from hlocc.fusion.grid import STREAMED_REUSE
from hlocc.fusion.packing import panel_vectors, vector_factor
from hlocc.fusion.placement import panel_width
from hlocc.index.expr import Expr

DEPTH = 384  # terms that one pass takes: a panel that deep about fills L1
PACKED_DEPTH = 192  # the same where each pass first packs its part of the operand
SET_SPACING, WAYS = 4096, 8  # rows this far apart fall in one set of L1, which holds so many
STREAMED_DEPTH = 12  # the same where a large operand is read once, as it lies: the prefetcher follows few streams


def plan_contraction(tile: Tile, space: Space, is_packed_here: bool = False) -> list[Axis] | None:
    """The axes from the outermost loop inwards, or None if this tile is only one column wide."""
    machine, root = tile.b.machine, tile.stage.roots[0]
    width = tile.width
    variable, factor = vector_factor(tile.stage)
    vector = next((axis for axis in space.axes if axis.variable in space.coordinates[variable].variables), None)
    if not vector:
        return None
    space.split_divided_axes(keep=vector)
    space.merge_contiguous_axes(keep=vector)
    loads = (access for access in space.accesses if not access.is_store)
    columns = [access.position for access in loads if space.lane_stride(access, vector, width) != 0]
    kept = [axis for axis in space.axes if not axis.is_reduced and axis is not vector]
    batch = [axis for axis in kept if any(axis.variable in position.variables for position in columns)]
    rows = [axis for axis in kept if axis not in batch]
    reduced = [axis for axis in space.axes if axis.is_reduced]

    registers = machine.vector_registers - (2 if machine.has_fma else 3)
    panel = panel_width(factor.array.shape)
    vectors = min(panel // width or panel_vectors(machine), math.ceil(vector.extent / width))
    scalars = [access.position for access in space.accesses if not access.is_store and access.position not in columns]

    def collides(positions: list[Expr], axis: Axis) -> bool:
        strides = ((position.stride(axis.variable) or 0) * root.instruction.dtype.bytes for position in positions)
        return any(stride and stride % SET_SPACING == 0 for stride in strides)

    def row_block(axis: Axis) -> tuple[float, int]:
        most = min((registers - vectors) // vectors, WAYS if collides(scalars, axis) else 12)
        return _row_block(axis.extent, vectors, most)

    jammed = min(reversed(rows), key=lambda axis: row_block(axis)[0], default=None)
    height = row_block(jammed)[1] if jammed else 1
    if height * vectors < 10 and not (panel or is_packed_here):
        options = range(vectors, max(vectors, min(8, (registers + 1) // (height + 1))) + 1)
        vectors = max(options, key=lambda count: (vector.extent % (count * width) == 0, count))
    vector.lanes = min(vectors * width, vector.extent)
    if jammed:
        jammed.jam = height
        rows = [*(axis for axis in rows if axis is not jammed), jammed]
    is_read_once = not batch and tile.stage.points <= STREAMED_REUSE * factor.array.size
    is_far = is_read_once and factor.array.shape.bytes > machine.l2_bytes  # however little of it one tile reads
    span = max((space.reach(position, reduced) for position in columns), default=0) * root.instruction.dtype.bytes
    is_streamed = reduced and not panel and (is_far or span > machine.l2_bytes) and vector.extent > 2 * vector.lanes
    depth = DEPTH if not is_streamed else WAYS if collides(columns, reduced[-1]) else STREAMED_DEPTH
    _take_in_passes(reduced, PACKED_DEPTH if is_packed_here else depth)
    return [*batch, vector, *rows, *reduced]


def _take_in_passes(reduced: list[Axis], depth: int) -> None:
    """Each pass sums about `depth` terms: in two loops, as a microkernel has, if they are long enough."""
    is_long = math.prod(axis.extent for axis in reduced[-2:]) >= depth // 3
    for number, axis in enumerate(reduced):
        terms, is_outer = math.prod(each.extent for each in reduced[number:]), is_long and len(reduced) - number > 2
        if terms <= depth * 3 // 2 and not is_outer:
            return
        passes = axis.extent if is_outer else math.ceil(terms / depth)
        axis.chunk = math.ceil(axis.extent / passes)
        if axis.chunk > 1:
            return


def row_blocks(extent: int, height: int) -> list[tuple[int, int, int]]:
    """Rows in blocks of at most `height`, as even as can be: each run's first row, count of blocks, and height."""
    count = math.ceil(extent / height)
    short, tall = divmod(extent, count)
    runs = (0, tall, short + 1), (tall * (short + 1), count - tall, short)
    return [run for run in runs if run[1]]


def _row_block(extent: int, vectors: int, most: int) -> tuple[float, int]:
    """The cycles for each row, and how many rows to take at once."""

    def cycles(height: int) -> float:
        runs = row_blocks(extent, height)
        # It takes about nine sums in flight to fill the pipes.
        return sum(count * (max(rows * vectors, 9) + 0.6) for _, count, rows in runs) * (1 + 0.02 * len(runs))

    return min((cycles(height) / extent, height) for height in range(1, min(most, extent) + 1))
