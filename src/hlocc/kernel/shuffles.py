"""Rearrangements of lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value

SEGMENT_BITS = 128  # shuffles within a segment are the cheap ones on x86


def widen(b: Builder, x: Value, lanes: int, filler: Value) -> Value:
    """`x`, then copies of the scalar `filler`."""
    have = x.type.lanes
    return b.shuffle(x, [min(lane, have) for lane in range(lanes)], b.splat(filler, have)) if have < lanes else x


def joined(b: Builder, vectors: Sequence[Value]) -> Value:
    """One after another, with the last repeated up to a power of two of them."""
    parts = list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [b.shuffle(x, range(2 * x.type.lanes), y) for x, y in pairs]
    return parts[0]


def interleave(b: Builder, vectors: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on."""
    lanes = vectors[0].type.lanes
    return b.shuffle(joined(b, vectors), [k * lanes + lane for lane in range(lanes) for k in range(len(vectors))])


def transpose(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """The columns of a square whose side is a power of two."""
    side, rows = len(rows), list(rows)
    segment = min(side, SEGMENT_BITS // rows[0].type.bits)
    block = side // 2
    while block >= segment:  # trade the off-diagonal blocks
        lower = [lane - block + side if lane & block else lane for lane in range(side)]
        upper = [lane + block for lane in lower]
        rows = [b.shuffle(rows[k & ~block], upper if k & block else lower, rows[k | block]) for k in range(side)]
        block //= 2
    half = segment // 2
    zipped = [lane - lane % segment + lane % segment // 2 + lane % 2 * side for lane in range(side)]
    for _ in range(segment.bit_length() - 1):  # perfect shuffles within each segment
        firsts = [k - k % segment + k % segment // 2 for k in range(side)]
        rows = [
            b.shuffle(rows[i], [lane + k % 2 * half for lane in zipped], rows[i + half]) for k, i in enumerate(firsts)
        ]
    return rows


def columns(b: Builder, rows: Sequence[Value]) -> list[Value]:
    """Of rows of up to four 32-bit elements. Every fourth row shares a register, so shuffles stay in their segments."""
    length, count = rows[0].type.lanes, len(rows)
    wide = [b.shuffle(row, [min(k, length) for k in range(4)], b.constant(row.type, 0)) for row in rows]
    wide += wide[-1:] * (max(4, 1 << (count - 1).bit_length()) - count)
    stacked = [joined(b, wide[k::4]) for k in range(4)]
    lanes = stacked[0].type.lanes

    def within_segments(x: Value, y: Value, picks: Sequence[int]) -> Value:
        return b.shuffle(x, [start + k % 4 + k // 4 * lanes for start in range(0, lanes, 4) for k in picks], y)

    found = []
    for column in range(length):
        first, odd = column & 2, 2 * (column & 1)
        zipped = first, first + 4, first + 1, first + 5
        upper, lower = (within_segments(stacked[k], stacked[k + 1], zipped) for k in (0, 2))
        found.append(b.shuffle(within_segments(upper, lower, (odd, odd + 1, odd + 4, odd + 5)), range(count)))
    return found


def fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combine a power of two of lanes into fewer, by halves."""
    while (half := x.type.lanes // 2) >= lanes:
        x = combine(b.shuffle(x, range(half)), b.shuffle(x, range(half, 2 * half)))
    return x


def fold_each(b: Builder, rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Fold each row of a square into one lane of the result. Every shuffle serves two rows."""
    side, rows = len(rows), list(rows)
    segment = min(side, SEGMENT_BITS // max(rows[0].type.bits, 8))
    within = [start + side * y + k for start in range(0, side, segment) for y in (0, 1) for k in range(0, segment, 2)]
    across = [start + k for start in range(0, 2 * side, 2 * segment) for k in range(segment)]
    while len(rows) > 1:
        evens, step = (within, 1) if len(rows) > side // segment else (across, segment)
        odds = [lane + step for lane in evens]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(b.shuffle(x, evens, y), b.shuffle(x, odds, y)) for x, y in pairs]
    return rows[0]
