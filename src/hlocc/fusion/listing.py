"""A plan as HLO: each kernel becomes a fusion instruction."""

from __future__ import annotations

from hlocc.fusion.kernel import Kernel
from hlocc.fusion.pairs import unpaired
from hlocc.fusion.plan import Plan
from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, Origin, post_order
from hlocc.passes.control import copy_graph


def as_hlo(plan: Plan) -> Computation:
    computation = plan.computation
    values = {value: value for value in [*computation.parameters, *plan.parameters]}

    def value_of(instruction: Instruction) -> Instruction:
        """Between kernels there are only constants, tuples and reshapes."""
        if instruction not in values:
            values[instruction] = instruction.with_operands([value_of(x) for x in instruction.operands])
        return values[instruction]

    for step in plan.steps:
        if isinstance(step, Kernel):
            inputs = list(dict.fromkeys([*step.inputs, *step.overwrites.values()]))
            new = _fusion(step, inputs).with_operands([value_of(array) for array in inputs])
        else:
            new = step.instruction.with_operands([value_of(operand) for operand in step.instruction.operands])
            bodies = tuple(map(as_hlo, step.plans))
            if new.opcode == "while":
                new = _without_hints(new, new).with_attributes(condition=bodies[0], body=bodies[1])
            elif bodies:
                new = new.with_attributes(branch_computations=bodies)
            values[step.instruction] = new
        values.update(zip(step.outputs, ops.leaves(new), strict=True))
    effects = tuple(values[effect] for effect in computation.effects)
    return Computation(computation.name, computation.parameters, value_of(computation.root), effects)


def _fusion(kernel: Kernel, inputs: list[Instruction]) -> Instruction:
    parameters = {array: ops.parameter(number, array.shape) for number, array in enumerate(inputs)}
    copies = copy_graph(post_order(kernel.outputs, known=inputs), dict(parameters), _without_hints)
    results = [copies[output] for output in kernel.outputs]
    root = results[0] if len(results) == 1 else ops.make_tuple(results)
    body = Computation("kernel", tuple(parameters.values()), root)
    stages = ", ".join(f'"{stage.kind.value}{list(stage.dims)}"' for stage in kernel.stages)
    grid = [[axis.extent, axis.tile] for axis in kernel.grid]
    config = f'{{"stages": [{stages}], "extents_and_tiles": {grid}, "tasks": {kernel.tasks}}}'
    origin = Origin("kernel", annotations=(("backend_config", config),))
    return Instruction("fusion", root.shape, inputs, {"kind": "kCustom", "calls": body}, origin)


def _without_hints(old: Instruction, new: Instruction) -> Instruction:
    hints = (
        "vector_dimension",
        "extents_read",
        "is_undefined",
        "independent_trips",
        "is_paired",
        "packs_in_tiles",
        "triangle",
    )
    attributes = {name: value for name, value in new.attributes.items() if name not in hints}
    plain = Instruction(new.opcode, new.shape, new.operands, attributes, new.origin)
    return unpaired(plain) if "is_paired" in new.attributes else plain
