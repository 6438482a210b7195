"""Recognises kernels that would compile to the same code, so that repeated layers are compiled once."""

from __future__ import annotations

from collections.abc import Hashable

from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Kind
from hlocc.hlo.graph import Instruction
from hlocc.kernel.generator import is_folded


def identity(kernel: Kernel) -> Hashable:
    numbers: dict[Instruction, int] = {}

    def number(instruction: Instruction) -> int:
        return numbers.setdefault(instruction, len(numbers))

    def row(instruction: Instruction) -> Hashable:
        operands = tuple([number(operand) for operand in instruction.operands])
        return number(instruction), instruction.opcode, instruction.shape, operands, *instruction.attributes.items()

    parts: list[Hashable] = [kernel.tasks]
    parts += [(number(x), x.shape, is_folded(x) and x["literal"]) for x in [*kernel.inputs, *kernel.outputs]]
    for stage in kernel.stages:
        parts.append((stage.kind, stage.dims, *((axis.positions.get(stage), axis.tile) for axis in kernel.grid)))
        for root in stage.roots:
            parts.append((row(root.instruction), *map(number, root.outputs), stage.kind is Kind.LOOP and root.at))
        parts += map(row, stage.members)
    return tuple(parts)
