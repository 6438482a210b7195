"""Dots of narrow integers or of bf16 take their terms two at a time, as the processor's dot-product instructions do.

Each operand becomes 32-bit words, of the dot's own type, that hold two 16-bit terms. The dot is marked `is_paired`.
"""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding
from hlocc.hlo.dtypes import BF16, F32, S32, DType
from hlocc.hlo.graph import Instruction
from hlocc.machine import Machine

MIN_TERMS = 16
MIN_REUSE = {S32: 2, F32: 16}  # of each operand's elements, to repay making the words


def paired(dot: Instruction, machine: Machine) -> Instruction | None:
    if dot.opcode != "dot" or len(dot["lhs_contracting_dims"]) != 1:
        return None
    sources = [_source_type(x) for x in dot.operands]
    if dot.dtype is F32:
        is_default = {*dot["operand_precision"]} <= {"default"} and not dot["algorithm"]  # subnormals may be flushed
        is_narrow = machine.has_bf16_dot and is_default and sources == [BF16, BF16]
    else:
        is_narrow = dot.dtype is S32 and all(each.is_integer and each.limits[1] < 1 << 15 for each in sources)
    sides = list(zip(dot.operands, (dot["lhs_contracting_dims"][0], dot["rhs_contracting_dims"][0]), strict=True))
    terms = dot.operands[0].dims[sides[0][1]]
    if not is_narrow or terms <= MIN_TERMS or any(dot.size * terms < MIN_REUSE[dot.dtype] * x.size for x, _ in sides):
        return None
    return dot.with_operands([_words(x, d) for x, d in sides]).with_attributes(is_paired=True)


def _source_type(operand: Instruction) -> DType:
    operand = operand.operands[0] if operand.opcode == "transpose" else operand
    return operand.operands[0].dtype if operand.opcode == "convert" else operand.dtype


def _words(x: Instruction, d: int) -> Instruction:
    """A sum may take its terms in any order, so each is paired with the one half a row further on."""
    if x.opcode == "transpose":
        return ops.transpose(_words(x.operands[0], x["dimensions"][d]), x["dimensions"])
    half, bits = -(-x.dims[d] // 2), ops.bitcast_convert(x, S32)
    low, high = ops.slice_along(bits, d, 0, half), ops.slice_along(bits, d, half, x.dims[d])
    if x.dims[d] % 2:
        high = ops.pad(high, ops.full(S32, (), 0), (Padding(0, int(k == d)) for k in range(x.shape.rank)))
    if x.dtype is F32:  # a bf16 is the upper half of its f32
        halves = ops.elementwise("shift-right-logical", low, 16), ops.elementwise("and", high, -0x10000)
    else:
        halves = ops.elementwise("and", low, 0xFFFF), ops.elementwise("shift-left", high, 16)
    return ops.bitcast_convert(ops.elementwise("or", *halves), x.dtype)


def unpaired(dot: Instruction) -> Instruction:
    """What a paired dot means, in ordinary HLO."""

    def upper_half(words: Instruction) -> Instruction:
        if dot.dtype is F32:
            return ops.bitcast_convert(ops.elementwise("and", words, -0x10000), F32)
        return ops.elementwise("shift-right-arithmetic", words, 16)

    highs = [ops.bitcast_convert(x, S32) for x in dot.operands]
    lows = [ops.elementwise("shift-left", x, 16) for x in highs]
    return ops.elementwise("add", *(dot.with_operands(list(map(upper_half, words))) for words in (lows, highs)))
