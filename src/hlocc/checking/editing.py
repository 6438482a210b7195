"""Changing instructions throughout a module. It shares no code with the passes, which it helps to check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hlocc.hlo.graph import Computation, Instruction, Module

Edit = Callable[[Instruction], Instruction]


def edit_module(module: Module, edit: Edit) -> Module:
    """Replace each instruction other than a parameter by `edit` of it, which sees edited operands and callees."""
    edited: dict[Computation, Computation] = {}

    def redirect(attribute: Any) -> Any:
        if type(attribute) is tuple:
            return tuple(map(redirect, attribute))
        return edited[attribute] if isinstance(attribute, Computation) else attribute

    for computation in module.computations():
        copies = {parameter: parameter for parameter in computation.parameters}
        for old in computation.instructions[len(copies) :]:
            attributes = {name: redirect(value) for name, value in old.attributes.items()}
            copies[old] = edit(
                Instruction(old.opcode, old.shape, [copies[x] for x in old.operands], attributes, old.origin)
            )
        effects = tuple(copies[effect] for effect in computation.effects)
        edited[computation] = replace(computation, root=copies[computation.root], effects=effects)
    return replace(module, entry=edited[module.entry])
