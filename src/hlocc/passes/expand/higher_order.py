"""Ops that apply a computation to elements: map, scan, and the scalar computations of reductions and their kin."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.shapes import Dims, Shape
from hlocc.passes.expand.building import (
    build,
    counted_loop,
    read_along,
    remade,
    unit_dimension,
    with_callees,
    write_along,
    zeros,
)
from hlocc.passes.expand.refusals import NON_SCALAR_COMBINER
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term

TAKES_SCALAR_COMPUTATIONS = ("reduce", "reduce-window", "select-and-scatter", "scatter", "sort")
SCALAR_OPCODES = ELEMENTWISE | {"parameter", "constant", "tuple"}


class _NotScalarError(Exception):
    """A computation does something that has no form on whole arrays."""


def _apply(callee: Computation, arguments: Sequence[Instruction], dims: Dims) -> Instruction:
    """A computation of scalars, inlined on arrays of `dims`. Both sides of a conditional are computed."""
    if callee.effects:
        raise _NotScalarError
    values = dict(zip(callee.parameters, arguments, strict=True))
    for op in callee.instructions[len(values) :]:
        values[op] = _apply_one(op, [values[operand] for operand in op.operands], dims)
    return values[callee.root]


def _apply_one(op: Instruction, operands: list[Instruction], dims: Dims) -> Instruction:
    if any(leaf.size != 1 for leaf in op.shape.leaves()):
        raise _NotScalarError
    match op.opcode:
        case "constant":
            return ops.broadcast(ops.constant(op["literal"].array.reshape(())) if op.dims else op, dims, ())
        case "reshape" | "broadcast" | "transpose" | "slice" | "reverse":
            return operands[0]
        case "tuple":
            return ops.make_tuple(operands)
        case "get-tuple-element":
            return ops.element(operands[0], op["index"])
        case "call":
            return _apply(op["to_apply"], operands, dims)
        case "conditional":
            selector, *arguments = operands
            pairs = zip(op["branch_computations"], arguments, strict=True)
            *branches, chosen = [ops.leaves(_apply(branch, [argument], dims)) for branch, argument in pairs]
            for number, branch in enumerate(branches):
                taken = Term(selector).equals(number).node if selector.dtype.is_integer else selector
                chosen = [ops.select(taken, x, y) for x, y in zip(branch, chosen, strict=True)]
            return ops.nest(op.shape, chosen)
        case opcode if opcode in ELEMENTWISE:
            return remade(op, Shape(op.dtype, dims), operands)
    raise _NotScalarError


def _is_flat(callee: Computation) -> bool:
    return all(op.opcode in SCALAR_OPCODES and not op.dims for op in callee.instructions)


@EXPANSIONS.on(*TAKES_SCALAR_COMPUTATIONS)
def flatten_scalar_computations(op: Instruction) -> Instruction | None:
    if all(_is_flat(callee) for callee in op.called()):
        return None
    try:
        return with_callees(op, lambda f: Computation(f.name, f.parameters, _apply(f, f.parameters, ())))
    except _NotScalarError:
        raise NON_SCALAR_COMBINER.error(op) from None


def _call(callee: Computation, arguments: Sequence[Instruction]) -> Instruction:
    return build("call", callee.root.shape, arguments, to_apply=callee)


@EXPANSIONS.on("map")
def expand_map(op: Instruction) -> Instruction:
    """Elementwise ops where that can be done, and otherwise a loop over the elements."""
    try:
        return _apply(op["to_apply"], op.operands, op.dims)
    except _NotScalarError:
        flat = [ops.reshape(x, [op.size]) for x in op.operands]
        loop = build("scan", Shape(op.dtype, (op.size,)), flat, dimensions=(0,), num_carries=0, to_apply=op["to_apply"])
        return ops.reshape(loop, op.dims)


@EXPANSIONS.on("scan")
def expand_scan(scan: Instruction) -> Instruction:
    """The body maps (slices, carries) to (slices, carries). The result is the stacked slices and the last carries."""
    (axis,), body, carry_count = scan["dimensions"], scan["to_apply"], scan["num_carries"]
    input_count, shapes = len(scan.operands) - carry_count, list(scan.shape.leaves())
    inputs, output_count = scan.operands[:input_count], len(shapes) - carry_count
    state = [*map(zeros, shapes[:output_count]), *scan.operands[input_count:]]
    length = (*inputs, *state)[0].dims[axis]

    def step(turn: Instruction, *values: Instruction) -> list[Instruction]:
        outputs, carries = values[:output_count], values[output_count : len(state)]
        position = (length - 1 - Term(turn)).node if scan["is_reverse"] else turn
        pairs = zip(values[len(state) :], body.parameters, strict=False)
        slices = [ops.reshape(read_along(x, axis, position, 1), parameter.dims) for x, parameter in pairs]
        results = ops.leaves(_call(body, [*slices, *carries]))
        written = (
            write_along(x, axis, position, unit_dimension(y, axis)) for x, y in zip(outputs, results, strict=False)
        )
        return [*written, *results[output_count:]]

    return ops.nest(scan.shape, counted_loop("scan", range(length), state, inputs, step) if length else state)
