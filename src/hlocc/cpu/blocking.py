"""Plans the loop nest of a large dot or convolution: a block of totals in registers, fed by vectors of one operand
and scalars of the other."""

from __future__ import annotations

import math

from hlocc.cpu.space import Axis, Space
from hlocc.cpu.tile import Tile
from hlocc.fusion.grid import STREAMED_REUSE
from hlocc.fusion.packing import panel_vectors, vector_factor
from hlocc.fusion.placement import panel_width

DEPTH = 384  # terms that one pass takes: a panel that deep about fills L1
STREAMED_DEPTH = 12  # the same where a large operand is read once, as it lies: the prefetcher follows few streams


def plan_contraction(tile: Tile, space: Space) -> list[Axis] | None:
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
    jammed = min(reversed(rows), key=lambda axis: _row_block(axis.extent, vectors, registers)[0], default=None)
    height = _row_block(jammed.extent, vectors, registers)[1] if jammed else 1
    if height * vectors < 10 and not panel:
        options = range(vectors, max(vectors, min(8, (registers + 1) // (height + 1))) + 1)
        vectors = max(options, key=lambda count: (vector.extent % (count * width) == 0, count))
    vector.lanes = min(vectors * width, vector.extent)
    if jammed:
        jammed.jam = height
        rows = [*(axis for axis in rows if axis is not jammed), jammed]
    is_read_once = not batch and tile.stage.points <= STREAMED_REUSE * factor.array.size
    is_far = is_read_once and factor.array.shape.bytes > machine.l2_bytes  # however little of it one tile reads
    span = max((space.reach(position, reduced) for position in columns), default=0) * root.instruction.dtype.bytes
    is_streamed = not panel and (is_far or span > machine.l2_bytes) and vector.extent > 2 * vector.lanes
    depth = STREAMED_DEPTH if is_streamed else DEPTH
    if space.terms > depth * 3 // 2:
        passes = min(reduced[0].extent, math.ceil(space.terms / depth))
        reduced[0].chunk = math.ceil(reduced[0].extent / passes)
    return [*batch, vector, *rows, *reduced]


def _row_block(extent: int, vectors: int, registers: int) -> tuple[float, int]:
    """The cycles for each row, and how many rows to take at once."""

    def cycles(rows: int) -> float:
        return max(rows * vectors, 9) + 0.6 if rows else 0  # it takes about nine sums in flight to fill the pipes

    most = min((registers - vectors) // vectors, 12, extent)
    heights = range(most, 0, -1)
    return min(
        (((extent // h) * cycles(h) + cycles(extent % h)) * (1.02 if extent % h else 1) / extent, h) for h in heights
    )
