"""Reductions, and the reducers that are known to be associative and commutative."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Computation, Instruction
from hlocc.reference.elementwise import maximum, minimum
from hlocc.reference.evaluator import evaluate_pointwise, meaning
from hlocc.reference.numbers import convert, widest
from hlocc.reference.values import Value, nest


class Monoid(NamedTuple):
    """A reducer that may be applied in any order, over the widest type of its kind."""

    combine: Callable[[Array, Array], Any]
    identity: Array


def as_monoid(reducer: Computation) -> Monoid | None:
    root, dtype = reducer.root, reducer.root.dtype
    if len(reducer.parameters) != 2 or len(root.operands) != 2 or set(root.operands) != set(reducer.parameters):
        return None
    least, greatest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    known: dict[str, tuple[Callable[[Array, Array], Any], complex]] = {"add": (np.add, complex(-0.0, -0.0))}
    if not dtype.is_complex:
        known = {
            "add": (np.add, -0.0),
            "multiply": (np.multiply, 1),
            "maximum": (maximum, least),
            "minimum": (minimum, greatest),
            "and": (np.bitwise_and, -1 if dtype.is_signed else greatest),
            "or": (np.bitwise_or, 0),
            "xor": (np.bitwise_xor, 0),
        }
    if root.opcode not in known:
        return None
    combine, identity = known[root.opcode]
    return Monoid(combine, np.array(identity, widest(np.zeros((), dtype.numpy)).dtype))


def reducer_inputs(operands: Sequence[Array], reducer: Computation) -> tuple[list[Array], list[Array]]:
    """The arrays and the initial values of a reduction, in the reducer's types."""
    converted = [convert(x, parameter.dtype) for x, parameter in zip(operands, reducer.parameters, strict=True)]
    return converted[: len(operands) // 2], converted[len(operands) // 2 :]


def reduction_result(op: Instruction, totals: Sequence[Array]) -> Value:
    shapes = op.shape.leaves()
    return nest(op.shape, [convert(np.asarray(x), shape.dtype) for x, shape in zip(totals, shapes, strict=True)])


@meaning("reduce")
def reduce(op: Instruction, *operands: Array) -> Value:
    arrays, inits = reducer_inputs(operands, op["to_apply"])
    dims, reduced = arrays[0].shape, sorted(op["dimensions"])
    kept = [d for d in range(len(dims)) if d not in reduced]
    length, result_dims = math.prod(dims[d] for d in reduced), [dims[d] for d in kept]
    sequences = [x.transpose(reduced + kept).reshape(length, *result_dims) for x in arrays]

    if monoid := as_monoid(op["to_apply"]):
        return reduction_result(op, [monoid.combine(widest(inits[0]), _fold_pairwise(monoid, widest(sequences[0])))])
    totals = [np.broadcast_to(init, result_dims) for init in inits]
    for step in range(length):
        totals = evaluate_pointwise(op["to_apply"], totals + [sequence[step, ...] for sequence in sequences])
    return reduction_result(op, totals)


def _fold_pairwise(monoid: Monoid, sequence: Array) -> Array:
    leftovers = np.broadcast_to(monoid.identity, sequence.shape[1:])
    while len(sequence):
        half, is_odd = divmod(len(sequence), 2)
        if is_odd:
            leftovers = monoid.combine(leftovers, sequence[-1])
        sequence = monoid.combine(sequence[:half], sequence[half : 2 * half])
    return leftovers
