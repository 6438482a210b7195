"""Numbers of twice the precision, each the sum of two floats."""

from __future__ import annotations

from typing import NamedTuple

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Operand, Value
from hlocc.kernel.math.floats import fraction_bits, from_bits, to_bits


class Pair(NamedTuple):
    high: Value
    low: Value


def ordered_sum(larger: Operand, smaller: Value) -> Pair:
    """The exact sum, if the first term's exponent is no less than the second's."""
    high = smaller + larger
    return Pair(high, (larger - high) + smaller)


def exact_sum(x: Value, y: Operand) -> Pair:
    high = x + y
    share_of_y = high - x
    return Pair(high, (x - (high - share_of_y)) + (y - share_of_y))


def product(b: Builder, x: Value, y: Value) -> Pair:
    high = x * y
    return Pair(high, -residual(b, high, x, y))


def residual(b: Builder, near: Value, x: Value, y: Value) -> Value:
    """`near - x * y` with no rounding that matters, where the two all but cancel."""
    if b.machine.has_fma:
        return b.multiply_add(-x, y, near)
    (x_high, x_low), (y_high, y_low) = _halves(b, x), _halves(b, y)
    return near - x_high * y_high - x_high * y_low - x_low * y_high - x_low * y_low


def _halves(b: Builder, x: Value) -> Pair:
    high = from_bits(b, to_bits(b, x) & (-1 << fraction_bits(x) // 2 + 1))
    return Pair(high, x - high)


def quotient(b: Builder, x: Pair, y: Pair) -> Pair:
    high = x.high / y.high
    left_over = residual(b, x.high, high, y.high) + b.multiply_add(-high, y.low, x.low)
    return Pair(high, left_over / y.high)
