"""The fused program: for each computation, its kernels and control flow in the order that they run."""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass

from hlocc.fusion.cost import cycles
from hlocc.fusion.grouping import Grouping, SerialGrouping
from hlocc.fusion.halos import absorb_producers
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Elements, Kind, Stage
from hlocc.fusion.staging import array_operands, form_stages, results_of
from hlocc.hlo.graph import Computation, Instruction
from hlocc.machine import Machine


@dataclass(eq=False)
class Control:
    """A while, a conditional or a custom call."""

    instruction: Instruction
    inputs: list[Instruction]  # the arrays of all operands
    outputs: list[Instruction]
    plans: list[Plan]  # a while's condition and body, or the branches

    @property
    def aliases(self) -> dict[int, int]:
        """The input that each output of a custom call starts as, where there is one, by number."""
        return {alias.output[0]: alias.parameter for alias in self.instruction["output_to_operand_aliasing"]}


Step = Kernel | Control


@dataclass(eq=False)
class Plan:
    computation: Computation
    parameters: list[Instruction]
    steps: list[Step]
    results: list[Instruction]


def fuse(
    computation: Computation, machine: Machine, is_tiled: bool = True, grouping: type[Grouping] = Grouping
) -> Plan:
    """Without tiles, each stage is a kernel of its own, on one thread."""
    elements = Elements(computation)
    stages = form_stages(computation, elements)
    needs = {stage: _whole_operands(stage, elements) for stage in stages}
    if is_tiled:
        kernels = grouping(stages, needs, machine).run()
    else:
        kernels = [Kernel([stage], cycles(stage, machine)) for stage in stages]
    results = results_of(computation, elements)
    if not machine.is_gpu:
        kernels = absorb_producers(kernels, {*results, *itertools.chain(*needs.values())}, machine)

    for kernel in kernels:
        written = {output for stage in kernel.stages for output in stage.outputs}
        kernel.inputs = list({load.array: None for s in kernel.stages for load in s.loads if load.array not in written})
    wanted = {*results, *itertools.chain(*needs.values(), *(kernel.inputs for kernel in kernels))}
    for kernel in kernels:
        kernel.outputs = [
            output for stage in kernel.stages for output in stage.outputs if output in wanted or needs[stage]
        ]

    steps: list[Step] = []
    for kernel in _in_order(kernels, needs, computation):
        stage = kernel.stages[0]
        if stage.kind is Kind.OPAQUE:
            instruction = stage.roots[0].instruction
            inner = SerialGrouping if "independent_trips" in instruction.attributes else grouping
            plans = [fuse(callee, machine, is_tiled, inner) for callee in _callees(instruction)]
            steps.append(Control(instruction, needs[stage], stage.outputs, plans))
        else:
            steps.append(kernel)
    parameters = [array for parameter in computation.parameters for array in elements.of(parameter)]
    return Plan(computation, parameters, steps, results)


def _whole_operands(stage: Stage, elements: Elements) -> list[Instruction]:
    if stage.kind is Kind.OPAQUE:
        return array_operands(stage.roots[0].instruction, elements)
    return list(stage.overwrites)


def _callees(instruction: Instruction) -> tuple[Computation, ...]:
    if instruction.opcode == "while":
        return instruction["condition"], instruction["body"]
    return tuple(instruction.attributes.get("branch_computations", ()))


def _in_order(kernels: list[Kernel], needs: dict[Stage, list[Instruction]], computation: Computation) -> list[Kernel]:
    """As near to the program's own order as can be, but an array's readers go before whatever may overwrite it."""
    order = {instruction: k for k, instruction in enumerate(computation.instructions)}
    rank = {k: max(order[root.instruction] for stage in k.stages for root in stage.roots) for k in kernels}
    last_reader: dict[Instruction, int] = {}
    for kernel in kernels:
        first = kernel.stages[0]
        for array in [*kernel.inputs, *set(needs[first]).difference(first.destroys)]:
            last_reader[array] = max(rank[kernel], last_reader.get(array, 0))
    writer = {output: kernel for kernel in kernels for stage in kernel.stages for output in stage.outputs}

    followers: dict[Kernel, list[int]] = {kernel: [] for kernel in kernels}
    waiting, priority = [], []
    effects = {kernel.stages[0].roots[0].instruction: kernel for kernel in kernels}
    previous_effect = {effects[b]: effects[a] for a, b in itertools.pairwise(computation.effects)}
    for number, kernel in enumerate(kernels):
        whole, destroyed = needs[kernel.stages[0]], kernel.stages[0].destroys
        producers = {writer[array] for array in [*kernel.inputs, *whole] if array in writer}
        producers.update([previous_effect[kernel]] if kernel in previous_effect else [])
        for producer in producers:
            followers[producer].append(number)
        waiting.append(len(producers))
        turn = max([rank[kernel], *(last_reader.get(array, 0) for array in destroyed)])
        priority.append((turn, bool(destroyed), number))

    ready = sorted(priority[number] for number in range(len(kernels)) if not waiting[number])
    ordered = []
    while ready:
        ordered.append(kernels[heapq.heappop(ready)[-1]])
        for number in followers[ordered[-1]]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, priority[number])
    return ordered
