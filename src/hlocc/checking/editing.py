"""Changing instructions throughout a module. It shares no code with the passes, which it helps to check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hlocc.hlo.graph import Computation, Instruction, Module


def edit_module(module: Module, edit: Callable[[Instruction], Instruction]) -> Module:
    """Put `edit` of each instruction, other than a parameter, in its place.

    `edit` sees the instruction itself or, if its operands or callees have changed, a copy that has the new ones.
    """
    edited: dict[Computation, Computation] = {}

    def redirect(attribute: Any) -> Any:
        if type(attribute) is tuple:
            return tuple(map(redirect, attribute))
        return edited[attribute] if isinstance(attribute, Computation) else attribute

    for computation in module.computations():
        new = {parameter: parameter for parameter in computation.parameters}
        for old in computation.instructions[len(new) :]:
            operands = tuple(new[operand] for operand in old.operands)
            op = old if operands == old.operands else old.with_operands(operands)
            if any(edited[callee] is not callee for callee in old.called()):
                op = op.with_attributes(**{name: redirect(value) for name, value in old.attributes.items()})
            new[old] = edit(op)
        root, effects = new[computation.root], tuple(new[effect] for effect in computation.effects)
        is_same = root is computation.root and effects == computation.effects
        edited[computation] = computation if is_same else replace(computation, root=root, effects=effects)
    return replace(module, entry=edited[module.entry])
