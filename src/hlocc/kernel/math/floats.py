"""What the math functions share: the fields of a float, signs, bounds and polynomials."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F32, F64, Operand, Value


def fraction_bits(x: Value) -> int:
    return 23 if x.type.bits == 32 else 52


def exponent_bias(x: Value) -> int:
    return 127 if x.type.bits == 32 else 1023


def smallest_normal(x: Value) -> float:
    return 2.0 ** (1 - exponent_bias(x))


def whole_step(x: Value) -> float:
    """Adding this rounds a number of either sign to an integer, and leaves that in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x)


def to_bits(b: Builder, x: Value) -> Value:
    return b.bitcast(x, x.type.as_integer)


def from_bits(b: Builder, bits: Value) -> Value:
    return b.bitcast(bits, F32 if bits.type.bits == 32 else F64)


def widen(b: Builder, x: Value) -> Value:
    return b.cast("fpext", x, F64)


def narrow(b: Builder, x: Value, like: Value) -> Value:
    return b.cast("fptrunc", x, like.type)


def absolute(b: Builder, x: Value) -> Value:
    return b.intrinsic("fabs", x)


def sign_bit(b: Builder, x: Value) -> Value:
    return to_bits(b, x) & (1 << x.type.bits - 1)


def with_sign_of(b: Builder, magnitude: Value, x: Value) -> Value:
    """`copysign` in one instruction less, for a magnitude whose own sign bit is clear or the same."""
    return from_bits(b, to_bits(b, magnitude) | sign_bit(b, x))


def is_nan(b: Builder, x: Value) -> Value:
    return b.compare("uno", x, 0)


def is_finite(b: Builder, x: Value) -> Value:
    return b.compare("olt", absolute(b, x), math.inf)


def at_least(b: Builder, x: Value, bound: Operand) -> Value:
    """`x` unless it is less than `bound`, so NaN stays. It is one instruction on x86."""
    return b.select(b.compare("olt", x, bound), bound, x)


def at_most(b: Builder, x: Value, bound: Operand) -> Value:
    return b.select(b.compare("ogt", x, bound), bound, x)


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, constant term first."""
    if len(coefficients) > 8:
        # Two chains of half the length cost one more multiply. The leading terms, which set the error, stay in order.
        even, odd = (_horner(b, x * x, coefficients[start::2]) for start in (2, 3))
        return _horner(b, x, [*coefficients[:2], b.multiply_add(odd, x, even)])
    return _horner(b, x, coefficients)


def _horner(b: Builder, x: Value, coefficients: Sequence[Operand]) -> Value:
    total, _ = b.unify(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = b.multiply_add(total, x, coefficient)
    return total
