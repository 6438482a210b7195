"""Rules for ops that apply a computation to elements: reductions, scans, map and sort."""

from __future__ import annotations

from hlocc.hlo.dtypes import PRED, S32
from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import (
    check_callee,
    check_combiner,
    check_dimensions,
    check_operand,
    check_same_dims,
    fault,
    one_or_tuple,
    only_dimension,
    rule,
    same,
    window_positions,
    without,
)
from hlocc.hlo.shapes import Dims, Shape, tuple_shape


def _reduction(op: Instruction, dims: Dims) -> Shape:
    count = len(op.operands) // 2
    if len(op.operands) % 2:
        raise fault(op, f"{op.opcode} takes arrays and an initial value for each, not {len(op.operands)} operands")
    arrays, inits = op.operands[:count], op.operands[count:]
    check_same_dims(op, arrays)
    for array, init in zip(arrays, inits, strict=True):
        check_operand(op, init, "initial value", Shape(array.dtype))
    check_combiner(op, op["to_apply"], (init.dtype for init in inits))
    return one_or_tuple([Shape(init.dtype, dims) for init in inits])


@rule("reduce")
def _reduce(op: Instruction) -> Shape:
    dims = op.operands[0].dims
    check_dimensions(op, "dimensions", op["dimensions"], len(dims))
    return _reduction(op, without(dims, op["dimensions"]))


@rule("reduce-window")
def _reduce_window(op: Instruction) -> Shape:
    return _reduction(op, window_positions(op, op.operands[0].dims))


@rule("select-and-scatter")
def _select_and_scatter(op: Instruction) -> Shape:
    x, source, init = op.operands
    check_operand(op, source, "source", Shape(x.dtype, window_positions(op, x.dims)))
    check_operand(op, init, "initial value", Shape(x.dtype))
    check_callee(op, op["select"], [Shape(x.dtype)] * 2, Shape(PRED))
    check_combiner(op, op["scatter"], [x.dtype])
    return x.shape


@rule("map")
def _map(op: Instruction) -> Shape:
    check_same_dims(op, op.operands)
    dims = op.operands[0].dims
    if op["dimensions"] not in ((), tuple(range(len(dims)))):
        raise fault(op, "dimensions of map must list all dimensions in order")
    result = check_callee(op, op["to_apply"], [Shape(operand.dtype) for operand in op.operands])
    if result.dims or result.dtype.kind in ("tuple", "token"):
        raise fault(op, f"map needs {op['to_apply'].name} to give a scalar, not {result}")
    return Shape(result.dtype, dims)


@rule("scan")
def _scan(op: Instruction) -> Shape:
    """The body takes a slice of each array, then the carries; it gives a slice of each output, then the carries."""
    count = len(op.operands) - op["num_carries"]
    if not 0 < count <= len(op.operands):
        raise fault(op, f"num_carries must be from 0 to {len(op.operands) - 1}, to leave an array to scan")
    arrays, carries = op.operands[:count], [carry.shape for carry in op.operands[count:]]
    d = only_dimension(op, min(len(array.dims) for array in arrays))
    length = arrays[0].dims[d]
    for array in arrays:
        if array.dims[d] != length:
            raise fault(op, f"{arrays[0].shape} and {array.shape} differ in dimension {d}", array)
    body = op["to_apply"]
    result = check_callee(op, body, [*(Shape(array.dtype, without(array.dims, [d])) for array in arrays), *carries])
    results = result.elements if result.is_tuple else (result,)
    slices = results[: max(len(results) - len(carries), 0)]
    if not same(tuple_shape(results[len(slices) :]), tuple_shape(carries)):
        raise fault(op, f"scan needs what {body.name} gives, {result}, to end with the carries {tuple_shape(carries)}")
    if any(piece.rank < d or piece.dtype.kind in ("tuple", "token") for piece in slices):
        raise fault(op, f"scan cannot stack what {body.name} gives, {result}, along dimension {d}")
    outputs = [*(Shape(piece.dtype, (*piece.dims[:d], length, *piece.dims[d:])) for piece in slices), *carries]
    return tuple_shape(outputs) if result.is_tuple else outputs[0]


@rule("sort")
def _sort(op: Instruction) -> Shape:
    check_same_dims(op, op.operands)
    only_dimension(op, len(op.operands[0].dims))
    check_callee(op, op["to_apply"], [Shape(x.dtype) for x in op.operands for _ in range(2)], Shape(PRED))
    return one_or_tuple([x.shape for x in op.operands])


@rule("topk")
def _topk(op: Instruction) -> Shape:
    (x,) = op.operands
    if not x.dims or not 0 <= op["k"] <= x.dims[-1]:
        raise fault(op, f"cannot take {op['k']} elements from the last dimension of {x.shape}")
    dims = (*x.dims[:-1], op["k"])
    return tuple_shape((Shape(x.dtype, dims), Shape(S32, dims)))
