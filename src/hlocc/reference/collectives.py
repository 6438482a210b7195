"""Collectives, as they are when there is one replica and one partition."""

from __future__ import annotations

from hlocc.errors import UnsupportedError
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.reference.evaluator import meaning
from hlocc.reference.values import Value, leaves, nest, zeros


@meaning("replica-id", "partition-id")
def own_id(op: Instruction) -> Value:
    return zeros(op.shape)


@meaning(
    "all-gather",
    "all-reduce",
    "all-reduce-start",
    "all-reduce-done",
    "all-to-all",
    "collective-broadcast",
    "reduce-scatter",
)
def exchange(op: Instruction, *operands: Value) -> Value:
    return _exchanged_with_itself(op, op.shape, operands)


@meaning("all-gather-start")
def all_gather_start(op: Instruction, *operands: Value) -> Value:
    return (_exchanged_with_itself(op, op.shape.elements[1], operands),) * 2


def _exchanged_with_itself(op: Instruction, shape: Shape, operands: Value) -> Value:
    sent = [leaf.dims for operand in op.operands for leaf in operand.shape.leaves()]
    if sent != [leaf.dims for leaf in shape.leaves()]:
        raise UnsupportedError(f"this {op.opcode} needs more than one device", op.span)
    return nest(shape, leaves(operands))


@meaning("ragged-all-to-all")
def ragged_all_to_all(op: Instruction, x: Array, output: Array, *offsets_and_sizes: Array) -> Array:
    """Copy runs of rows from `x` into `output`."""
    sources, sizes, destinations, _ = (array.ravel().tolist() for array in offsets_and_sizes)
    result = output.copy()
    for source, size, destination in zip(sources, sizes, destinations, strict=True):
        for row in range(max(0, -source, -destination), min(size, len(x) - source, len(result) - destination)):
            result[destination + row] = x[source + row]
    return result


@meaning("collective-permute")
def collective_permute(op: Instruction, *operands: Value) -> Value:
    return _received(op, op.shape, operands)


@meaning("collective-permute-start")
def collective_permute_start(op: Instruction, *operands: Value) -> Value:
    sent, received, *context = op.shape.elements
    return (nest(sent, leaves(operands)), _received(op, received, operands), *map(zeros, context))


def _received(op: Instruction, shape: Shape, operands: Value) -> Value:
    """A replica that nothing is sent to gets zeros."""
    return _exchanged_with_itself(op, shape, operands) if (0, 0) in op["source_target_pairs"] else zeros(shape)
