"""Plans a loop nest: which axis becomes vectors, what is unrolled, and the order of the loops."""

from __future__ import annotations

import math

from hlocc.cpu.space import Access, Axis, Space
from hlocc.cpu.tile import Tile
from hlocc.fusion import cost
from hlocc.fusion.packing import panel_vectors
from hlocc.fusion.stage import Kind
from hlocc.fusion.staging import TINY
from hlocc.index.expr import Variable
from hlocc.kernel.access import MAX_SHUFFLED_STRIDE
from hlocc.kernel.indices import lane_of

CODE_BUDGET = 600  # operations, over all copies of a body that cuts and unrolling make
CONTRACTION_DEPTH = 384  # terms that one pass of the microkernel takes: a panel that deep about fills L1
STREAMS = 16  # rows that a column reduction walks at once, which the prefetcher can follow
TRANSPOSED_TRIPS = 16
HOT_OPERATIONS = 1_000_000  # a long body that runs this much repays twice the compile time


def plan_nest(tile: Tile) -> tuple[Space, list[Axis]]:
    """The space, and its axes from the outermost loop inwards. Reduced axes come last."""
    space = Space(tile)
    if tile.stage.kind is Kind.CONTRACTION:
        return space, _plan_contraction(tile, space)
    space.split_divided_axes()
    if tile.is_plain:
        _cut(tile, space, None)
        return space, sorted(space.axes, key=lambda axis: axis.is_reduced)
    space.merge_contiguous_axes()
    return space, _plan_loops(tile, space)


def _plan_loops(tile: Tile, space: Space) -> list[Axis]:
    stage, machine = tile.stage, tile.b.machine
    width, body = tile.width, cost.operations(stage)
    candidates = [axis for axis in reversed(space.axes) if not (axis.is_reduced and stage.whole)]
    vector = min([*candidates, None], key=lambda axis: _cost(space, axis, width, body))
    if space.points <= TINY and body < 20 * len(stage.roots):
        vector = None

    inside = space.axes[space.axes.index(vector) + 1 :] if vector else space.axes
    copies = 1
    for axis in reversed(inside):
        if axis.extent <= TINY and not axis.window and copies * axis.extent * body <= CODE_BUDGET:
            axis.jam, copies = axis.extent, copies * axis.extent
    _cut(tile, space, vector)
    if not vector:
        return sorted(space.axes, key=lambda axis: (axis.is_reduced, axis.jam > 1 and not axis.is_reduced))

    totals = copies * sum(len(root.outputs) for root in stage.roots if root.terms is not None)
    across = _transposed_axis(space, vector, width)
    if across:
        across.transposed, vector.lanes = TRANSPOSED_TRIPS, min(width, vector.extent)
    else:
        vector.lanes = _interleaved(tile, vector, body * copies, totals)
    is_regular = all(access.position.stride(vector.variable) is not None for access in space.accesses)
    vector.lanes = vector.lanes if is_regular else min(width, vector.lanes)
    vector.overlaps = body > 24 and is_regular and not (totals or tile.is_in_place)

    kept = [axis for axis in space.axes if not axis.is_reduced and axis is not vector]
    reduced = [axis for axis in space.axes if axis.is_reduced and axis is not vector]
    outer = sorted((axis for axis in kept if axis.jam == 1), key=lambda axis: axis is across)
    jammed = [axis for axis in kept if axis.jam > 1]
    if vector.is_reduced:
        return [*outer, *jammed, *sorted([*reduced, vector], key=lambda axis: (axis.jam > 1, axis is vector))]
    is_deep = space.terms > 2 * STREAMS and space.terms * vector.extent * 4 > machine.l1_bytes * 2
    if reduced and is_deep and vector.extent > 2 * vector.lanes and not stage.whole and not reduced[0].cuts:
        reduced[0].chunk = max(STREAMS * reduced[0].extent // space.terms, 1)
    return [*outer, vector, *jammed, *reduced]


def _cost(space: Space, vector: Axis | None, width: int, body: int) -> float:
    """Instructions to run the whole space with vectors along this axis."""
    if not vector:
        return space.points * body * 0.999
    vectors = space.points / vector.extent * math.ceil(vector.extent / width)
    lanes = min(width, vector.extent)
    across = _transposed_axis(space, vector, width)
    extra = 0.0
    for access in space.accesses:
        stride = _lane_stride(access, vector, lanes)
        if stride is None:
            penalty = 2.0 * lanes
        elif abs(stride) <= 1:
            penalty = 0.0 if stride >= 0 else 1.0
        elif abs(stride) <= MAX_SHUFFLED_STRIDE:
            penalty = 1.0 + abs(stride)
        elif across and _reads_across(access, vector, across):
            penalty = 4.0
        else:
            penalty = 1.5 * lanes + access.is_store
        extra += penalty / space.terms if access.is_total else penalty
    folds = space.points / space.terms * 3 * lanes.bit_length() if vector.is_reduced else 0
    return vectors * (body + extra) + folds


def _lane_stride(access: Access, vector: Axis, lanes: int) -> int | None:
    """The distance between lanes. It can be constant within each vector though it is not along the whole axis."""
    if (stride := access.position.stride(vector.variable)) is not None:
        return stride
    block, lane = Variable("block", 0, vector.variable.high // lanes), lane_of(lanes)
    return access.position.substitute({vector.variable: block.expr * lanes + lane.expr}).stride(lane)


def _reads_across(access: Access, vector: Axis, across: Axis) -> bool:
    stride = access.position.stride(vector.variable) or 0
    return not access.is_store and abs(stride) > MAX_SHUFFLED_STRIDE and access.position.stride(across.variable) == 1


def _transposed_axis(space: Space, vector: Axis, width: int) -> Axis | None:
    """An axis along which some array is contiguous that the vector axis strides through."""
    if space.terms == 1 and not space.conditions:
        for axis in space.axes:
            if axis.extent >= width and any(_reads_across(access, vector, axis) for access in space.accesses):
                return axis
    return None


def _interleaved(tile: Tile, vector: Axis, body: int, totals: int) -> int:
    """Lanes for a vector axis. Several registers at once hide latency, but multiply the code."""
    width, registers = tile.width, tile.b.machine.vector_registers
    is_hot = tile.stage.points * body // width > HOT_OPERATIONS
    most = 4 if body <= (12 if totals else 6) or (is_hot and body > 20) else 2 if body <= 120 else 1
    while most > 1 and (most * totals > registers // 2 or most * width > vector.extent):
        most //= 2
    if most > 2 and body <= 6 and vector.extent % (most * width) == most // 2 * width and not totals:
        most //= 2
    if totals and not vector.is_reduced and math.ceil(vector.extent / width) * totals <= registers // 2 and body <= 12:
        return vector.extent  # one pass over the terms
    return min(most * width, vector.extent)


def _cut(tile: Tile, space: Space, vector: Axis | None) -> None:
    """Split loops where pads and concatenations change source. Unsplit, they test each element instead."""
    size = cost.operations(tile.stage)
    joins = sum(
        len(root.instruction.operands) - 1 for root in tile.stage.roots if root.instruction.opcode == "concatenate"
    )
    for axis in sorted(space.axes, key=lambda axis: axis is not vector):
        cuts = space.cuts_along(axis)
        pieces = 1 + max(len(cuts) - joins, 0)  # the parts of a concatenation at the root share no code
        if axis.jam == 1 and (axis is vector or size * pieces <= CODE_BUDGET // 4 or pieces == 1):
            axis.cuts, size = cuts, size * pieces


def _plan_contraction(tile: Tile, space: Space) -> list[Axis]:
    """The microkernel: a block of totals in registers, vectors of one operand times scalars of the other."""
    machine, root = tile.b.machine, tile.stage.roots[0]
    width = tile.width
    along = root.at[root.instruction["vector_dimension"]].substitute(space.coordinates).variables
    vector = next((axis for axis in space.axes if axis.variable in along), None)
    if not vector:
        return _plan_loops(tile, space)
    space.split_divided_axes(keep=vector)
    space.merge_contiguous_axes(keep=vector)
    factors = [access.position for access in space.accesses if not access.is_store]
    columns = [position for position in factors if vector.variable in position.variables]
    kept = [axis for axis in space.axes if not axis.is_reduced and axis is not vector]
    batch = [axis for axis in kept if any(axis.variable in position.variables for position in columns)]
    rows = [axis for axis in kept if axis not in batch]
    reduced = [axis for axis in space.axes if axis.is_reduced]

    registers = machine.vector_registers - (2 if machine.has_fma else 3)
    vectors = min(panel_vectors(machine), math.ceil(vector.extent / width))
    jammed = min(reversed(rows), key=lambda axis: _row_block(axis.extent, vectors, registers)[0], default=None)
    height = _row_block(jammed.extent, vectors, registers)[1] if jammed else 1
    is_packed = any(position.stride(vector.variable) is None for position in columns)
    if height * vectors < 10 and not is_packed:
        options = range(vectors, max(vectors, min(8, (registers + 1) // (height + 1))) + 1)
        vectors = max(options, key=lambda count: (vector.extent % (count * width) == 0, count))
    vector.lanes = min(vectors * width, vector.extent)
    if jammed:
        jammed.jam = height
        rows = [*(axis for axis in rows if axis is not jammed), jammed]
    if space.terms > CONTRACTION_DEPTH * 3 // 2:
        passes = min(reduced[0].extent, math.ceil(space.terms / CONTRACTION_DEPTH))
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
