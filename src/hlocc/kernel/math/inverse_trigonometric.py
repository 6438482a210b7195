"""asin, acos and atan2."""

from __future__ import annotations

import math

import numpy as np

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value
from hlocc.kernel.math.coefficients import ASIN, ATAN
from hlocc.kernel.math.floats import absolute, narrow, polynomial, to_bits, widen, with_sign_of
from hlocc.kernel.math.outline import out_of_line
from hlocc.kernel.math.pairs import ordered_sum
from hlocc.kernel.math.trigonometric import HALF_PI


def _past_quarter_turns(b: Builder, count: Value, t: Value, series: Value) -> Value:
    """count pi / 2 + t + t series, where count is a multiple of 1/2 up to 2."""
    high = HALF_PI[0] if t.type.bits == 64 else float(np.float32(HALF_PI[0]))
    small = b.multiply_add(t, series, count * (HALF_PI[0] - high + HALF_PI[1]))
    leading = ordered_sum(count * high, t)
    return leading.high + (leading.low + small)


def _arc(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    """Whether |x| > 1/2, and t and a series such that t + t series is acos |x| if so, else asin |x|."""
    size = absolute(b, x)
    is_steep = b.compare("ogt", size, 0.5)
    square = b.select(is_steep, b.multiply_add(size, -0.5, 0.5), size * size)  # acos x = 2 asin sqrt((1 - x) / 2)
    t = b.select(is_steep, b.intrinsic("sqrt", square) * 2, size)
    return is_steep, t, square * polynomial(b, square, ASIN[x.type.bits])


def _choose(b: Builder, condition: Value, x: float, y: float, like: Value) -> Value:
    return b.select(condition, b.constant(like.type, x), y)


@out_of_line
def asin(b: Builder, x: Value) -> Value:
    is_steep, t, series = _arc(b, x)
    return with_sign_of(b, _past_quarter_turns(b, _choose(b, is_steep, 1, 0, x), b.select(is_steep, -t, t), series), x)


@out_of_line
def acos(b: Builder, x: Value) -> Value:
    is_steep, t, series = _arc(b, x)
    count = b.select(is_steep, _choose(b, b.compare("olt", x, 0), 2, 0, x), 1)
    t = with_sign_of(b, t, x)
    return _past_quarter_turns(b, count, b.select(is_steep, t, -t), series)


@out_of_line
def atan2(b: Builder, y: Value, x: Value) -> Value:
    """The angle from the nearest axis or diagonal, whose tangent is at most 1/2. f32 is worked out in f64."""
    rise, run = absolute(b, y), absolute(b, x)
    is_steep = b.compare("ogt", rise, run)
    less, more = widen(b, b.select(is_steep, run, rise)), widen(b, b.select(is_steep, rise, run))
    is_diagonal = b.compare("ogt", less + less, more) | b.compare("oeq", less, math.inf)
    shrink = _choose(b, b.compare("ogt", more, 1), 0.5, 1, more)  # so that the sum cannot overflow
    above = b.select(is_diagonal, (less - more) * shrink, less)
    below = b.select(is_diagonal, less * shrink + more * shrink, more)
    t = b.select(b.compare("oeq", less, more), 0, above / below)  # Both may be zero, or infinite.
    series = t * t * polynomial(b, t * t, ATAN[x.type.bits])

    count = _choose(b, is_diagonal, 0.5, 0, t)
    count = b.select(is_steep, 1 - count, count)
    is_left = b.compare("slt", to_bits(b, x), 0)
    angle = _past_quarter_turns(b, b.select(is_left, 2 - count, count), b.select(is_steep ^ is_left, -t, t), series)
    return with_sign_of(b, narrow(b, angle, x), y)
