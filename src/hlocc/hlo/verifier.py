"""Checks a module, so that later stages need not. In a module that passes:

1. Every instruction has as many operands as its opcode's row allows, of the kinds of element that it allows.
2. Attributes fit the operands: dimension numbers are in range and distinct, ranges and windows lie within bounds.
3. Every instruction has the shape that its opcode's rule infers. Layouts and dynamic bounds are not compared.
4. Every called computation takes and gives the shapes that its caller needs.
5. A computation's parameters are numbered from 0, and it reaches no parameters but its own.
6. A computation lists, among its effects, every instruction of its own that has one.
7. `entry_computation_layout` and `input_output_alias` fit the entry.

The graph cannot hold a cycle or an undefined name, and the parser has seen to the limits in `limits.py`.
"""

from __future__ import annotations

from hlocc.errors import ShapeError
from hlocc.hlo.graph import Computation, Module
from hlocc.hlo.inference import infer, same
from hlocc.hlo.inference.rules import fault
from hlocc.hlo.inference.structure import check_aliases
from hlocc.hlo.opcodes import CALLERS
from hlocc.hlo.shapes import tuple_shape


def verify(module: Module) -> None:
    """Raise ShapeError unless the invariants above hold."""
    pending, seen = [module.entry], {module.entry}
    while pending:
        for callee in _verify_computation(pending.pop()):
            if callee not in seen:
                seen.add(callee)
                pending.append(callee)
    _verify_header(module)


def _verify_computation(computation: Computation) -> list[Computation]:
    """Returns those that it calls."""
    for number, parameter in enumerate(computation.parameters):
        if parameter.opcode != "parameter" or parameter["number"] != number:
            raise fault(parameter, f"expected parameter {number} of {computation.name}")
    callees: list[Computation] = []
    effects = set(computation.effects)
    for op in computation.instructions[len(computation.parameters) :]:
        inferred = infer(op)
        if inferred is not op.shape and not same(inferred, op.shape):
            raise fault(op, f"this {op.opcode} gives {inferred.without_layout()}, not {op.shape}")
        if op.opcode in CALLERS:
            callees += op.called()
            if op.has_effect and op not in effects:
                raise fault(op, f"this has an effect, which {computation.name} does not list")
        elif op.opcode == "parameter":
            raise fault(op, f"this is not among the parameters of {computation.name}")
    return callees


def _verify_header(module: Module) -> None:
    parameters, root = module.entry.parameters, module.entry.root
    shapes = [parameter.shape for parameter in parameters]
    if module.entry_layout:
        stated_parameters, stated_result = module.entry_layout
        if len(stated_parameters) != len(parameters):
            shown = f"{tuple_shape(stated_parameters)}, but {module.entry.name} takes {tuple_shape(shapes)}"
            raise ShapeError(f"entry_computation_layout gives the parameters {shown}", root.span)
        for stated, op in zip((*stated_parameters, stated_result), (*parameters, root), strict=True):
            if not same(stated, op.shape):
                raise fault(op, f"this is {op.shape}, but entry_computation_layout says {stated}")
    check_aliases("input_output_alias", module.aliases, shapes, root.shape, root.span)
