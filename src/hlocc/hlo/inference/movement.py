"""Rules for ops that make arrays, or move elements to places known at compile time."""

from __future__ import annotations

import math

from hlocc.hlo.dtypes import S32, U32, U64
from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import (
    check_count,
    check_dimensions,
    check_operand,
    fault,
    only_dimension,
    rule,
    stated_array,
    with_size,
)
from hlocc.hlo.limits import MAX_ELEMENTS
from hlocc.hlo.shapes import Shape, tuple_shape


@rule("constant", stated=True)
def _constant(op: Instruction) -> Shape:
    literal = op["literal"]
    if literal and (literal.array.dtype != op.dtype.numpy or literal.array.shape != op.dims):
        raise fault(op, f"a constant of shape {op.shape} holds {literal.array.dtype}{list(literal.array.shape)}")
    return stated_array(op)


@rule("iota", stated=True)
def _iota(op: Instruction) -> Shape:
    check_dimensions(op, "iota_dimension", (op["iota_dimension"],), len(op.dims))
    return op.shape


@rule("rng", stated=True)
def _rng(op: Instruction) -> Shape:
    for operand in op.operands:
        check_operand(op, operand, "operands", Shape(stated_array(op).dtype))
    if op["distribution"] == "rng_normal" and not op.dtype.is_float:
        raise fault(op, f"rng_normal gives floats, not {op.dtype}")
    return op.shape


@rule("rng-bit-generator", stated=True)
def _rng_bit_generator(op: Instruction) -> Shape:
    (state,) = op.operands
    if state.dtype is not U64 or state.dims not in ((2,), (3,)):
        raise fault(op, f"the state of rng-bit-generator must be u64[2] or u64[3], not {state.shape}", state)
    elements = op.shape.elements
    if len(elements) != 2 or not (elements[1].dtype.is_integer or elements[1].dtype.is_float):
        raise fault(op, f"rng-bit-generator gives a tuple of its state and an array of bits, not {op.shape}")
    return tuple_shape((state.shape, elements[1]))


@rule("rng-get-and-update-state")
def _rng_state(op: Instruction) -> Shape:
    return Shape(U64, (2,))


@rule("partition-id replica-id")
def _device_number(op: Instruction) -> Shape:
    return Shape(U32)


@rule("reshape", stated=True)
def _reshape(op: Instruction) -> Shape:
    x = op.operands[0]
    if math.prod(x.dims) != math.prod(op.dims):
        raise fault(op, f"cannot reshape {x.shape} to {op.shape}: {x.size} elements are not {op.size}")
    return op.shape if op.dtype is x.dtype else Shape(x.dtype, op.dims)


@rule("bitcast", stated=True)
def _bitcast(op: Instruction) -> Shape:
    (x,) = op.operands
    old_bits, new_bits = _bits_in_memory(x.shape), _bits_in_memory(stated_array(op))
    if old_bits != new_bits:
        raise fault(op, f"cannot bitcast {x.shape} to {op.shape}: {old_bits} bits are not {new_bits}")
    return op.shape


def _bits_in_memory(shape: Shape) -> int:
    is_packed = shape.layout and f"E({shape.dtype.bits})" in shape.layout.suffix
    return shape.size * (shape.dtype.bits if is_packed else shape.dtype.bytes * 8)


@rule("broadcast", stated=True)
def _broadcast(op: Instruction) -> Shape:
    (x,) = op.operands
    if (dimensions := op["dimensions"]) or x.dims:
        check_count(op, "entries in dimensions", dimensions, len(x.dims))
        check_dimensions(op, "dimensions", dimensions, len(op.dims))
        if tuple([op.dims[d] for d in dimensions]) != x.dims:
            hint = "to stretch a dimension of size 1, first reshape it away" if 1 in x.dims else None
            raise fault(op, f"{x.shape} does not match dimensions {list(dimensions)} of {op.shape}", x, hint)
    return op.shape if op.dtype is x.dtype else Shape(x.dtype, op.dims)


@rule("transpose")
def _transpose(op: Instruction) -> Shape:
    (x,) = op.operands
    check_count(op, "entries in dimensions", op["dimensions"], len(x.dims))
    check_dimensions(op, "dimensions", op["dimensions"], len(x.dims))
    return Shape(x.dtype, tuple([x.dims[d] for d in op["dimensions"]]))


@rule("reverse")
def _reverse(op: Instruction) -> Shape:
    (x,) = op.operands
    check_dimensions(op, "dimensions", op["dimensions"], len(x.dims))
    return x.shape


@rule("slice")
def _slice(op: Instruction) -> Shape:
    (x,) = op.operands
    check_count(op, "ranges", op["slice"], len(x.dims))
    dims = []
    for size, (start, limit, stride) in zip(x.dims, op["slice"], strict=True):
        if not (0 <= start <= limit <= size and stride > 0):
            raise fault(op, f"[{start}:{limit}:{stride}] is not a forward range within a dimension of size {size}")
        dims.append((limit - start + stride - 1) // stride)
    return Shape(x.dtype, tuple(dims))


@rule("pad")
def _pad(op: Instruction) -> Shape:
    x, value = op.operands
    check_operand(op, value, "padding value", Shape(x.dtype))
    check_count(op, "dimensions in padding", op["padding"], len(x.dims))
    dims = []
    for size, (low, high, interior) in zip(x.dims, op["padding"], strict=True):
        spread = size + max(size - 1, 0) * interior
        if interior < 0 or low + spread + high < 0 or max(spread, abs(low), abs(high)) > MAX_ELEMENTS:
            raise fault(op, f"a dimension of size {size} cannot take the padding {low}_{high}_{interior}")
        dims.append(low + spread + high)
    return Shape(x.dtype, tuple(dims))


@rule("concatenate")
def _concatenate(op: Instruction) -> Shape:
    first = op.operands[0]
    d = only_dimension(op, len(first.dims))
    for part in op.operands:
        fits = len(part.dims) == len(first.dims) and with_size(part.dims, d, first.dims[d]) == first.dims
        if not fits or part.dtype is not first.dtype:
            raise fault(op, f"cannot concatenate {first.shape} and {part.shape} along dimension {d}", part)
    return Shape(first.dtype, with_size(first.dims, d, sum(part.dims[d] for part in op.operands)))


@rule("get-dimension-size")
def _get_dimension_size(op: Instruction) -> Shape:
    only_dimension(op, len(op.operands[0].dims))
    return Shape(S32)


@rule("set-dimension-size")
def _set_dimension_size(op: Instruction) -> Shape:
    x, size = op.operands
    check_operand(op, size, "size", Shape(S32))
    return x.shape._replace(dynamic=tuple(sorted({*x.shape.dynamic, only_dimension(op, len(x.dims))})))


@rule("dynamic-reshape", stated=True)
def _dynamic_reshape(op: Instruction) -> Shape:
    check_count(op, "sizes", op.operands[1:], len(op.dims))
    for size in op.operands[1:]:
        check_operand(op, size, "sizes", Shape(S32))
    return _reshape(op)
