"""Custom calls: a table of meanings by target, and the targets that XLA itself defines."""

from __future__ import annotations

from collections.abc import Callable

from hlocc.errors import UnsupportedError
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import Meaning, MeaningT, meaning
from hlocc.reference.sorting import first_in_total_order
from hlocc.reference.values import Value, leaves, nest

TARGETS: dict[str, Meaning] = {}


def custom_call(*targets: str) -> Callable[[MeaningT], MeaningT]:
    """Register what custom calls to these targets mean: a function of the instruction and its operands' values."""

    def register(function: MeaningT) -> MeaningT:
        TARGETS.update(dict.fromkeys(targets, function))
        return function

    return register


@meaning("custom-call")
def call_target(op: Instruction, *operands: Value) -> Value:
    target = op["custom_call_target"]
    if target not in TARGETS:
        raise UnsupportedError(f'unknown custom call target "{target}"', op.span)
    return TARGETS[target](op, *operands)


@custom_call(
    "Sharding",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
)
def annotation(op: Instruction, *operands: Value) -> Value:
    return nest(op.shape, leaves(operands))


@custom_call("TopK")
def top_k(op: Instruction, x: Array) -> Value:
    return first_in_total_order(x, op.shape.elements[0].dims[-1], largest=True)
