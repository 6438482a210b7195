"""Which loop of a stage neighbouring threads should step along, so that their accesses coalesce."""

from __future__ import annotations

from hlocc.fusion.indexing import Read
from hlocc.fusion.placement import position_in
from hlocc.fusion.stage import Stage
from hlocc.gpu.block import WARP
from hlocc.kernel.ir import KERNEL_ALIGNMENT

MAX_LANES = 4
MAX_WIDENED_SIZE = 120  # a longer stage is bound by arithmetic, and lanes would only multiply its code
MAX_STAGED_LOADS = 3


def _stride(read: Read, stage: Stage, position: int, sees_clamps: bool = False) -> int | None:
    at = read.at if sees_clamps else tuple(i.unclamped() for i in read.at)
    return position_in(read.array.shape, at).stride(stage.variables[position])


def _accesses(stage: Stage) -> list[Read]:
    return [read for read in dict.fromkeys([*stage.loads, *stage.stores()]) if read.array.size > 1]


def fastest_loop(stage: Stage) -> int | None:
    """The last loop or, in a reduction, the one along which the least data is strided."""
    if not stage.reduced:
        return len(stage.dims) - 1 if stage.dims else None
    accesses = _accesses(stage)

    def merit(position: int) -> tuple[int, bool, int]:
        strided = sum(read.array.size for read in accesses if _stride(read, stage, position) not in (-1, 0, 1))
        return -strided, position not in stage.reduced, position

    return max((p for p in range(len(stage.dims)) if p not in stage.whole), key=merit, default=None)


def lanes_along(stage: Stage, position: int | None) -> int:
    """How many neighbouring elements a thread can move at once."""
    if position is None or stage.size > MAX_WIDENED_SIZE:
        return 1
    strides = {read: _stride(read, stage, position, sees_clamps=True) for read in _accesses(stage)}
    if not {*strides.values()} <= {0, 1}:
        return 1
    widest = max((read.array.dtype.bytes for read, stride in strides.items() if stride), default=1)
    lanes = min(MAX_LANES, KERNEL_ALIGNMENT // widest)
    while stage.dims[position] % lanes:
        lanes //= 2
    return lanes


def transposed_loads(stage: Stage) -> tuple[int, list[Read]] | None:
    """If an elementwise stage reads large arrays across the grain: the loop that they lie along, and the reads."""
    last = len(stage.dims) - 1
    if stage.reduced or last < 1 or stage.dims[last] < WARP // 2:
        return None
    large = [read for read in dict.fromkeys(stage.loads) if 2 * read.array.size >= stage.points]
    strided = [read for read in large if _stride(read, stage, last) not in (-1, 0, 1)]
    for position in reversed(range(last)):
        reads = [read for read in strided if _stride(read, stage, position) in (-1, 1)]
        if reads and stage.dims[position] >= WARP // 2:
            return position, reads[:MAX_STAGED_LOADS]
    return None
