"""Kernels for a module as it is written, to test the emitters: nothing is fused, folded or moved."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlocc.fusion.plan import fuse
from hlocc.gpu.launches import Copy
from hlocc.gpu.program import Kernels, adapt
from hlocc.gpu.tiling import BlockGrouping
from hlocc.gpu.work import Scheduler, Work
from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.kernel.ir import Function
from hlocc.machine import Machine
from hlocc.memory.assignment import assign
from hlocc.passes.canonical import CANONICAL, EMPTY
from hlocc.passes.control import has_control_flow
from hlocc.passes.expand import EXPANSIONS, physical_entry, prepare
from hlocc.passes.expand.layouts import is_native_call
from hlocc.passes.loops import tidy_control_flow
from hlocc.passes.movement import forward_tuple_element
from hlocc.passes.rewrite import RuleSet, rewrite_module

_NEEDED = RuleSet(EMPTY, EXPANSIONS, CANONICAL, inlines_calls=True)
_NEEDED.on("get-tuple-element")(forward_tuple_element)
_WITHOUT_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


def kernels_as_written(module: Module, machine: Machine) -> list[Function]:
    """One kernel for each fusion, named after it, and kernels for each other instruction. Equal ones are made once."""
    kernels = Kernels(machine)
    for instruction in _launched(module.entry):
        works, name = _works(instruction, machine), re.sub(r"\W|^(?=\d)", "_", instruction.name, flags=re.ASCII)
        while works and isinstance(works[0], Copy):  # of an operand that is updated in place; the driver does those
            del works[0]
        if instruction.opcode == "fusion" and len(works) > 1:
            kernels.persistent(works, (), name)
        else:
            kernels.steps(works, name)
    return list(kernels.functions.values())


def _launched(computation: Computation) -> Iterator[Instruction]:
    for instruction in computation.instructions:
        if instruction.opcode in ("while", "conditional", "call"):
            for callee in instruction.called():
                yield from _launched(callee)
        elif instruction.opcode not in _WITHOUT_KERNEL and not is_native_call(instruction):
            yield instruction


def _works(instruction: Instruction, machine: Machine) -> list[Work]:
    """What computes an instruction from operands that are in memory."""
    parameters = {x: ops.parameter(k, x.shape) for k, x in enumerate(dict.fromkeys(instruction.operands))}
    root = instruction.with_operands([parameters[operand] for operand in instruction.operands])
    alone = Module(instruction.name, Computation(instruction.name, tuple(parameters.values()), root))
    entry = rewrite_module(prepare(physical_entry(alone)), _NEEDED).entry
    if has_control_flow(entry):
        entry = rewrite_module(Module(alone.name, tidy_control_flow(entry)), _NEEDED).entry
    plan = fuse(adapt(entry, machine, uses_libraries=False), machine, grouping=BlockGrouping)
    return Scheduler(assign(plan, {}, is_for_cpu=False)).works(plan, {})
