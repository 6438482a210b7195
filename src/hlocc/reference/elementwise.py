"""Elementwise ops whose results are exact: arithmetic, logic, bits and comparisons."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import DType
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import Meaning, meaning
from hlocc.reference.numbers import (
    convert,
    from_bits,
    make_complex,
    native,
    to_bits,
    total_order_key,
    widest,
)


def arithmetic(function: Callable[..., Any]) -> Meaning:
    """The meaning that applies `function` to numbers that NumPy computes in, and rounds or wraps its result."""

    def apply(op: Instruction, *operands: Array) -> Array:
        if op.dtype.bits >= 32 and not op.operands[0].dtype.is_complex:
            return np.asarray(function(*operands))
        widen = widest if operands[0].dtype.kind == "c" else native
        return convert(function(*map(widen, operands)), op.dtype)

    return apply


def maximum(x: Array, y: Array) -> Array:
    """NaN wins, and -0 is less than +0. Complex numbers order by real part, then imaginary."""
    if x.dtype.kind != "f":
        return np.asarray(np.maximum(x, y))
    return np.where((x > y) | (x != x) | ((x == y) & np.signbit(y)), x, y)


def minimum(x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return np.asarray(np.minimum(x, y))
    return np.where((x < y) | (x != x) | ((x == y) & np.signbit(x)), x, y)


def clamp(low: Array, x: Array, high: Array) -> Array:
    return minimum(maximum(x, low), high)


def remainder(x: Array, y: Array) -> Array:
    """It has the sign of x. For integers, x % 0 is x."""
    return np.asarray(np.fmod(x, y)) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def divide(x: Array, y: Array) -> Array:
    """Integers truncate, x / 0 has all bits set, and the one quotient that is too large wraps."""
    if x.dtype.kind in "fc":
        return np.asarray(x / y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def sign(x: Array) -> Array:
    """Zeros and NaN are their own sign."""
    return np.where(x == 0, x, make_complex(x.real / abs(x), x.imag / abs(x)) if x.dtype.kind == "c" else np.sign(x))


def round_away_from_zero(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "clamp": clamp,
    "complex": make_complex,
    "divide": divide,
    "floor": np.floor,
    "imag": np.imag,
    "is-finite": np.isfinite,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.real,
    "remainder": remainder,
    "round-nearest-afz": round_away_from_zero,
    "round-nearest-even": np.rint,
    "sign": sign,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
for _opcode, _function in _ARITHMETIC.items():
    meaning(_opcode, pointwise=True)(arithmetic(_function))


@meaning("select", pointwise=True)
def select(op: Instruction, condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


_DIRECTIONS: dict[str, Callable[..., Any]] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


@meaning("compare", pointwise=True)
def compare(op: Instruction, x: Array, y: Array) -> Array:
    key = total_order_key if op["type"] == "TOTALORDER" else native
    return np.asarray(_DIRECTIONS[op["direction"]](key(x), key(y)))


# Read as unsigned, a negative count is past the width too. NumPy shifts every bit out for such counts, as HLO does.


@meaning("shift-left", pointwise=True)
def shift_left(op: Instruction, x: Array, count: Array) -> Array:
    return from_bits(to_bits(x) << to_bits(count), op.dtype)


@meaning("shift-right-logical", pointwise=True)
def shift_right_logical(op: Instruction, x: Array, count: Array) -> Array:
    return from_bits(to_bits(x) >> to_bits(count), op.dtype)


@meaning("shift-right-arithmetic", pointwise=True)
def shift_right_arithmetic(op: Instruction, x: Array, count: Array) -> Array:
    """Fills with the top bit, even for unsigned types."""
    fill = _top_bit_everywhere(to_bits(x), op.dtype)
    return from_bits(((to_bits(x) ^ fill) >> to_bits(count)) ^ fill, op.dtype)


@meaning("mulhi", pointwise=True)
def multiply_high(op: Instruction, x: Array, y: Array) -> Array:
    """The upper half of the exact product."""
    wide = np.int64 if op.dtype.is_signed else np.uint64
    product = x.astype(wide).astype(object) * y.astype(wide).astype(object)
    return np.asarray(product >> op.dtype.bits, wide).astype(op.dtype.numpy)


def _top_bit_everywhere(bits: Array, dtype: DType) -> Array:
    return np.asarray((bits >> dtype.bits - 1) * ((1 << dtype.bits) - 1))


@meaning("popcnt", pointwise=True)
def population_count(op: Instruction, x: Array) -> Array:
    return from_bits(np.bitwise_count(to_bits(x)), op.dtype)


@meaning("count-leading-zeros", pointwise=True)
def count_leading_zeros(op: Instruction, x: Array) -> Array:
    bits = to_bits(x)
    for distance in (1, 2, 4, 8, 16, 32):  # Set every bit below the highest.
        bits = bits | (bits >> distance)
    return from_bits(op.dtype.bits - np.bitwise_count(bits), op.dtype)
