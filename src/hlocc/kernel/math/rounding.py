"""Rounding to whole numbers, and the remainder. All results are exact."""

from __future__ import annotations

import math

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F64, I64, Value
from hlocc.kernel.math.floats import (
    absolute,
    exponent_bias,
    fraction_bits,
    from_bits,
    is_finite,
    narrow,
    to_bits,
    with_sign_of,
)
from hlocc.kernel.math.outline import lane_by_lane


def round_to_even(b: Builder, x: Value) -> Value:
    if b.machine.has_rounding:
        return b.intrinsic("roundeven", x)
    size, step = absolute(b, x), 2.0 ** fraction_bits(x)
    return b.select(b.compare("olt", size, step), with_sign_of(b, size + step - step, x), x)


def floor(b: Builder, x: Value) -> Value:
    if b.machine.has_rounding:
        return b.intrinsic("floor", x)
    nearest = round_to_even(b, x)
    return b.select(b.compare("ogt", nearest, x), nearest - 1, nearest)


def ceil(b: Builder, x: Value) -> Value:
    return b.intrinsic("ceil", x) if b.machine.has_rounding else -floor(b, -x)


def round_away_from_zero(b: Builder, x: Value) -> Value:
    # A whole half would carry the number just below a half up to 1.
    almost_half = 0.5 - 2.0 ** -(fraction_bits(x) + 2)
    return with_sign_of(b, floor(b, absolute(b, x) + almost_half), x)


def remainder(b: Builder, x: Value, y: Value) -> Value:
    """What is left of x after taking out whole multiples of y. It has the sign of x."""
    dividend, divisor = absolute(b, x), absolute(b, y)
    if not b.machine.has_fma:
        return with_sign_of(b, _long_remainder(b, dividend, divisor), x)
    # While the quotient has few enough bits, it is right or one too many, and the fused product is exact.
    quotient = floor(b, dividend / divisor)
    left = b.multiply_add(-quotient, divisor, dividend)
    usual = b.select(b.compare("olt", left, 0), left + divisor, left)
    is_hard = b.compare("uge", quotient, 2.0 ** fraction_bits(x)) | b.compare("oeq", divisor, math.inf)
    return with_sign_of(b, b.patch(usual, is_hard, lambda: _long_remainder(b, dividend, divisor), is_long=True), x)


def _significand_and_exponent(b: Builder, x: Value) -> tuple[Value, Value]:
    """An integer and the biased exponent that scales it, for a number that is not negative."""
    bits = b.resize(to_bits(b, x), I64, signed=False)
    exponent = b.intrinsic("umax", bits >> fraction_bits(x), 1)
    return bits - (exponent - 1 << fraction_bits(x)), exponent


@lane_by_lane
def _long_remainder(b: Builder, x: Value, y: Value) -> Value:
    """Long division of one significand by the other, with as many bits at a time as an i64 has room for."""
    width = fraction_bits(x)
    (dividend, x_exponent), (divisor, y_exponent) = (_significand_and_exponent(b, z) for z in (x, y))
    divisor = b.intrinsic("umax", divisor, 1)
    left, places = b.variable(b.binary("urem", dividend, divisor)), b.variable(x_exponent - y_exponent)
    with b.while_loop(lambda: b.compare("sgt", places.get(), 0)):
        step = b.intrinsic("umin", places.get(), 63 - width)
        left.set(b.binary("urem", left.get() << step, divisor))
        places.set(places.get() - step)
    scale = from_bits(b, y_exponent + (1023 - exponent_bias(x)) << 52)
    result = narrow(b, b.cast("sitofp", left.get(), F64) * 2.0**-width * scale, x)
    is_defined = is_finite(b, x) & b.compare("ogt", y, 0)
    return b.select(is_defined, b.select(b.compare("olt", x, y), x, result), x * y / (x * y))  # NaN
