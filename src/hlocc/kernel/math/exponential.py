"""exp and its relatives. All write x as n ln 2 + r, so that exp(x) is 2^n exp(r) with a small r."""

from __future__ import annotations

import math
from typing import NamedTuple

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value
from hlocc.kernel.math.coefficients import COTH, EXP
from hlocc.kernel.math.floats import (
    absolute,
    at_least,
    at_most,
    exponent_bias,
    fraction_bits,
    from_bits,
    polynomial,
    to_bits,
    whole_step,
    with_sign_of,
)
from hlocc.kernel.math.outline import out_of_line
from hlocc.kernel.math.pairs import ordered_sum

LN2 = math.log(2)
# ln 2 in two parts, by the bits of the type. The first is short enough that any exponent times it is exact.
LN2_PARTS = {32: (0.693145751953125, 1.4286068203094173e-06), 64: (0.6931471803691238, 1.9082149292705877e-10)}


class _Reduced(NamedTuple):
    r: Value
    lost: Value  # what r lost when it was rounded
    shifted: Value  # n + _step(x, offset)
    scale: Value  # 2^(n + offset), if that is normal


def _step(x: Value, offset: int) -> float:
    """Adding this to n rounds it, and leaves the exponent field of 2^(n + offset) in the low bits."""
    return whole_step(x) + exponent_bias(x) + offset


def _power_of_two(b: Builder, shifted: Value) -> Value:
    return from_bits(b, to_bits(b, shifted) << fraction_bits(shifted))


def _reduce(b: Builder, x: Value, offset: int = 0, low: Value | None = None) -> _Reduced:
    shifted = b.multiply_add(x, 1 / LN2, _step(x, offset))
    n = shifted - _step(x, offset)
    ln2_high, ln2_low = LN2_PARTS[x.type.bits]
    rough = b.multiply_add(n, -ln2_high, x)
    if low is None:
        r = b.multiply_add(n, -ln2_low, rough)
        lost = b.multiply_add(n, -ln2_low, rough - r)
    else:
        r, lost = ordered_sum(rough, b.multiply_add(n, -ln2_low, low))
    return _Reduced(r, lost, shifted, _power_of_two(b, shifted))


def _curve(b: Builder, r: Value, lost: Value) -> Value:
    """exp(r + lost) - 1 - r."""
    return b.multiply_add(r * r, polynomial(b, r, EXP[r.type.bits]), b.multiply_add(lost, r, lost))


def exp(b: Builder, x: Value, low: Value | None = None, may_overflow: bool = True) -> Value:
    """exp(x + low), where `low` is finite and below the last bits of x."""
    # The scale is raised, and exp(r) lowered, so that the scale is normal even where the result is subnormal.
    bias, headroom = exponent_bias(x), fraction_bits(x) + 1
    lowering = 2.0**-headroom
    # At this bound the scale's bits are all zero. So underflow is a product with 0, which no processor is slow at.
    r, lost, shifted, scale = _reduce(b, at_least(b, x, -(bias + headroom) * LN2), headroom, low)
    if b.machine.has_fma and low is None:
        lowered = polynomial(b, r, [lowering * c for c in (1, 1, *EXP[x.type.bits])])
    else:
        lowered = (r + _curve(b, r, lost) + 1) * lowering
    if not may_overflow:
        return lowered * scale

    def is_above(n: int) -> Value:
        return b.compare("ogt", shifted, _step(x, headroom) + n)

    def near_overflow() -> Value:
        return b.select(is_above(bias + 1), math.inf, lowered * _power_of_two(b, shifted - 64) * 2.0**64)

    return b.patch(lowered * scale, is_above(bias - headroom), near_overflow)


def exp_for_f32(b: Builder, x: Value) -> Value:
    """exp of an f64, with only the range and the precision that rounding to f32 needs."""
    reduced = _reduce(b, at_most(b, at_least(b, x, -200), 200))
    return polynomial(b, reduced.r, (1, 1, *EXP[32])) * reduced.scale


def logistic(b: Builder, x: Value) -> Value:
    small = exp(b, -absolute(b, x), may_overflow=False)
    # 1 / (1 + small) is 1 - share, and the rounding errors of a small share hardly reach the result.
    share = small / (small + 1)
    numerator = b.select(b.compare("olt", x, 0), small, 1)
    return b.multiply_add(-numerator, share, numerator)


def _unless_tiny(b: Builder, result: Value, x: Value) -> Value:
    """For functions that are x itself near 0, where scaling would lose a subnormal's bits or a zero's sign."""
    return b.select(b.compare("olt", absolute(b, x), 2.0**-60), x, result)


def expm1(b: Builder, x: Value) -> Value:
    # A quarter of the result is worked out, so that the scale stays finite wherever the result does.
    r, lost, _, scale = _reduce(b, at_most(b, at_least(b, x, -40), (exponent_bias(x) + 2) * LN2), -2)
    line = b.multiply_add(scale, r, scale - 0.25)
    return _unless_tiny(b, b.multiply_add(scale, _curve(b, r, lost), line) * 4, x)


def _hyperbolic(b: Builder, x: Value, sign: int) -> Value:
    """(exp(|x|) + sign exp(-|x|)) / 2. As in expm1, a quarter of it is worked out."""
    r, lost, _, rising = _reduce(b, at_most(b, absolute(b, x), (exponent_bias(x) + 3) * LN2), -3)
    falling = sign / 64 / rising
    curves = b.multiply_add(rising, _curve(b, r, lost), falling * _curve(b, -r, -lost))
    return (b.multiply_add(rising - falling, r, curves) + (rising + falling)) * 4


@out_of_line
def sinh(b: Builder, x: Value) -> Value:
    return _unless_tiny(b, with_sign_of(b, _hyperbolic(b, x, -1), x), x)


@out_of_line
def cosh(b: Builder, x: Value) -> Value:
    return _hyperbolic(b, x, 1)


def tanh(b: Builder, x: Value) -> Value:
    """With |x| = n ln(2) / 2 + r, exp(2 |x|) is 2^n (C + r) / (C - r), where C = r coth r is a short polynomial.

    So tanh |x| is N / (N + C - r), where N = (2^n - 1) (C + r) / 2 + r: one division, and nothing cancels.
    """
    bounded = at_most(b, absolute(b, x), 20)
    # Rounding errors count most just below a result of 1/4 or 1/2. The offset gives both a smaller n.
    shifted = b.multiply_add(bounded, 2 / LN2, -0.25) + _step(x, -1)
    n = shifted - _step(x, -1)
    if b.machine.has_fma and x.type.bits == 32:
        r = b.multiply_add(n, -LN2 / 2, bounded)  # The error grows with n, but tanh flattens faster.
    else:
        high, low = LN2_PARTS[x.type.bits]
        r = b.multiply_add(n, -low / 2, b.multiply_add(n, -high / 2, bounded))
    square = r * r
    series = polynomial(b, square, COTH[x.type.bits])
    growth = _power_of_two(b, shifted) - 0.5
    numerator = b.multiply_add(growth, b.multiply_add(square, series, r), r) + growth
    return with_sign_of(b, numerator / (numerator + b.multiply_add(square, series, -r) + 1), x)
