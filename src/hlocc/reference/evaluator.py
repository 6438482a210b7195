"""The table of meanings, and the walk over a computation that applies them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.hlo.arguments import check_arguments
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.reference.values import Value, leaves, nest, resized

# A meaning takes an instruction and its operands' values. It never writes to them, and may return views of them.
Meaning = Callable[..., Value]
MeaningT = TypeVar("MeaningT", bound=Meaning)

MEANINGS: dict[str, Meaning] = {}
_POINTWISE: set[str] = set()


def meaning(*opcodes: str, pointwise: bool = False) -> Callable[[MeaningT], MeaningT]:
    """Register what ops mean. A pointwise meaning ignores the declared dimensions and broadcasts as NumPy does."""

    def register(function: MeaningT) -> MeaningT:
        MEANINGS.update(dict.fromkeys(opcodes, function))
        if pointwise:
            _POINTWISE.update(opcodes)
        return function

    return register


def evaluate_module(module: Module, arguments: Sequence[Any]) -> Value:
    """Run a verified module. The result is fresh row-major arrays, nested as the root is.

    Where a dimension is dynamic, an argument fills its bound, and a result is padded to it with zeros.
    """
    entry = module.entry
    shapes = [parameter.shape for parameter in entry.parameters]
    arrays = iter(check_arguments([parameter.name for parameter in entry.parameters], shapes, arguments))
    with np.errstate(all="ignore"):
        result = evaluate_computation(entry, [nest(shape, arrays) for shape in shapes])
    shape = entry.root.shape
    return nest(shape, (resized(x, leaf.dims) for x, leaf in zip(leaves(result), shape.leaves(), strict=True)))


def evaluate_instruction(instruction: Instruction, operand_values: Sequence[Value]) -> Value:
    """The value of one instruction, as row-major arrays that may share memory with the operands."""
    with np.errstate(all="ignore"):
        result = _meaning_of(instruction)(instruction, *operand_values)
    return nest(instruction.shape, (np.asarray(leaf, order="C") for leaf in leaves(result)))


def evaluate_computation(computation: Computation, arguments: Sequence[Value]) -> Value:
    plan = _plan(computation)
    values = plan.constants.copy()
    values.update(zip(computation.parameters, arguments, strict=True))
    value_of = values.__getitem__
    for instruction, apply, dead in plan.steps:
        value = apply(instruction, *map(value_of, instruction.operands))
        values[instruction] = np.asarray(value) if isinstance(value, np.generic) else value
        for operand in dead:
            del values[operand]
    return values[computation.root]


def evaluate_pointwise(computation: Computation, arrays: Sequence[Array]) -> list[Array]:
    """Apply a computation of scalars at each position of arrays that broadcast together. Gives the result's leaves."""
    dims = np.broadcast(*arrays).shape if len(arrays) < 64 else np.broadcast_shapes(*(x.shape for x in arrays))
    if _plan(computation).is_pointwise:
        whole = leaves(evaluate_computation(computation, arrays))
        return [x if x.shape == dims else np.broadcast_to(x, dims) for x in whole]
    arrays = np.broadcast_arrays(*arrays)
    results = [np.empty(dims, leaf.dtype.numpy) for leaf in computation.root.shape.leaves()]
    for index in np.ndindex(dims):
        scalars = leaves(evaluate_computation(computation, [np.asarray(x[index]) for x in arrays]))
        for result, scalar in zip(results, scalars, strict=True):
            result[index] = scalar
    return results


class _Plan(NamedTuple):
    """What need not be worked out again each time that a loop's body runs."""

    constants: dict[Instruction, Value]  # and their broadcasts, which take no memory
    steps: list[tuple[Instruction, Meaning, list[Instruction]]]  # each with the operands that it is the last to read
    is_pointwise: bool  # whether arrays may stand in for its scalars


_PLANS: WeakKeyDictionary[Computation, _Plan] = WeakKeyDictionary()


def _plan(computation: Computation) -> _Plan:
    plan = _PLANS.get(computation)
    if plan is None:
        body = computation.instructions[len(computation.parameters) :]
        last_reader = {operand: instruction for instruction in body for operand in instruction.operands}
        last_reader.pop(computation.root, None)
        plan = _Plan({}, [], all(map(_is_pointwise, body)))
        for op in body:
            if op.opcode in ("constant", "broadcast") and all(x in plan.constants for x in op.operands):
                plan.constants[op] = _meaning_of(op)(op, *(plan.constants[x] for x in op.operands))
            else:
                plan.steps.append((op, _meaning_of(op), [x for x in set(op.operands) if last_reader.get(x) is op]))
        _PLANS[computation] = plan
    return plan


def _is_pointwise(instruction: Instruction) -> bool:
    if any(leaf.dims for leaf in instruction.shape.leaves()):
        return False
    if instruction.opcode in ("call", "fusion"):
        return all(_plan(callee).is_pointwise for callee in instruction.called())
    return instruction.opcode in _POINTWISE


def _meaning_of(instruction: Instruction) -> Meaning:
    apply = MEANINGS.get(instruction.opcode)
    if apply is None:
        raise UnsupportedError(f"the evaluator cannot run {instruction.opcode}", instruction.span)
    if instruction.shape.dynamic and instruction.opcode in _POINTWISE:
        return lambda op, *operands: apply(op, *_trimmed(operands))
    return apply


def _trimmed(operands: Sequence[Value]) -> Sequence[Value]:
    """A value with dynamic dimensions is an array of its true size. Static arrays beside it are cut down to that."""
    if any(type(operand) is tuple for operand in operands):
        return operands
    common = tuple(slice(min(sizes)) for sizes in zip(*(x.shape for x in operands if x.ndim), strict=True))
    return [x[common] if x.ndim else x for x in operands]
