"""The processor's dot-product instructions. Each 32-bit lane of a factor holds two 16-bit numbers."""

from __future__ import annotations

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import BF16, I16, I32, Value
from hlocc.kernel.shuffles import joined

_BF16_DOTS = {64: "x86.avx512bf16.dpbf16ps.512", 16: "aarch64.neon.bfdot.v4f32.v8bf16"}  # by the bytes of a vector


def add_pair_products(b: Builder, x: Value, y: Value, total: Value) -> Value:
    if total.type.is_float:
        return _add_bf16_products(b, *b.unify(x, y, total))
    words = b.unify(x, y)
    lanes = 2 * words[0].type.lanes
    x, y = (b.cast("sext", b.pure("bitcast", I16.with_lanes(lanes), (word,)), I32) for word in words)
    return total + (b.shuffle(x * y, range(0, lanes, 2)) + b.shuffle(x * y, range(1, lanes, 2)))  # LLVM knows this form


def _add_bf16_products(b: Builder, x: Value, y: Value, total: Value) -> Value:
    """These take whole registers, so a narrower vector repeats its last lane."""
    lanes, width, sums = total.type.lanes, b.machine.vector_bytes // 4, []
    for first in range(0, lanes, width):
        *factors, part = (b.shuffle(v, [min(first + k, lanes - 1) for k in range(width)]) for v in (x, y, total))
        halves = (b.pure("bitcast", BF16.with_lanes(2 * width), (factor,)) for factor in factors)
        sums.append(b.pure("intrinsic", part.type, (part, *halves), _BF16_DOTS[b.machine.vector_bytes]))
    return b.shuffle(joined(b, sums), range(lanes))
