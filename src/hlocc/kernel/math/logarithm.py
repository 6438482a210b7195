"""log and its relatives. All write x as 2^n (1 + f) with 1 + f near 1, and use log(1 + f) = 2 atanh(f / (2 + f))."""

from __future__ import annotations

import math

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value
from hlocc.kernel.math import pairs
from hlocc.kernel.math.coefficients import LOG, LONG_LOG
from hlocc.kernel.math.exponential import LN2, LN2_PARTS
from hlocc.kernel.math.floats import (
    absolute,
    at_most,
    exponent_bias,
    fraction_bits,
    from_bits,
    is_finite,
    polynomial,
    smallest_normal,
    to_bits,
    with_sign_of,
)
from hlocc.kernel.math.outline import out_of_line
from hlocc.kernel.math.pairs import Pair

_ROOT_OF_HALF = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}
_HUGE = 2.0**28  # From here on, 1 is nothing beside a number's square.


def _split(b: Builder, x: Value) -> tuple[Value, Value]:
    """n and 1 + f, for a positive normal x."""
    bits, width = to_bits(b, x), fraction_bits(x)
    above = bits - _ROOT_OF_HALF[x.type.bits]
    near_one = from_bits(b, bits - (above & (-1 << width)))
    if x.type.bits == 32:
        return b.cast("sitofp", b.binary("ashr", above, width), x.type), near_one
    # Few processors convert vectors of i64. Put n + 2048 in the low bits of 2^52 instead.
    return from_bits(b, (above >> width) ^ 0x4330000000000800) - (2.0**52 + 2048), near_one


def _split_subnormal_too(b: Builder, x: Value) -> tuple[Value, Value]:
    is_subnormal = b.compare("olt", x, smallest_normal(x))
    n, near_one = _split(b, b.select(is_subnormal, x * 2.0**64, x))
    return b.select(is_subnormal, n - 64, n), near_one


def _assemble(b: Builder, n: Value, f: Value, low: Value | None = None) -> Value:
    """n ln 2 + log(1 + f) + low. Only a correction to the exact f goes through the division."""
    ln2_high, ln2_low = LN2_PARTS[f.type.bits]
    small = n * ln2_low if low is None else b.multiply_add(n, ln2_low, low)
    s = f / (f + 2)
    square = s * s
    series = polynomial(b, square, LOG[f.type.bits])
    if b.machine.has_fma:
        correction = b.multiply_add(s, b.multiply_add(square, series, -f), small)
    else:
        half_square = f * f * 0.5
        correction = s * (square * series + half_square) + small - half_square
    return b.multiply_add(n, ln2_high, f + correction)


def _is_unusual(b: Builder, x: Value, binades: int) -> Value:
    """Whether x is anything but a positive number in the first `binades` normal binades."""
    width = fraction_bits(x)
    return b.compare("uge", to_bits(b, x) - (1 << width), binades << width)


def _at_the_edges(b: Builder, result: Value, x: Value) -> Value:
    """log(x) where x is not positive and finite, else `result`."""
    result = b.select(b.compare("oeq", x, math.inf), x, result)
    return b.select(b.compare("ogt", x, 0), result, b.select(b.compare("oeq", x, 0), -math.inf, x * math.nan))


@out_of_line
def _log_of_any(b: Builder, x: Value) -> Value:
    n, near_one = _split_subnormal_too(b, x)
    return _at_the_edges(b, _assemble(b, n, near_one - 1), x)


def log(b: Builder, x: Value) -> Value:
    if b.machine.is_branch_free:
        return _log_of_any(b, x)
    n, near_one = _split(b, x)
    is_unusual = _is_unusual(b, x, 2 * exponent_bias(x))
    return b.patch(_assemble(b, n, near_one - 1), is_unusual, lambda: _log_of_any(b, x))


def log1p(b: Builder, x: Value) -> Value:
    total = x + 1
    n, near_one = _split(b, total)
    # f is (x + 1) / 2^n - 1, worked out from x itself so that it keeps the bits that the sum lost.
    scale = from_bits(b, to_bits(b, near_one) - to_bits(b, total) + (exponent_bias(x) << fraction_bits(x)))
    usual = with_sign_of(b, _assemble(b, n, b.multiply_add(x, scale, scale - 1)), x)
    return b.patch(usual, _is_unusual(b, total, 2 * exponent_bias(x) - 2), lambda: _log_of_any(b, total))


def log_for_f32(b: Builder, x: Value) -> Value:
    """log of an f32 that is held as an f64, to 36 bits."""
    n, near_one = _split(b, x)
    s = (near_one - 1) / (near_one + 1)
    return _at_the_edges(b, b.multiply_add(s, polynomial(b, s * s, (2, 2 / 3, *LONG_LOG[32])), n * LN2), x)


def long_log(b: Builder, x: Value) -> Pair:
    """log of an f64, to 64 bits. The low part means nothing unless the high one is finite."""
    n, near_one = _split_subnormal_too(b, x)
    f = near_one - 1
    s, s_low = pairs.quotient(b, Pair(f, b.constant(x.type, 0)), pairs.ordered_sum(2, f))
    square = pairs.product(b, s, s)
    cube = pairs.product(b, square.high, s)
    third_term = pairs.product(b, cube.high, b.constant(x.type, 2 / 3))
    ln2_high, ln2_low = LN2_PARTS[64]
    first = pairs.ordered_sum(n * ln2_high, s + s)
    second = pairs.ordered_sum(first.high, third_term.high)

    beyond = b.multiply_add(square.high, polynomial(b, square.high, LONG_LOG[64]), 2.0**-53 / 3)  # 2/3 - float(2/3)
    low = b.multiply_add(b.multiply_add(square.low, s, cube.low), 2 / 3, third_term.low) + first.low + second.low
    low = b.multiply_add(s_low, polynomial(b, square.high, (2, 2, 2)), low)
    total = pairs.ordered_sum(second.high, b.multiply_add(n, ln2_low, b.multiply_add(cube.high, beyond, low)))
    return Pair(_at_the_edges(b, total.high, x), total.low)


def _log_of_sum_with_root(b: Builder, x: Value, sign: int) -> Value:
    """log(x + sqrt(x^2 + sign)) for x >= 0, in pairs, since the sum may be near 1."""
    bounded = at_most(b, x, _HUGE)
    square = pairs.product(b, bounded, bounded)
    rough = pairs.exact_sum(square.high, sign)
    under = pairs.ordered_sum(rough.high, rough.low + square.low)
    root = b.intrinsic("sqrt", under.high)
    root_low = (pairs.residual(b, under.high, root, root) + under.low) / (root + root + smallest_normal(x))
    total = pairs.exact_sum(bounded, root)

    is_huge = b.compare("ogt", x, _HUGE)  # The sum is 2 x, which may overflow.
    n, near_one = _split(b, b.select(is_huge, x, total.high))
    result = _assemble(b, b.select(is_huge, n + 1, n), near_one - 1, (total.low + root_low) / total.high)
    return b.select(is_finite(b, x), result, x)


def _unless_small(b: Builder, magnitude: Value, x: Value) -> Value:
    """An odd function that is x + O(x^3), from its value at |x|."""
    is_small = b.compare("olt", absolute(b, x), 2.0 ** -(fraction_bits(x) // 2 + 1))
    return b.select(is_small, x, with_sign_of(b, magnitude, x))


@out_of_line
def asinh(b: Builder, x: Value) -> Value:
    return _unless_small(b, _log_of_sum_with_root(b, absolute(b, x), 1), x)


@out_of_line
def acosh(b: Builder, x: Value) -> Value:
    return b.select(b.compare("olt", x, 1), math.nan, _log_of_sum_with_root(b, x, -1))


@out_of_line
def atanh(b: Builder, x: Value) -> Value:
    size = absolute(b, x)
    ratio = pairs.quotient(b, pairs.ordered_sum(1, size), pairs.ordered_sum(1, -size))
    n, near_one = _split(b, ratio.high)
    result = _assemble(b, n, near_one - 1, ratio.low / ratio.high) * 0.5
    return _unless_small(b, _at_the_edges(b, result, ratio.high), x)
