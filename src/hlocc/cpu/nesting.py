"""Plans a loop nest: which axis becomes vectors, what is unrolled, and the order of the loops."""

from __future__ import annotations

import itertools
import math

from hlocc.cpu.blocking import plan_contraction
from hlocc.cpu.space import Access, Axis, Space
from hlocc.cpu.streaming import STREAMS, deal_into_streams
from hlocc.cpu.tile import Tile
from hlocc.cpu.totals import plan_column_totals, plan_row_totals
from hlocc.fusion import cost
from hlocc.fusion.stage import Kind, Stage
from hlocc.fusion.staging import TINY
from hlocc.hlo.opcodes import OPCODES
from hlocc.kernel.access import MAX_SHUFFLED_STRIDE, short_row

CODE_BUDGET = 600  # operations, over all copies of a body that cuts and unrolling make
UNROLLED_BUDGET = 160  # operations, for a whole nest; with no loop left, its arrays can live in registers
TRANSPOSED_VECTORS = 4  # whole cache lines of each row, since the prefetcher follows few rows at once
COLLIDING_RUN = 32  # elements taken from each row at once, where rows share cache sets and would be gone by next time
SHARING_ROWS = 4  # or twice as many, where more streams from far away hide more latency
MANY_SHUFFLED = 16  # accesses; each takes several registers for one vector
MANY_SELECTS = 12  # each keeps a mask and both its arms alive, so one vector of them fills the registers
LOOP_TRIPS = 8  # that a kernel in a loop is taken to make, at least
HOT_OPERATIONS = 1_000_000  # a long body that runs this much repays twice the compile time


def plan_nest(tile: Tile) -> tuple[Space, list[Axis]]:
    """The space, and its axes from the outermost loop inwards. Reduced axes come last."""
    space = Space(tile)
    if tile.stage.kind is Kind.CONTRACTION and space.points > 64 and (axes := plan_contraction(tile, space)):
        return space, axes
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
    # A few elements are quicker as scalars, which need no fold and never wait for narrower stores to drain.
    if space.points <= (2 * TINY if space.terms == space.points and body <= 4 else TINY) and body < 20 * len(
        stage.roots
    ):
        vector = None
    if _unroll_if_small(space, vector, width, body):
        _cut(tile, space, vector)
        return sorted(space.axes, key=lambda axis: (axis.is_reduced, axis is vector))

    inside = space.axes[space.axes.index(vector) + 1 :] if vector else space.axes
    copies = 1
    for axis in reversed(inside):
        if axis.extent <= TINY and not axis.window and copies * axis.extent * body <= CODE_BUDGET:
            axis.jam, copies = axis.extent, copies * axis.extent
    _cut(tile, space, vector)
    if not vector:
        return sorted(space.axes, key=lambda axis: (axis.is_reduced, axis.jam > 1 and not axis.is_reduced))

    if rows := _rows_that_share_loads(tile, space, vector, body * copies):
        is_far = 4 * stage.points > 8 * machine.l2_bytes and copies == len(stage.roots) == 1
        rows.jam = min(2 * SHARING_ROWS, rows.extent) if is_far and vector.is_reduced else SHARING_ROWS
        copies *= rows.jam
    totals = copies * sum(len(root.outputs) for root in stage.roots if root.terms is not None)
    across = _transposed_axis(space, vector, width)
    if across:
        strides = (each.position.stride(vector.variable) for each in space.accesses)
        collides = across.extent >= COLLIDING_RUN and any(stride and stride % 256 == 0 for stride in strides)
        across.transposed = max(width, COLLIDING_RUN if collides else 8)
        vector.lanes = min(TRANSPOSED_VECTORS * width, vector.extent)
    else:
        vector.lanes = _interleaved(tile, vector, body * copies, totals)
        if across := _axis_that_shares_shuffles(space, vector, width):
            across.transposed = STREAMS
    is_regular = all(access.position.stride(vector.variable) is not None for access in space.accesses)
    shuffled = sum(abs(access.position.stride(vector.variable) or 0) > 1 for access in space.accesses) * copies
    if not is_regular or (shuffled >= MANY_SHUFFLED and not across):
        vector.lanes = min(width, vector.lanes)
    vector.overlaps = body > 24 and is_regular and not (totals or tile.is_in_place)

    if copies == 1 and not across and vector is space.axes[-1]:
        deal_into_streams(tile, space)

    kept = [axis for axis in space.axes if not axis.is_reduced and axis is not vector]
    reduced = [axis for axis in space.axes if axis.is_reduced and axis is not vector]
    outer = sorted((axis for axis in kept if axis.jam == 1), key=lambda axis: axis is across)
    if len(outer) > 1 and not across and _scatters_stores(space, *outer[-2:]):
        outer[-2:] = reversed(outer[-2:])
    jammed = [axis for axis in kept if axis.jam > 1]
    if vector.is_reduced:
        if outer and not jammed:
            plan_row_totals(tile, space, vector, outer[-1])
        return [*outer, *jammed, *sorted([*reduced, vector], key=lambda axis: (axis.jam > 1, axis is vector))]
    return [*outer, vector, *jammed, *plan_column_totals(tile, space, vector, reduced, totals)]


def _scatters_stores(space: Space, outer: Axis, inner: Axis) -> bool:
    """Whether exchanging two loops would make stores run on, for the price of a few more streams of loads."""
    stores = [access.position for access in space.accesses if access.is_store]
    is_reversed = all(abs(at.stride(inner.variable) or 0) > abs(at.stride(outer.variable) or 0) for at in stores)
    return is_reversed and outer.extent <= 8 * STREAMS and inner.extent > 8


def _unroll_if_small(space: Space, vector: Axis | None, width: int, body: int) -> bool:
    others = [axis for axis in space.axes if axis is not vector]
    copies = math.prod(axis.extent for axis in others) * (_vector_count(space, vector, width) if vector else 1)
    if space.points > 64 or (copies > 1 and copies * body > UNROLLED_BUDGET) or any(a.window for a in space.axes):
        return False
    for axis in others:
        axis.jam = axis.extent
    if vector:
        vector.lanes = vector.extent
    return True


def _rows_that_share_loads(tile: Tile, space: Space, vector: Axis, body: int) -> Axis | None:
    """In a reduction that does little but load, an axis along which one of the vectors loaded stays the same."""
    if space.terms < 16 or body > 12 or tile.stage.points < 4096:
        return None
    loads = [access.position.variables for access in space.accesses if not access.is_store]
    streams = [
        used
        for used in loads
        if vector.variable in used and any(a.variable in used for a in space.axes if a.is_reduced)
    ]
    for axis in reversed(space.axes):
        is_free = not (axis.is_reduced or axis.window or axis.cuts) and axis is not vector and axis.jam == 1
        if is_free and axis.extent >= SHARING_ROWS and any(axis.variable not in used for used in streams):
            return axis
    return None


def _vector_count(space: Space, vector: Axis, width: int) -> int:
    ends = [0, *([] if vector.window else space.cuts_along(vector)), vector.extent]
    return sum(math.ceil((stop - start) / width) for start, stop in itertools.pairwise(ends))


def _cost(space: Space, vector: Axis | None, width: int, body: int) -> float:
    """Instructions to run the whole space with vectors along this axis."""
    if not vector:
        return space.points * body * 0.999
    vectors = space.points / vector.extent * _vector_count(space, vector, width)
    lanes = min(width, vector.extent)
    across = _transposed_axis(space, vector, width)
    extra = 0.0
    for access in space.accesses:
        stride = space.lane_stride(access, vector, lanes)
        if stride is None:
            penalty = lanes * (0.3 if short_row(access.view, access.position) and not access.is_store else 2.0)
        elif abs(stride) <= 1:
            penalty = 0.0 if stride >= 0 else 1.0
        elif abs(stride) <= MAX_SHUFFLED_STRIDE:
            penalty = 1.0 + abs(stride)
        elif across and _reads_across(access, vector, across):
            penalty = 4.0
        else:
            penalty = 1.5 * lanes + access.is_store
        if not access.is_store and not across and _is_shared(space, vector, access):
            penalty /= STREAMS
        extra += penalty / space.terms if access.is_total else penalty
    folds = space.points / space.terms * 3 * lanes.bit_length() if vector.is_reduced else 0
    return vectors * (body + extra) + folds


def _is_shared(space: Space, vector: Axis, load: Access) -> bool:
    others = (axis for axis in space.axes if axis is not vector and axis.extent >= STREAMS)
    return space.terms == 1 and not space.conditions and any(a.variable not in load.position.variables for a in others)


def _reads_across(access: Access, vector: Axis, across: Axis) -> bool:
    stride = access.position.stride(vector.variable) or 0
    return not access.is_store and abs(stride) > MAX_SHUFFLED_STRIDE and access.position.stride(across.variable) == 1


def _transposed_axis(space: Space, vector: Axis, width: int) -> Axis | None:
    """An axis along which some array is contiguous that the vector axis strides through."""
    if space.terms == 1 and not space.conditions:
        for axis in space.axes:
            is_loop = axis.extent >= width and axis.jam == 1
            if is_loop and any(_reads_across(access, vector, axis) for access in space.accesses):
                return axis
    return None


def _axis_that_shares_shuffles(space: Space, vector: Axis, width: int) -> Axis | None:
    """An axis along which a strided or gathered load stays the same, as the columns of an all-pairs result do."""
    if space.terms == 1 and not space.conditions:
        loads = (access for access in space.accesses if not access.is_store)
        dear = [load.position.variables for load in loads if space.lane_stride(load, vector, width) not in (0, 1)]
        for axis in reversed(space.axes):
            is_free = axis is not vector and axis.jam == 1 and axis.extent >= STREAMS
            if is_free and any(axis.variable not in used for used in dear):
                return axis
    return None


def _interleaved(tile: Tile, vector: Axis, body: int, totals: int) -> int:
    """Lanes for a vector axis. Several registers at once hide latency, but multiply the code."""
    width, registers = tile.width, tile.b.machine.vector_registers
    if _is_mostly_choices(tile.stage, body):
        return min(width, vector.extent)
    is_hot = tile.stage.points * body // width * (LOOP_TRIPS if tile.is_in_loop else 1) > HOT_OPERATIONS
    most = 4 if body <= (12 if totals else 6) or (is_hot and 20 < body <= 450) else 2 if body <= 120 or is_hot else 1
    most = 2 if most == 1 and body <= 300 and tile.stage.points >= 512 else most
    while most > 1 and (most * totals > registers // 2 or most * width > vector.extent):
        most //= 2
    if most > 2 and body <= 6 and vector.extent % (most * width) == most // 2 * width and not totals:
        most //= 2
    if totals and not vector.is_reduced and math.ceil(vector.extent / width) * totals <= registers // 2 and body <= 12:
        return vector.extent  # one pass over the terms
    return min(most * width, vector.extent)


def _is_mostly_choices(stage: Stage, body: int) -> bool:
    """Whether a body has many selects, and no long function whose latency more vectors would hide."""
    selects = sum(copies for member, copies in stage.members.items() if member.opcode == "select")
    is_long = any(OPCODES[member.opcode].cost > OPCODES["divide"].cost for member in stage.members)
    return selects >= MANY_SELECTS and 20 * selects >= body and not is_long


def _cut(tile: Tile, space: Space, vector: Axis | None) -> None:
    """Split loops where pads and concatenations change source. Unsplit, they test each element instead."""
    size = cost.operations(tile.stage)
    most = min(
        CODE_BUDGET // 4, 2 * CODE_BUDGET // math.prod(axis.jam for axis in space.axes)
    )  # each piece is unrolled
    joins = sum(
        len(root.instruction.operands) - 1 for root in tile.stage.roots if root.instruction.opcode == "concatenate"
    )
    for axis in sorted(space.axes, key=lambda axis: axis is not vector):
        cuts = space.cuts_along(axis)
        pieces = 1 + max(len(cuts) - joins, 0)  # the parts of a concatenation at the root share no code
        if axis.jam == 1 and (axis is vector or size * pieces <= most or pieces == 1):
            axis.cuts, size = cuts, size * pieces
