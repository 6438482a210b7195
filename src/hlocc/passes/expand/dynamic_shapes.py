"""Bounded dynamic shapes, as static arrays of the bounds with their true sizes beside them.

An array with dynamic dimensions becomes a tuple: the array at its bounds, then the size of each dynamic dimension. What
lies past a size is arbitrary, so each op that would read there first masks it with something harmless.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hlocc.hlo import ops
from hlocc.hlo.dtypes import S32
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.hlo.shapes import Shape, tuple_shape
from hlocc.passes.expand.building import build, index, map_leaves, remade, translate, with_callees, with_entry
from hlocc.passes.expand.dynamic_ops import RULES, Bounded, keep_sizes, reshape, static
from hlocc.passes.expand.terms import Term

TARGETS = frozenset({"PadToStatic", "SliceToDynamic"})
NEED_SIZES = TARGETS | {"get-dimension-size", "set-dimension-size", "dynamic-reshape"}


def as_static(x: Instruction) -> Instruction:
    """`x` at its bounds, with zeros past its sizes."""
    if not x.shape.dynamic:
        return x
    shape = tuple_shape([Shape(x.dtype, x.dims), *[Shape(S32)] * len(x.dims)])
    return ops.element(build("custom-call", shape, [x], custom_call_target="PadToStatic"), 0)


def as_dynamic(x: Instruction, shape: Shape) -> Instruction:
    """A static array as a dynamic one that is full."""
    return build("custom-call", shape, [x, *map(index, x.dims)], custom_call_target="SliceToDynamic")


def pad_to_bounds(module: Module) -> Module:
    """Takes a module without layouts. The entry's arguments are full, and its results have zeros past their sizes."""
    parameters = tuple(remade(parameter, static(parameter.shape)) for parameter in module.entry.parameters)
    declared = iter([leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()])
    signature = replace(module, entry=replace(module.entry, parameters=parameters), entry_layout=None)

    def enter(x: Instruction) -> Instruction:
        return _packed(Bounded(x, {}), next(declared))

    def leave(value: Instruction, shape: Shape) -> Instruction:
        return _unpacked(value, shape).masked(0)

    return with_entry(signature, translate(module, _pad).entry, enter, leave)


def _is_dynamic(shape: Shape) -> bool:
    return any(leaf.dynamic for leaf in shape.leaves())


def _packed_shape(shape: Shape) -> Shape:
    def pack(leaf: Shape) -> Shape:
        return tuple_shape([static(leaf), *[Shape(S32)] * len(leaf.dynamic)]) if leaf.dynamic else leaf

    return map_leaves(shape, pack)


def _packed(x: Bounded, shape: Shape) -> Instruction:
    return ops.make_tuple([x.array, *(x.size(d).node for d in shape.dynamic)]) if shape.dynamic else x.array


def _unpacked(value: Instruction, shape: Shape) -> Bounded:
    if not shape.dynamic:
        return Bounded(value, {})
    array, *sizes = ops.leaves(value)
    return Bounded(array, dict(zip(shape.dynamic, map(Term, sizes), strict=True)))


def _arrays(value: Instruction, shape: Shape) -> list[Bounded]:
    if not shape.is_tuple:
        return [_unpacked(value, shape)]
    return [x for k, part in enumerate(shape.elements) for x in _arrays(ops.element(value, k), part)]


def _assembled(arrays: Iterable[Bounded], shape: Shape) -> Instruction:
    return ops.nest(shape, map(_packed, arrays, shape.leaves()))


def _fitted(value: Instruction, given: Shape, wanted: Shape) -> Instruction:
    """HLO lets a static array stand where a dynamic one is declared, and the reverse."""
    return value if given == wanted else _assembled(_arrays(value, given), wanted)


def _pad(original: Instruction, op: Instruction) -> Instruction:
    name = op["custom_call_target"] if op.opcode == "custom-call" else op.opcode
    shapes = [operand.shape for operand in original.operands]
    if name not in NEED_SIZES and not _is_dynamic(op.shape) and not any(map(_is_dynamic, shapes)):
        return op
    match op.opcode:
        case "parameter":
            return remade(op, _packed_shape(op.shape))
        case "tuple":
            return _fitted(ops.make_tuple(op.operands), tuple_shape(shapes), op.shape)
        case "get-tuple-element":
            return _fitted(ops.element(op.operands[0], op["index"]), shapes[0].elements[op["index"]], op.shape)
        case "call" | "fusion" | "while" | "conditional":
            return _call(original, op)
    operands = [x for value, shape in zip(op.operands, shapes, strict=True) for x in _arrays(value, shape)]
    padded = remade(op, static(op.shape), [x.array for x in operands])
    if op.opcode == "reshape":  # Only its declared shape tells which dimension is the dynamic one.
        return _assembled(reshape(padded, operands[0], op.shape.dynamic), op.shape)
    return _assembled(RULES.get(name, keep_sizes)(padded, *operands), op.shape)


def _call(original: Instruction, op: Instruction) -> Instruction:
    """Fit each callee to the shapes that the caller declares."""
    given = [operand.shape for operand in original.operands]
    sources = dict(zip(op.called(), original.called(), strict=True))
    condition = op.attributes.get("condition")
    if op.opcode == "while":
        op, given = op.with_operands([_fitted(op.operands[0], given[0], op.shape)]), [op.shape]
    branch_arguments = iter(given[1:])

    def fit(callee: Computation) -> Computation:
        source, shapes = sources[callee], [next(branch_arguments)] if op.opcode == "conditional" else given

        def body(*values: Instruction) -> Instruction:
            arguments = list(map(_fitted, values, shapes, (parameter.shape for parameter in source.parameters)))
            result = build("call", callee.root.shape, arguments, to_apply=callee)
            return result if callee is condition else _fitted(result, source.root.shape, original.shape)

        return ops.computation(callee.name, map(_packed_shape, shapes), body)

    return remade(with_callees(op, fit), _packed_shape(op.shape))
