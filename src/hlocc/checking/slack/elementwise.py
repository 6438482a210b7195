"""The slack of elementwise ops: what they pass on from their operands, and what they add."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from hlocc.checking.slack.estimates import SIGN_ONLY, Estimate, Format, Liberties, evaluate, is_inexact
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.functions import FUNCTIONS
from hlocc.reference.numbers import convert, to_bits, type_of, widest

# Over a box of operands, these are at their extremes in the corners, or near enough once they are kept off zero.
_CORNERED = frozenset(
    "add subtract multiply divide maximum minimum clamp negate abs real convert floor ceil round-nearest-even "  # noqa: SIM905
    "round-nearest-afz sign sqrt rsqrt cbrt exponential exponential-minus-one log log-plus-one logistic tanh erf "
    "asinh sinh sine cosine".split()
)
_COMPLEX_LINEAR = ("add", "subtract", "negate", "real", "imag", "complex", "convert")


def slack_of(op: Instruction, operands: Sequence[Estimate], value: Array, liberties: Liberties) -> Array | None:
    is_complex = op.dtype.is_complex or op.operands[0].dtype.is_complex
    passed = None
    if any(x.slack is not None for x in operands):
        passed = _passed_by_complex(op, operands, value) if is_complex else _passed_on(op, operands, value)
    own = (_own_of_complex if is_complex else _own)(op, [x.value for x in operands], value, liberties)
    if passed is None or own is None:
        return own if passed is None else passed
    # The op's own error grows with its result, and comes on top of the error at a corner.
    return np.asarray(passed + own + np.where(passed > SIGN_ONLY, passed * (own > 0) + own, 0))


def _unknown_where(is_unknown: Array) -> Array:
    return np.where(is_unknown, np.inf, 0.0)


def _passed_on(op: Instruction, operands: Sequence[Estimate], value: Array) -> Array:
    worst = functools.reduce(np.maximum, [x.bounds for x in operands])
    if op.opcode == "bitcast-convert" and worst.shape != value.shape:
        worst = worst[..., np.newaxis] if worst.ndim < value.ndim else worst.max(axis=-1)
    if op.opcode == "compare" and op["type"] != "TOTALORDER":
        gap = np.abs(widest(operands[0].value).astype(np.float64) - widest(operands[1].value).astype(np.float64))
        error = operands[0].error + operands[1].error
        return _unknown_where((error > 0) & ~(gap > 2 * error))
    if op.opcode not in _CORNERED or not op.operands[0].dtype.is_float:
        return _unknown_where(worst > 0)

    slack = _unknown_where(np.isinf(worst))
    for corner in itertools.product(*map(_ends, operands)):
        slack = np.maximum(slack, _distance(evaluate(op, corner), value))
    last = operands[-1]
    if op.opcode == "divide" or not op.dtype.is_float:  # A pole, or for pred a dip, lies between the corners.
        slack = slack + _unknown_where((last.error > 0) & (np.abs(widest(last.value)) <= last.error))
    if op.opcode == "abs":
        slack = np.maximum(slack, last.error)
    if op.opcode in ("sine", "cosine"):
        slack = np.maximum(slack, 2 * last.error)
    return np.asarray(slack)


def _ends(x: Estimate) -> list[Array]:
    """The least and the greatest that each element may be. Rounding cannot move them past a number of the type."""
    if x.slack is None:
        return [x.value]
    centre, error = widest(x.value), x.error
    low, high = (np.where(error > 0, centre + side * error, centre) for side in (-1, 1))
    is_open_zero = x.slack > 0
    low, high = np.where(is_open_zero & (low == 0), -0.0, low), np.where(is_open_zero & (high == 0), 0.0, high)
    return [convert(low, type_of(x.value)), convert(high, type_of(x.value))]


def _distance(x: Array, y: Array) -> Array:
    if not type_of(x).is_float:
        return _unknown_where(to_bits(x) != to_bits(y))
    a, b = widest(x), widest(y)
    apart = np.where(np.isfinite(a) & np.isfinite(b), np.maximum(np.abs(a - b) * (1 + 1e-15), 2 * SIGN_ONLY), np.inf)
    equal = np.where(np.signbit(a) == np.signbit(b), 0.0, SIGN_ONLY)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), equal, apart)


def _own(op: Instruction, operands: Sequence[Array], value: Array, liberties: Liberties) -> Array | None:
    if not op.dtype.is_float:
        if op.opcode == "power" and not liberties.is_strict:
            exponent = widest(operands[1])
            return _unknown_where((exponent < 0) | (exponent >= 64))
        return None
    if op.opcode in FUNCTIONS and not (op.opcode == "sqrt" and liberties.is_strict):
        epsilons = liberties.function_error if op.dtype.bits >= 32 else 1 if liberties.is_strict else 4
    elif op.opcode in ("multiply", "divide", "convert") and not liberties.is_strict:
        epsilons = 1  # It may be fused into an add, become a product with a reciprocal, or round twice.
    else:
        return None
    grain, size = Format.of(op.dtype), np.abs(widest(value))
    slack = np.where(np.isfinite(size), epsilons * (grain.epsilon * size + grain.subnormal), 0.0)
    if liberties.is_strict:
        slack = np.where((size == 0) & (widest(operands[0]) == 0), 0.0, slack)
    return np.where(np.isfinite(size) & (size + slack > grain.largest), np.inf, slack)


def _passed_by_complex(op: Instruction, operands: Sequence[Estimate], value: Array) -> Array:
    worst = functools.reduce(np.maximum, [x.bounds for x in operands])
    if not is_inexact(op.dtype) or op.opcode not in (*_COMPLEX_LINEAR, "multiply", "abs"):
        return _unknown_where(worst > 0)
    errors = [x.error for x in operands]
    error = sum(errors[1:], errors[0])
    if op.opcode == "multiply":
        x, y = (np.abs(widest(operand.value)) for operand in operands)
        error = errors[0] * y + errors[1] * x + errors[0] * errors[1]
    grain, size = Format.of(op.dtype), np.abs(widest(value))
    slack = np.where(size + error < grain.largest, 2 * (error + grain.epsilon * size + grain.subnormal), np.inf)
    return np.where(error == 0, np.minimum(worst, SIGN_ONLY), slack)


def _own_of_complex(op: Instruction, operands: Sequence[Array], value: Array, liberties: Liberties) -> Array | None:
    """Formulas differ at zeros, infinities and extreme sizes. Elsewhere, the error is small beside the modulus."""
    if op.opcode in _COMPLEX_LINEAR and (liberties.is_strict or op.opcode != "convert"):
        return None
    if not is_inexact(op.dtype):
        return None
    grain, size = Format.of(op.dtype), np.abs(widest(value))
    sizes = [np.abs(widest(x)) for x in operands]
    if op.opcode in ("multiply", "abs", "divide", "sign", "convert"):
        is_tame = [((n > 1e-12) & (n < 1e12)) | (n == 0) for n in [*sizes, size]]
        slack = 8 * grain.epsilon * size + 2 * grain.subnormal
    else:
        # Branch cuts lie along the axes. Large arguments, and nearness to a pole, magnify rounding.
        is_tame = [
            (n < 10) & (widest(x).real != 0) & (widest(x).imag != 0) for n, x in zip(sizes, operands, strict=True)
        ]
        is_tame += [size < 100, *(n > 1e-3 for n in sizes)]
        if op.opcode == "atan2":
            is_tame += [np.zeros(size.shape, np.bool_)]
        slack = 32 * liberties.function_error * grain.epsilon * (1 + size) ** 2
    return np.where(functools.reduce(np.logical_and, is_tame), slack, np.inf)
