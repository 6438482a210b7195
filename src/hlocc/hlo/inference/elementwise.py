"""Rules for elementwise ops."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.hlo.dtypes import C64, C128, F32, F64, PRED
from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import check_same_dims, fault, rule, stated_array
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.shapes import Shape

_NO_BROADCAST = "HLO never broadcasts implicitly; add a broadcast"
_COMPARISON_KINDS = {
    "FLOAT": ("float", "complex"),
    "TOTALORDER": ("float",),
    "SIGNED": ("signed",),
    "UNSIGNED": ("unsigned", "pred"),
}


def _common_shape(op: Instruction, operands: Sequence[Instruction]) -> Shape:
    first = operands[0]
    for operand in operands:
        if operand.dims != first.dims or operand.dtype is not first.dtype:
            hint = _NO_BROADCAST if operand.dims != first.dims else "HLO never converts implicitly; add a convert"
            raise fault(op, f"operands of {op.opcode} differ: {first.shape} and {operand.shape}", operand, hint)
    return first.shape


@rule(" ".join(ELEMENTWISE))
def _like_operands(op: Instruction) -> Shape:
    """The rule for every elementwise op that has none of its own below."""
    return _common_shape(op, op.operands)


@rule("abs real imag")
def _real_valued(op: Instruction) -> Shape:
    (x,) = op.operands
    return Shape(x.dtype.real, x.dims)


@rule("is-finite")
def _is_finite(op: Instruction) -> Shape:
    return Shape(PRED, op.operands[0].dims)


@rule("complex")
def _complex(op: Instruction) -> Shape:
    parts = _common_shape(op, op.operands)
    if parts.dtype not in (F32, F64):
        raise fault(op, f"the parts of a complex number are f32 or f64, not {parts.dtype}")
    return Shape(C64 if parts.dtype is F32 else C128, parts.dims)


@rule("compare")
def _compare(op: Instruction) -> Shape:
    shape = _common_shape(op, op.operands)
    if op["type"] and shape.dtype.kind not in _COMPARISON_KINDS[op["type"]]:
        raise fault(op, f"type={op['type']} cannot compare {shape.dtype}")
    return Shape(PRED, shape.dims)


@rule("select")
def _select(op: Instruction) -> Shape:
    condition = op.operands[0]
    shape = _common_shape(op, op.operands[1:])
    if condition.dtype is not PRED or condition.dims not in (shape.dims, ()):
        message = f"the condition of select must be {Shape(PRED, shape.dims)}, not {condition.shape}"
        raise fault(op, message, condition, _NO_BROADCAST if condition.dtype is PRED else None)
    return shape


@rule("clamp")
def _clamp(op: Instruction) -> Shape:
    low, x, high = op.operands
    return _common_shape(op, [x, *(bound for bound in (low, high) if bound.dims or bound.dtype is not x.dtype)])


@rule("reduce-precision")
def _reduce_precision(op: Instruction) -> Shape:
    if not (1 <= op["exponent_bits"] < 1 << 16 and 0 <= op["mantissa_bits"] < 1 << 16):
        raise fault(op, "exponent_bits must be from 1 to 65535, and mantissa_bits from 0 to 65535")
    return op.operands[0].shape


@rule("convert", stated=True)
def _convert(op: Instruction) -> Shape:
    return Shape(stated_array(op).dtype, op.operands[0].dims)


@rule("stochastic-convert", stated=True)
def _stochastic_convert(op: Instruction) -> Shape:
    x, random = op.operands
    check_same_dims(op, op.operands)
    if not x.dtype.is_float or random.dtype.kind != "unsigned" or random.dtype.bits != x.dtype.bits:
        raise fault(op, f"stochastic-convert takes floats and unsigned bits as wide, not {x.dtype} and {random.dtype}")
    return _convert(op)


@rule("bitcast-convert", stated=True)
def _bitcast_convert(op: Instruction) -> Shape:
    (x,) = op.operands
    dtype = stated_array(op).dtype
    if x.dtype.is_complex != dtype.is_complex:
        raise fault(op, f"bitcast-convert cannot turn {x.dtype} into {dtype}")
    old_bits, new_bits = (8 if t is PRED else t.bits for t in (x.dtype, dtype))
    if old_bits >= new_bits:
        return Shape(dtype, x.dims if old_bits == new_bits else (*x.dims, old_bits // new_bits))
    if x.dims[-1:] != (new_bits // old_bits,):
        raise fault(op, f"to become {dtype}, {x.shape} needs a last dimension of {new_bits // old_bits}", x)
    return Shape(dtype, x.dims[:-1])
