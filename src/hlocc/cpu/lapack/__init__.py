"""Kernels for LAPACK custom calls. Small matrices have code of our own; the others go to SciPy's library."""

from __future__ import annotations

from typing import NamedTuple

from hlocc.cpu.lapack import library, small
from hlocc.cpu.lapack.task import Task
from hlocc.fusion.cost import MAX_TASKS, PARALLEL_CYCLES, TASK_CYCLES
from hlocc.hlo.graph import Instruction
from hlocc.hlo.lapack import Problem
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Function
from hlocc.machine import Machine

MAX_SHARED_ELEMENTS = 96 * 96  # the library spreads a larger matrix over threads of its own


class Solver(NamedTuple):
    function: Function  # void (ptr buffers, i64 task, ptr workspace); the buffers are the operands, then the results
    tasks: int
    workspace_bytes: int
    imports: tuple[str, ...]


def emit_solver(name: str, call: Instruction, problem: Problem, machine: Machine) -> Solver:
    b = Builder(name, machine)
    task = Task(b, problem, call.span)
    own_lanes = small.lanes_for(problem, machine)
    lanes = own_lanes or 1
    groups, cycles = -(-problem.count // lanes), small.cycles(problem) if own_lanes else library.cycles(problem)
    is_shared = groups * cycles >= PARALLEL_CYCLES and (own_lanes or task.largest <= MAX_SHARED_ELEMENTS)
    share = max(-(-groups // MAX_TASKS), -(-TASK_CYCLES // cycles)) if is_shared else max(groups, 1)
    first = task.number * share
    with b.loop("group", first, b.intrinsic("smin", first + share, groups)) as group:
        if own_lanes:
            small.solve(task, group * lanes, lanes)
        else:
            library.solve(task, group)
    return Solver(b.function, max(-(-groups // share), 1), task.workspace_bytes, tuple(task.imports))
