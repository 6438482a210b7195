"""Plans how a nest keeps the running totals of its reductions, once its vector axis is chosen."""

from __future__ import annotations

import math

from hlocc.cpu.space import Axis, Space
from hlocc.cpu.streaming import LIGHT_OPERATIONS, STREAMS
from hlocc.cpu.tile import Tile
from hlocc.fusion import cost
from hlocc.kernel.indices import vector_runs

MIN_POINTS = 1024  # a smaller reduction does not repay more code
FOLDED_VECTORS = 16  # in a row, up to which folding its totals is much of its cost
MAX_FOLDED = 16
CHAINS = 5  # of running totals, which together hide the latency of each step


def total_lanes(vector: Axis, width: int) -> int:
    """Of the running totals, where vectors lie along the terms."""
    return 1 << (vector_runs(vector.lanes, width)[0][1] - 1).bit_length()


def plan_row_totals(tile: Tile, space: Space, vector: Axis, rows: Axis) -> None:
    """Vectors lie along the terms. Short rows fold their totals together."""
    side = min(total_lanes(vector, tile.width), tile.width, MAX_FOLDED)
    if space.terms > FOLDED_VECTORS * tile.width or tile.stage.points < MIN_POINTS or side < 4:
        return
    may_repeat = not (tile.is_in_place or tile.resumes)
    is_plain_loop = not (rows.window or rows.cuts) and rows.extent >= side
    is_even = rows.extent % side == 0 or (may_repeat and (-rows.extent % side) * 8 <= rows.extent)
    if is_plain_loop and is_even and all(root.instruction.dtype.bits >= 8 for root in tile.stage.roots):
        rows.folded = side


def plan_column_totals(tile: Tile, space: Space, vector: Axis, reduced: list[Axis], totals: int) -> list[Axis]:
    """Vectors lie along the results. Many columns take a few terms at a time, and few keep several totals each.

    Gives the loops over terms.
    """
    if not reduced or tile.stage.whole:
        return reduced
    first, last = reduced[0], reduced[-1]
    reach = max(space.reach(access.position, reduced) for access in space.accesses)
    is_deep = space.terms > 2 * STREAMS and min(reach, space.terms * vector.extent) * 4 > tile.b.machine.l1_bytes * 2
    if is_deep and vector.extent > 2 * vector.lanes and not first.cuts:
        first.chunk = max(STREAMS * first.extent // space.terms, 1)
        first.streams = first.chunk if first is last else 1
    elif cost.operations(tile.stage) <= LIGHT_OPERATIONS and tile.stage.points >= MIN_POINTS and not space.conditions:
        chains = totals * math.ceil(vector.lanes / tile.width)
        ways = next((n for n in range(CHAINS // chains, 1, -1) if last.extent % n == 0), 1)
        if ways > 1 and last.extent >= 8 * ways and last.jam == 1:
            outer, inner = space.split(last, ways)
            inner.is_apart = True
            return [*reduced[:-1], outer, inner]
    return reduced
