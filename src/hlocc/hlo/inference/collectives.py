"""Rules for collectives and for transfers to other devices and the host."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.hlo.dtypes import TOKEN, U32
from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import (
    check_combiner,
    check_operand,
    fault,
    one_or_tuple,
    only_dimension,
    rule,
    with_size,
)
from hlocc.hlo.inference.structure import started_by
from hlocc.hlo.shapes import Shape, tuple_shape


@rule("collective-broadcast collective-permute")
def _like_operands(op: Instruction) -> Shape:
    return one_or_tuple([operand.shape for operand in op.operands])


def _check_reducer(op: Instruction) -> None:
    for operand in op.operands:
        check_combiner(op, op["to_apply"], [operand.dtype])


@rule("all-reduce all-reduce-start")
def _all_reduce(op: Instruction) -> Shape:
    _check_reducer(op)
    return _like_operands(op)


@rule("all-to-all")
def _all_to_all(op: Instruction) -> Shape:
    if not op["dimensions"]:
        return tuple_shape(operand.shape for operand in op.operands)
    only_dimension(op, min(len(operand.dims) for operand in op.operands))
    return _like_operands(op)


@rule("ragged-all-to-all")
def _ragged_all_to_all(op: Instruction) -> Shape:
    return op.operands[1].shape


def _resized(op: Instruction, stated: Shape, grows: bool) -> Shape:
    """The operands, with one dimension multiplied or divided by the size of the group, which `stated` implies."""
    d = only_dimension(op, min(len(operand.dims) for operand in op.operands))
    results: Sequence[Shape] = stated.elements if stated.is_tuple else [stated]
    if len(results) != len(op.operands) or any(result.rank <= d for result in results):
        raise fault(op, f"{op.opcode} gives an array like each operand, not {stated}")
    shapes = []
    for operand, result in zip(op.operands, results, strict=True):
        part, whole = (operand.dims[d], result.dims[d]) if grows else (result.dims[d], operand.dims[d])
        if whole != part and (not 0 < part < whole or whole % part):
            raise fault(op, f"in dimension {d} of {op.opcode}, {whole} does not split into pieces of {part}", operand)
        shapes.append(Shape(operand.dtype, with_size(operand.dims, d, result.dims[d])))
    return one_or_tuple(shapes)


@rule("all-gather", stated=True)
def _all_gather(op: Instruction) -> Shape:
    return _resized(op, op.shape, grows=True)


@rule("reduce-scatter", stated=True)
def _reduce_scatter(op: Instruction) -> Shape:
    _check_reducer(op)
    return _resized(op, op.shape, grows=False)


@rule("all-gather-start", stated=True)
def _all_gather_start(op: Instruction) -> Shape:
    return tuple_shape((_like_operands(op), _resized(op, _stated_element(op, 1), grows=True)))


@rule("collective-permute-start", stated=True)
def _collective_permute_start(op: Instruction) -> Shape:
    return tuple_shape((_like_operands(op), _like_operands(op), *op.shape.elements[2:]))


@rule("all-reduce-done all-gather-done collective-permute-done", stated=True)
def _collective_done(op: Instruction) -> Shape:
    started = started_by(op, op.opcode.replace("-done", "-start"))
    return started if op.opcode == "all-reduce-done" else started.elements[1]


def _stated_element(op: Instruction, index: int) -> Shape:
    if index >= len(op.shape.elements):
        raise fault(op, f"{op.opcode} gives a tuple that holds its data, not {op.shape}")
    return op.shape.elements[index]


def _token(op: Instruction) -> Shape:
    check_operand(op, op.operands[-1], "last operand", Shape(TOKEN))
    return Shape(TOKEN)


rule("outfeed")(_token)


@rule("infeed", stated=True)
def _infeed(op: Instruction) -> Shape:
    return tuple_shape((_stated_element(op, 0), _token(op)))


@rule("send")
def _send(op: Instruction) -> Shape:
    return tuple_shape((op.operands[0].shape, Shape(U32), _token(op)))


@rule("recv", stated=True)
def _recv(op: Instruction) -> Shape:
    return tuple_shape((_stated_element(op, 0), Shape(U32), _token(op)))


@rule("send-done")
def _send_done(op: Instruction) -> Shape:
    started_by(op, "send")
    return Shape(TOKEN)


@rule("recv-done", stated=True)
def _recv_done(op: Instruction) -> Shape:
    return tuple_shape((started_by(op, "recv").elements[0], Shape(TOKEN)))
