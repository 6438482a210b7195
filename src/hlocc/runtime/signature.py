"""What a module says about how it is called."""

from __future__ import annotations

from hlocc.hlo.graph import Module
from hlocc.hlo.shapes import Dims, Shape, tuple_shape
from hlocc.passes.expand import boundary_shapes
from hlocc.reference.movement import elided_constant_error
from hlocc.runtime.abi import Signature


def signature_of(module: Module) -> Signature:
    parameters, result = boundary_shapes(module)
    arguments, results = tuple_shape(parameters), list(result.leaves())
    aliases: dict[int, int] = {}
    for alias in module.aliases:
        outputs = _leaves_at(result, alias.output)
        inputs = _leaves_at(arguments, (alias.parameter, *alias.parameter_path))
        aliases.update(zip(outputs, inputs, strict=False))
    leaves = list(arguments.leaves())
    aliases = {output: source for output, source in aliases.items() if results[output] == leaves[source]}
    names = tuple(parameter.name for parameter in module.entry.parameters)
    return Signature(module.name, names, tuple(parameters), result, aliases)


def _leaves_at(shape: Shape, path: Dims) -> range:
    first = 0
    for step in path:
        first += sum(1 for element in shape.elements[:step] for _ in element.leaves())
        shape = shape.elements[step]
    return range(first, first + sum(1 for _ in shape.leaves()))


def refusal_of(module: Module) -> str | None:
    """Why a module that compiles may not be run."""
    for computation in module.computations():
        for instruction in computation.instructions:
            if instruction.opcode == "constant" and instruction["literal"] is None:
                return str(elided_constant_error(instruction))
    return None
