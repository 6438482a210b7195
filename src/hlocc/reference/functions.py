"""Math functions, worked out in f64 or c128 and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import Meaning, meaning
from hlocc.reference.numbers import convert, make_complex, widest


def rounded_once(function: Callable[..., Any]) -> Meaning:
    def apply(op: Instruction, *operands: Array) -> Array:
        return convert(function(*map(widest, operands)), op.dtype)

    return apply


def power(x: Array, y: Array) -> Array:
    if x.dtype.kind in "fc":
        # Given a lone exponent of 0.5, NumPy takes a square root, which differs at -0 and -inf.
        bases, exponents = np.broadcast_arrays(x, y)
        return np.asarray(np.power(bases.flatten(), exponents.flatten()).reshape(bases.shape))
    wrapped = np.power(x.astype(np.uint64), y.astype(np.uint64)).astype(x.dtype)
    # A negative exponent gives a fraction, which truncates to 0, unless the base is 1 or -1.
    return np.where((y < 0) & (np.abs(x) != 1), 0, wrapped)


def atan2(y: Array, x: Array) -> Array:
    if x.dtype.kind == "c":
        return np.asarray(-1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)))
    return np.asarray(np.arctan2(y, x))


def cube_root(x: Array) -> Array:
    return np.asarray(x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x))


def erf(x: Array) -> Array:
    from scipy import special

    return np.asarray(special.erf(x))


def logistic(x: Array) -> Array:
    """Written so that the exponential never overflows."""
    is_negative = x.real < 0
    small = np.exp(np.where(is_negative, x, -x))
    return np.asarray(np.where(is_negative, small, 1) / (1 + small))


def log_plus_one(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.log1p(x))
    # NumPy adds 1 first, which loses small numbers. |1 + x|^2 is 1 + a (2 + a) + b^2.
    a, b = x.real, x.imag
    near_zero = make_complex(np.log1p(a * (2 + a) + b * b) / 2, np.arctan2(b, 1 + a))
    return np.where(np.abs(x) < 0.5, near_zero, np.log(make_complex(1 + a, b)))


def exponential_minus_one(x: Array) -> Array:
    if x.dtype.kind != "c":
        return np.asarray(np.expm1(x))
    # Far from zero nothing cancels, and exp knows the infinite cases.
    return np.where(np.abs(x.real) < 1, np.expm1(x), np.exp(x) - 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan2": atan2,
    "atanh": np.arctanh,
    "cbrt": cube_root,
    "cosh": np.cosh,
    "cosine": np.cos,
    "erf": erf,
    "exponential": np.exp,
    "exponential-minus-one": exponential_minus_one,
    "log": np.log,
    "log-plus-one": log_plus_one,
    "logistic": logistic,
    "power": power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
}
for _opcode, _function in FUNCTIONS.items():
    meaning(_opcode, pointwise=True)(rounded_once(_function))
