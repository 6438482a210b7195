"""Dots of narrow integers take their terms two at a time, as the processor's dot-product instructions do.

Each operand becomes 32-bit words that hold two neighbouring 16-bit terms, and the dot is marked `is_paired`.
"""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding
from hlocc.hlo.dtypes import S32
from hlocc.hlo.graph import Instruction

MIN_TERMS = 16
MIN_REUSE = 2  # of each operand's elements, to repay making the words


def paired(dot: Instruction) -> Instruction | None:
    if dot.opcode != "dot" or dot.dtype is not S32 or len(dot["lhs_contracting_dims"]) != 1:
        return None
    sides = list(zip(dot.operands, (dot["lhs_contracting_dims"][0], dot["rhs_contracting_dims"][0]), strict=True))
    if not all(
        _is_narrow(x) and x.dims[d] > MIN_TERMS and dot.size * x.dims[d] >= MIN_REUSE * x.size for x, d in sides
    ):
        return None
    return dot.with_operands([_words(x, d) for x, d in sides]).with_attributes(is_paired=True)


def _is_narrow(operand: Instruction) -> bool:
    operand = operand.operands[0] if operand.opcode == "transpose" else operand
    source = operand.operands[0].dtype if operand.opcode == "convert" else S32
    return source.is_integer and source.limits[1] < 1 << 15


def _words(x: Instruction, d: int) -> Instruction:
    """A sum may take its terms in any order, so each is paired with the one half a row further on."""
    if x.opcode == "transpose":
        return ops.transpose(_words(x.operands[0], x["dimensions"][d]), x["dimensions"])
    half = -(-x.dims[d] // 2)
    low, high = ops.slice_along(x, d, 0, half), ops.slice_along(x, d, half, x.dims[d])
    if x.dims[d] % 2:
        high = ops.pad(high, ops.full(S32, (), 0), (Padding(0, int(k == d)) for k in range(x.shape.rank)))
    return ops.elementwise("or", ops.elementwise("and", low, 0xFFFF), ops.elementwise("shift-left", high, 16))


def unpaired(dot: Instruction) -> Instruction:
    """What a paired dot means, in ordinary HLO."""
    lows = [ops.elementwise("shift-left", x, 16) for x in dot.operands]
    low, high = (
        dot.with_operands([ops.elementwise("shift-right-arithmetic", x, 16) for x in xs]) for xs in (lows, dot.operands)
    )
    return ops.elementwise("add", low, high)
