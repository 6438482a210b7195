"""sin, cos and tan. f32 is worked out in f64, which all but rounds it correctly; f64 is worked out in pairs."""

from __future__ import annotations

import math

import numpy as np

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F64, I64, Type, Value
from hlocc.kernel.math import pairs
from hlocc.kernel.math.coefficients import COS, SIN
from hlocc.kernel.math.floats import absolute, from_bits, narrow, polynomial, to_bits, whole_step, widen
from hlocc.kernel.math.outline import lane_by_lane, out_of_line
from hlocc.kernel.math.pairs import Pair

HALF_PI = (math.pi / 2, 6.123233995736766e-17)
# Also pi / 2, but the first part has 33 bits: its product with the quarter turns in up to _NEAR is exact.
_SHORT_HALF_PI = (1.5707963267341256, 6.077100506506192e-11)
_NEAR = 2.0**20
_TWO_OVER_PI_BITS = 1168
_TWO_OVER_PI = int(
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e006492eea09d1921cfe1d"
    "eb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f49c845f8bbdf9283b1ff897ffde05980fef2f118b"
    "5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d085603",
    16,
)


def sin(b: Builder, x: Value) -> Value:
    return _sine(b, x, 0)


def cos(b: Builder, x: Value) -> Value:
    return _sine(b, x, 1)


@out_of_line
def tan(b: Builder, x: Value) -> Value:
    if x.type.bits == 32:
        usual, is_hard = narrow(b, _short_sine(b, x, 0) / _short_sine(b, x, 1), x), _is_far(b, x)
    else:
        quadrant, r, is_hard = _reduce(b, x)
        usual = _keep_zero(b, _tangent_in(b, quadrant, r), x)
    return b.patch(usual, is_hard, lambda: _hard_tangent(b, x), is_long=True)


def _sine(b: Builder, x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns pi / 2)."""
    if x.type.bits == 32:
        usual, is_hard = narrow(b, _short_sine(b, x, quarter_turns), x), _is_far(b, x)
    else:
        quadrant, r, is_hard = _reduce(b, x)
        usual = _sine_in(b, quadrant + quarter_turns, r)
        usual = usual if quarter_turns else _keep_zero(b, usual, x)
    return b.patch(usual, is_hard, lambda: _hard_sine(b, x, b.constant(x.type.as_integer, quarter_turns)), is_long=True)


@lane_by_lane
def _hard_sine(b: Builder, x: Value, quarter_turns: Value) -> Value:
    if x.type.bits == 32:
        return narrow(b, _far_short_sine(b, x, b.resize(quarter_turns, I64, signed=False)), x)
    quadrant, r = _reduce_exactly(b, x)
    return _sine_in(b, quadrant + quarter_turns, r)


@lane_by_lane
def _hard_tangent(b: Builder, x: Value) -> Value:
    return narrow(b, _tangent_in(b, *_reduce_exactly(b, widen(b, x))), x)


def _is_far(b: Builder, x: Value) -> Value:
    return b.compare("ogt", absolute(b, x), _NEAR)


def _turns(b: Builder, x: Value) -> Value:
    """x / 2 pi modulo 1 as a fraction of 192 bits, for a scalar f64 of at least 1/2. This is Payne and Hanek's way.

    x is an integer times a power of two. Of 2 / pi, the bits before a window give whole turns, and those after it
    are too small to matter.
    """
    wide, bits = Type("i", 192), to_bits(b, x)
    exponent = b.intrinsic("umax", (bits >> 52) & 0x7FF, 1022)
    start = (_TWO_OVER_PI_BITS + 1075 - 190 + 7) - exponent  # Its bytes move the window, and its bits the integer.
    integer = ((bits & ((1 << 52) - 1)) | (1 << 52)) << (~start & 7)
    integer = b.select(b.compare("slt", bits, 0), -integer, integer)
    digits = np.frombuffer(_TWO_OVER_PI.to_bytes(_TWO_OVER_PI_BITS // 8 + 8, "little"), np.uint8)
    window = b.pure("bitcast", wide, (b.load(b.table(digits), start >> 3, 24),))
    return window * b.resize(integer, wide, signed=True)


# f32: the distance r to the nearest zero of the result, so that one polynomial serves every quadrant.


def _sine_from_zero(b: Builder, r: Value, sign: Value) -> Value:
    return from_bits(b, to_bits(b, r) ^ sign) * polynomial(b, r * r, (1, *SIN[32]))


def _short_sine(b: Builder, x: Value, quarter_turns: int) -> Value:
    """An f64 that is right to 35 bits."""
    x = widen(b, x)
    step = whole_step(x)
    shifted = b.multiply_add(x, 1 / math.pi, 0.5) + step if quarter_turns else b.multiply_add(x, 1 / math.pi, step)
    n = shifted - step - 0.5 if quarter_turns else shifted - step
    r = b.multiply_add(n, -2 * _SHORT_HALF_PI[1], b.multiply_add(n, -2 * _SHORT_HALF_PI[0], x))
    return _sine_from_zero(b, r, to_bits(b, shifted) << 63)


def _far_short_sine(b: Builder, x: Value, quarter_turns: Value) -> Value:
    x = widen(b, x)
    turns = b.resize(_turns(b, x) >> 128, I64, signed=False) + (quarter_turns << 62)
    r = b.multiply_add(b.cast("sitofp", turns << 1, F64), math.pi * 2.0**-64, x - x)  # NaN unless x is finite
    return _sine_from_zero(b, r, (turns + (1 << 62)) & (1 << 63))


# f64: a quadrant, and the distance r from its axis.


def _reduce(b: Builder, x: Value) -> tuple[Value, Pair, Value]:
    """The quadrant, r, and where they fail: x is too large, or too near an axis for 86 bits of pi."""
    shifted = b.multiply_add(x, 2 / math.pi, whole_step(x))
    n = shifted - whole_step(x)
    r = pairs.ordered_sum(b.multiply_add(n, -_SHORT_HALF_PI[0], x), n * -_SHORT_HALF_PI[1])
    has_cancelled = b.compare("olt", absolute(b, r.high), absolute(b, x) * 2.0**-28)
    return to_bits(b, shifted), r, _is_far(b, x) | has_cancelled


def _reduce_exactly(b: Builder, x: Value) -> tuple[Value, Pair]:
    turns = _turns(b, x)

    def digits_down_to(place: int, mask: int) -> Value:
        piece = b.resize(b.binary("ashr", turns << 2, 192 - place), I64, signed=True) & mask
        return b.cast("sitofp", piece, F64) * 2.0**-place

    high, low = pairs.ordered_sum(digits_down_to(53, -1), digits_down_to(106, (1 << 53) - 1))
    low += digits_down_to(159, (1 << 53) - 1) + (x - x)  # NaN unless x is finite
    r = pairs.product(b, high, b.constant(F64, HALF_PI[0]))
    low = b.multiply_add(low, HALF_PI[0], b.multiply_add(high, HALF_PI[1], r.low))
    return b.resize((turns + (1 << 189)) >> 190, I64, signed=False), pairs.ordered_sum(r.high, low)


def _keep_zero(b: Builder, result: Value, x: Value) -> Value:
    return b.select(b.compare("oeq", x, 0), x, result)


def _sine_and_cosine(b: Builder, r: Pair) -> tuple[Pair, Pair]:
    """Within pi / 4 of zero. The low parts are not tiny, but small enough that their rounding is."""
    square = r.high * r.high
    leading = pairs.ordered_sum(1, square * -0.5)
    sine_low = b.multiply_add(square * r.high, polynomial(b, square, SIN[64]), r.low * leading.high)
    cosine_low = b.multiply_add(-r.high, r.low, leading.low)
    cosine_low = b.multiply_add(square * square, polynomial(b, square, COS[64]), cosine_low)
    return Pair(r.high, sine_low), Pair(leading.high, cosine_low)


def _is_odd(b: Builder, quadrant: Value) -> Value:
    return b.compare("slt", quadrant << 63, 0)


def _sine_in(b: Builder, quadrant: Value, r: Pair) -> Value:
    sine, cosine = (high + low for high, low in _sine_and_cosine(b, r))
    return from_bits(b, to_bits(b, b.select(_is_odd(b, quadrant), cosine, sine)) ^ (quadrant >> 1 << 63))


def _tangent_in(b: Builder, quadrant: Value, r: Pair) -> Value:
    sine, cosine = (pairs.ordered_sum(*pair) for pair in _sine_and_cosine(b, r))
    is_odd = _is_odd(b, quadrant)
    above = Pair(*(b.select(is_odd, -c, s) for s, c in zip(sine, cosine, strict=True)))
    below = Pair(*(b.select(is_odd, s, c) for s, c in zip(sine, cosine, strict=True)))
    high, low = pairs.quotient(b, above, below)
    return high + low
