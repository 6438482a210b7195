"""Rearrangements of lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I16, I32, Value

SEGMENT_BITS = 128  # shuffles within a segment are the cheap ones on x86


def widen(b: Builder, x: Value, lanes: int, filler: Value) -> Value:
    """`x`, then copies of the scalar `filler`."""
    have = x.type.lanes
    return b.shuffle(x, [min(lane, have) for lane in range(lanes)], b.splat(filler, have)) if have < lanes else x


def interleave(b: Builder, vectors: Sequence[Value]) -> Value:
    """The first lane of each, then the second of each, and so on."""
    lanes, parts = vectors[0].type.lanes, list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [b.shuffle(x, range(2 * x.type.lanes), y) for x, y in pairs]
    return b.shuffle(parts[0], [k * lanes + lane for lane in range(lanes) for k in range(len(vectors))])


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


def pair_products(b: Builder, x: Value, y: Value) -> Value:
    """Each 32-bit lane holds two 16-bit numbers. Gives the sum of their products, in the form that LLVM knows."""
    words = b.unify(x, y)
    lanes = 2 * words[0].type.lanes
    x, y = (b.cast("sext", b.pure("bitcast", I16.with_lanes(lanes), (word,)), I32) for word in words)
    return b.shuffle(x * y, range(0, lanes, 2)) + b.shuffle(x * y, range(1, lanes, 2))


def fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a power of two of lanes into one, by halves."""
    while (half := x.type.lanes // 2) >= 1:
        x = combine(b.shuffle(x, range(half)), b.shuffle(x, range(half, 2 * half)))
    return x
