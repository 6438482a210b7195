"""Top-k: drop most of a row before sorting it.

Deal the row into at least k groups. Each has a least key, so the first k keys are at most the greatest of those.
Few others are. A row where many are is still sorted in linear time.
"""

from __future__ import annotations

from hlocc.cpu.sort.rows import Rows
from hlocc.kernel.ir import I32, I64, Pointer, Value

GROUPS = 16  # at a time: a cache line of keys
BLOCK = 64  # keys that are tested at once. Up to this many are read past the row's end, and ignored.


def _groups(row: Rows) -> int:
    return -(-row.wanted // GROUPS) * GROUPS


def expected_size(row: Rows) -> int:
    """About g ln g, as in collecting g coupons."""
    return _groups(row) * _groups(row).bit_length() * 3 // 4


def is_worthwhile(row: Rows) -> bool:
    return 2 * expected_size(row) <= row.length


def emit(row: Rows, keys: Pointer, positions: Pointer) -> Value:
    """List in order the positions that may be among the first `row.wanted`, and give their number."""
    b, bound = row.b, _bound(row, keys)
    count = b.variable(b.constant(I64, 0))
    with b.loop("block", 0, -(-row.length // BLOCK)) as block:
        passes = b.compare("ule", b.load(keys, block * BLOCK, BLOCK), bound)
        pending = b.variable(b.pure("bitcast", I64, (passes,)))
        with b.while_loop(lambda: b.compare("ne", pending.get(), 0)):
            bits = pending.get()
            position = block * BLOCK + b.intrinsic("ctpop", ~bits & bits - 1)
            b.store(positions, count.get(), b.resize(position, positions.element, signed=False))
            count.set(count.get() + b.resize(b.compare("ult", position, row.length), I64, signed=False))
            pending.set(bits & bits - 1)
    return count.get()


def _bound(row: Rows, keys: Pointer) -> Value:
    b, indices, groups = row.b, row.tile.indices, _groups(row)
    greatest = b.variable(b.constant(I32.with_lanes(GROUPS), 0))
    with indices.loop("groups", 0, groups // GROUPS) as number:
        least = b.variable(b.constant(greatest.type, -1))
        with indices.loop("member", 0, row.length // groups) as member:
            members = b.load(indices.advance(keys, member * groups + number * GROUPS), lanes=GROUPS)
            least.set(b.intrinsic("umin", least.get(), members))
        greatest.set(b.intrinsic("umax", greatest.get(), least.get()))
    return b.pure("intrinsic", I32, (greatest.get(),), "vector.reduce.umax")
