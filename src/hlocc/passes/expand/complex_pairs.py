"""Every complex array becomes a tuple of two real ones: tuples, calls and loops then need only new shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from hlocc.hlo import ops
from hlocc.hlo.dtypes import F32, F64, PRED
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.hlo.shapes import Shape, tuple_shape
from hlocc.passes.expand import complex_math
from hlocc.passes.expand.building import (
    map_leaves,
    part_of,
    remade,
    translate,
    tuple_or_single,
    with_entry,
    zeros,
)
from hlocc.passes.expand.complex_math import Complex
from hlocc.passes.expand.refusals import COMPLEX_OPERAND
from hlocc.passes.expand.terms import Term

T = TypeVar("T")

STRUCTURAL = frozenset({"parameter", "tuple", "call", "while", "conditional"})
MOVEMENT = frozenset(
    {"broadcast", "reshape", "transpose", "reverse", "slice", "pad", "concatenate", "select", "gather"}
    | {"dynamic-slice", "dynamic-update-slice"}
)


def split_complex(module: Module) -> Module:
    """Takes a module of core ops. If the entry takes or gives complex arrays, it still does."""

    def split(x: Instruction) -> Instruction:
        return ops.make_tuple([part_of("real", x), part_of("imag", x)]) if x.dtype.is_complex else x

    def join(pair: Instruction, shape: Shape) -> Instruction:
        return Instruction("complex", shape, ops.leaves(pair)) if shape.dtype.is_complex else pair

    return with_entry(module, translate(module, _split).entry, split, join)


def has_complex(shape: Shape) -> bool:
    return any(leaf.dtype.is_complex for leaf in shape.leaves())


def _paired(shape: Shape) -> Shape:
    def pair(leaf: Shape) -> Shape:
        return tuple_shape([Shape(leaf.dtype.real, leaf.dims)] * 2) if leaf.dtype.is_complex else leaf

    return map_leaves(shape, pair)


def _number(value: Instruction) -> Complex:
    if value.shape.is_tuple:
        return Complex(*map(Term, ops.leaves(value)))
    return Complex(Term(value), Term(zeros(value.shape)))


def _pair(z: Complex) -> Instruction:
    return ops.make_tuple([z.re.node, z.im.node])


def _split(original: Instruction, op: Instruction) -> Instruction:
    if not has_complex(op.shape) and not any(has_complex(operand.shape) for operand in original.operands):
        return op
    if op.opcode in STRUCTURAL:
        return remade(op, _paired(op.shape))
    if op.opcode in MOVEMENT:
        return _for_each_part(op)
    if op.opcode in complex_math.FUNCTIONS:
        return _pair(complex_math.FUNCTIONS[op.opcode](*map(_number, op.operands)))
    real_shape = Shape(op.dtype.real, op.dims)
    match op.opcode:
        case "get-tuple-element":
            return ops.element(op.operands[0], op["index"])
        case "real" | "imag":
            return ops.element(op.operands[0], int(op.opcode == "imag"))
        case "complex":
            return ops.make_tuple(op.operands)
        case "constant" if op["literal"] is None:
            return ops.make_tuple([remade(op, real_shape), remade(op, real_shape)])
        case "constant":
            array = op["literal"].array
            return ops.make_tuple(ops.constant(np.array(part, order="C")) for part in (array.real, array.imag))
        case "iota":
            return _pair(_number(remade(op, real_shape)))
        case "abs":
            return complex_math.modulus(_number(op.operands[0])).node
        case "compare":
            return complex_math.compare(op["direction"], *map(_number, op.operands)).node
        case "convert":
            return _convert(op)
        case "dot" | "convolution":
            return _contract(op)
        case "reduce" | "reduce-window" | "scatter" | "sort":
            return _variadic(original, op)
    raise COMPLEX_OPERAND.error(op)


def _for_each_part(op: Instruction) -> Instruction:
    return ops.make_tuple(
        remade(
            op, Shape(op.dtype.real, op.dims), [ops.element(x, part) if x.shape.is_tuple else x for x in op.operands]
        )
        for part in (0, 1)
    )


def _convert(op: Instruction) -> Instruction:
    (x,) = op.operands
    if op.dtype.is_complex:
        return _pair(_number(x).to(op.dtype.real) if x.shape.is_tuple else _number(ops.convert(x, op.dtype.real)))
    return (~_number(x).is_zero() if op.dtype is PRED else _number(x).re.to(op.dtype)).node


def _contract(op: Instruction) -> Instruction:
    """Four real products, or fewer where an operand is real. Three would do, but would lose accuracy."""
    lhs, rhs = map(ops.leaves, op.operands)
    dtype = F64 if any(x.dtype.real is F64 for x in (op, lhs[0], rhs[0])) else F32
    sums: dict[int, Term] = {}
    for j, x in enumerate(lhs):
        for k, y in enumerate(rhs):
            term = Term(remade(op, Shape(dtype, op.dims), [ops.convert(x, dtype), ops.convert(y, dtype)]))
            part = (j + k) % 2
            sums[part] = term if part not in sums else sums[part] - term if j and k else sums[part] + term
    z = Complex(sums[0], sums.get(1, sums[0].like(0))).to(op.dtype.real)
    return _pair(z) if op.dtype.is_complex else z.re.node


def _variadic(original: Instruction, op: Instruction) -> Instruction:
    """The parts of a complex operand become two operands."""
    callee = original["to_apply"]
    if op.opcode != "sort" and not op.shape.is_tuple and _keeps_parts_apart(callee):
        on_parts = ops.computation(callee.name, [Shape(op.dtype.real)] * 2, _on_reals(callee))
        return _for_each_part(op.with_attributes(to_apply=on_parts))
    shapes = [parameter.shape for parameter in op["to_apply"].parameters]
    # A comparator takes two of each operand in turn; a reducer takes one of each, then another of each.
    side = tuple_shape(shapes[::2] if op.opcode == "sort" else shapes[: len(shapes) // 2])
    flat = list(side.leaves())

    def body(*scalars: Instruction) -> Instruction:
        halves = (scalars[0::2], scalars[1::2]) if op.opcode == "sort" else (scalars[: len(flat)], scalars[len(flat) :])
        first, second = (ops.nest(side, half).operands for half in halves)
        arguments = _alternate(first, second) if op.opcode == "sort" else [*first, *second]
        return tuple_or_single(ops.leaves(ops.inline(op["to_apply"], arguments)[0]))

    flat_callee = ops.computation(callee.name, _alternate(flat, flat) if op.opcode == "sort" else flat * 2, body)
    shape = _paired(op.shape)
    result = remade(op, tuple_shape(shape.leaves()), [leaf for x in op.operands for leaf in ops.leaves(x)])
    return ops.nest(shape, ops.leaves(result.with_attributes(to_apply=flat_callee)))


def _alternate(first: Sequence[T], second: Sequence[T]) -> list[T]:
    return [x for pair in zip(first, second, strict=True) for x in pair]


def _keeps_parts_apart(combiner: Computation) -> bool:
    return all(op.opcode in ("parameter", "add", "subtract") for op in combiner.instructions)


def _on_reals(combiner: Computation) -> Callable[..., Instruction]:
    def body(*parameters: Instruction) -> Instruction:
        values = dict(zip(combiner.parameters, parameters, strict=True))
        for op in combiner.instructions[len(values) :]:
            values[op] = ops.elementwise(op.opcode, *(values[operand] for operand in op.operands))
        return values[combiner.root]

    return body
