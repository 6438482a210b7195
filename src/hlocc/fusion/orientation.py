"""Equal forms of a dot or convolution that suit vectors better."""

from __future__ import annotations

import math

from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.hlo.patterns import free_dimensions
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import remade
from hlocc.passes.movement import swapped_dot, swapped_order

FEW_PANELS = 8  # with more, a ragged last one hardly matters


def widened_first(x: Instruction) -> Instruction:
    """convert(transpose(y)) -> transpose(convert(y)), which shows how a narrow operand lies in memory."""
    if x.opcode != "convert" or (moved := x.operands[0]).opcode != "transpose":
        return x
    return ops.transpose(ops.convert(moved.operands[0], x.dtype), moved["dimensions"])


def with_longer_rows(dot: Instruction, panel: int) -> Instruction:
    """A result whose rows are short and ragged, as heads of attention may be, with its last two dimensions as one."""
    if dot.opcode != "dot" or (rhs := dot.operands[1]).opcode == "transpose":
        return dot
    *_, outer, inner = (-1, -1, *free_dimensions(dot, "rhs"))
    if (outer, inner) != (rhs.shape.rank - 2, rhs.shape.rank - 1) or outer < 0 or dot.dims[-2] == 1:
        return dot
    if dot.dims[-1] % panel == 0 or dot.dims[-1] > FEW_PANELS * panel:
        return dot
    length = math.prod(dot.dims[-2:])
    operands = [dot.operands[0], ops.reshape(rhs, (*rhs.dims[:-2], length))]
    return Instruction("dot", Shape(dot.dtype, (*dot.dims[:-2], length)), operands, dot.attributes, dot.origin)


def turned(product: Instruction, dimension: int) -> tuple[Instruction, tuple[int, ...]] | None:
    """The transpose of a product that has `dimension` last, as a product, and the order that transposes it back."""
    rank = product.shape.rank
    order = (
        swapped_order(product) if product.opcode == "dot" else (*(d for d in range(rank) if d != dimension), dimension)
    )
    back = tuple(map(order.index, range(rank)))
    if order[-1] != dimension or math.prod(product.dims[dimension + 1 :]) == 1:
        return None
    if product.opcode == "dot":
        swapped = swapped_dot(product, order)
        return (swapped, back) if swapped else None
    old = product["dim_labels"]
    labels = old._replace(
        output_batch=back[old.output_batch],
        output_feature=back[old.output_feature],
        output_spatial=tuple(back[d] for d in old.output_spatial),
    )
    shape = Shape(product.dtype, tuple(product.dims[d] for d in order))
    return remade(product, shape).with_attributes(dim_labels=labels), back
