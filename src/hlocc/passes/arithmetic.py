"""Constant folding, and identities that hold for every value, NaN and signed zeros included."""

from __future__ import annotations

import numpy as np

from hlocc.hlo import ops
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import ASSOCIATIVE, combining_opcode, splat_value
from hlocc.passes.rewrite import RuleSet
from hlocc.reference import evaluate_instruction

MAX_FOLDED = 256  # elements; a kernel computes anything larger faster than the evaluator does

ARITHMETIC = RuleSet()


def known_value(instruction: Instruction) -> Array | None:
    """The elements of a small array that depends on nothing."""
    if instruction.size > MAX_FOLDED:
        return None
    if instruction.opcode == "constant":
        return instruction["literal"].array if instruction["literal"] else None
    if instruction.opcode == "iota" or (
        instruction.opcode == "broadcast" and instruction.operands[0].opcode == "constant"
    ):
        return _evaluate(instruction)
    return None


def _evaluate(instruction: Instruction) -> Array | None:
    values = [known_value(operand) for operand in instruction.operands]
    if any(value is None for value in values):
        return None
    return np.asarray(evaluate_instruction(instruction, values))


@ARITHMETIC.on(
    *ELEMENTWISE, "reshape", "transpose", "reverse", "slice", "pad", "concatenate", "gather", "reduce", "dot"
)
def fold_constants(instruction: Instruction) -> Instruction | None:
    for operand in instruction.operands:
        if (operand.operands[0] if operand.opcode == "broadcast" else operand).opcode not in ("constant", "iota"):
            return None
    if instruction.shape.is_tuple or instruction.size > MAX_FOLDED:
        return None
    value = _evaluate(instruction)
    return None if value is None else ops.constant(value)


@ARITHMETIC.on("constant")
def splat_uniform_constant(constant: Instruction) -> Instruction | None:
    if not (constant.dims and constant.size and constant["literal"]):
        return None
    array = constant["literal"].array
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    is_uniform = bits[0] == bits[-1] and (bits == bits[0]).all()
    return ops.broadcast(ops.constant(array.reshape(-1)[:1].reshape(())), constant.dims, ()) if is_uniform else None


def is_identity(opcode: str, instruction: Instruction) -> bool:
    """Whether `x opcode instruction` is `x`, whatever that is."""
    value, dtype = splat_value(instruction), instruction.dtype
    if value is None:
        return False
    if dtype.is_float:
        # Only -0.0 adds nothing: -0.0 + 0.0 is +0.0.
        wanted = {"add": -0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0, "maximum": -np.inf, "minimum": np.inf}
        return opcode in wanted and float(value).hex() == wanted[opcode].hex()
    low, high = dtype.limits
    others = {"multiply": 1, "divide": 1, "maximum": low, "minimum": high, "and": -1 if dtype.is_signed else high}
    return int(value) == others.get(opcode, 0)


@ARITHMETIC.on(*ASSOCIATIVE, "subtract", "divide", "shift-left", "shift-right-logical", "shift-right-arithmetic")
def drop_identity_operand(instruction: Instruction) -> Instruction | None:
    x, y = instruction.operands
    if is_identity(instruction.opcode, y):
        return x
    return y if instruction.opcode in ASSOCIATIVE and is_identity(instruction.opcode, x) else None


@ARITHMETIC.on("reduce")
def drop_repeated_sum(reduction: Instruction) -> Instruction | None:
    """Reducing one element changes nothing, if that element came from the same kind of reduction from zero."""
    source, *rest = reduction.operands
    inner = source.operands[0] if source.opcode == "reshape" else source
    if inner.opcode != "reduce" or source.size != reduction.size or list(inner.operands[1:]) != rest or len(rest) > 1:
        return None
    is_sum = combining_opcode(reduction["to_apply"]) == combining_opcode(inner["to_apply"]) == "add"
    return ops.reshape(inner, reduction.dims) if is_sum and splat_value(rest[0]) == 0 else None


@ARITHMETIC.on("negate", "not")
def cancel_repeat(instruction: Instruction) -> Instruction | None:
    (inner,) = instruction.operands
    return inner.operands[0] if inner.opcode == instruction.opcode and not inner.dtype.is_unsigned_float else None


@ARITHMETIC.on("select")
def decide_select(select: Instruction) -> Instruction | None:
    condition, x, y = select.operands
    if (known := splat_value(condition)) is not None:
        return x if known else y
    return x if x is y else None
