"""Pieces of graph that several expansions build, and a walk that may change shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hlocc.hlo import ops
from hlocc.hlo.dtypes import F32, PRED, S32, TOKEN, DType
from hlocc.hlo.graph import Computation, Instruction, Module, post_order
from hlocc.hlo.opcodes import OPCODES
from hlocc.hlo.shapes import Shape, tuple_shape

TOKEN_ARRAY = Shape(PRED, (0,))

Visitor = Callable[[Instruction, Instruction], Instruction]


def translate(module: Module, visit: Visitor) -> Module:
    """Replace each instruction by `visit(original, copy)`, where the copy reads translated operands and callees.

    Unlike a rewrite, a translation may change shapes, those of parameters too.
    """
    done: dict[Computation, Computation] = {}
    for computation in module.computations():
        values: dict[Instruction, Instruction] = {}
        for original in computation.instructions:
            copy = original.with_operands([values[operand] for operand in original.operands])
            values[original] = visit(original, with_callees(copy, done.__getitem__))
        parameters = tuple(values[parameter] for parameter in computation.parameters)
        effects = effects_among([values[each] for each in (*computation.effects, computation.root)])
        done[computation] = Computation(computation.name, parameters, values[computation.root], effects)
    return replace(module, entry=done[module.entry])


def effects_among(roots: Sequence[Instruction]) -> tuple[Instruction, ...]:
    return tuple(instruction for instruction in post_order(roots) if instruction.has_effect)


def with_callees(instruction: Instruction, change: Callable[[Computation], Computation]) -> Instruction:
    changes: dict[str, object] = {}
    for name, value in instruction.attributes.items():
        if isinstance(value, Computation):
            changes[name] = change(value)
        elif type(value) is tuple and value and isinstance(value[0], Computation):
            changes[name] = tuple(map(change, value))
    return instruction.with_attributes(**changes) if changes else instruction


def remade(instruction: Instruction, shape: Shape, operands: Sequence[Instruction] | None = None) -> Instruction:
    """The same op with another shape and, if given, other operands."""
    operands = instruction.operands if operands is None else operands
    return Instruction(instruction.opcode, shape, operands, instruction.attributes, instruction.origin)


def map_leaves(shape: Shape, change: Callable[[Shape], Shape]) -> Shape:
    return tuple_shape(map_leaves(part, change) for part in shape.elements) if shape.is_tuple else change(shape)


def tuple_or_single(values: Sequence[Instruction]) -> Instruction:
    """A result as variadic ops give it: one value is not wrapped."""
    return values[0] if len(values) == 1 else ops.make_tuple(values)


def zeros(shape: Shape) -> Instruction:
    arrays = (TOKEN_ARRAY if leaf.dtype is TOKEN else leaf for leaf in shape.leaves())
    return ops.nest(shape, (ops.full(array.dtype, array.dims, 0) for array in arrays))


def working_type(dtype: DType) -> DType:
    """The type for a chain of float arithmetic that should round once, at its end."""
    return F32 if dtype.bits < 32 else dtype


def index(value: int) -> Instruction:
    return ops.full(S32, (), value)


def pick(x: Instruction, dimension: int, position: int) -> Instruction:
    """One slice along a dimension, without that dimension."""
    dims = x.dims[:dimension] + x.dims[dimension + 1 :]
    return ops.reshape(ops.slice_along(x, dimension, position, position + 1), dims)


def unit_dimension(x: Instruction, dimension: int) -> Instruction:
    return ops.reshape(x, (*x.dims[:dimension], 1, *x.dims[dimension:]))


def stack(parts: Sequence[Instruction], dimension: int) -> Instruction:
    """Join along a new dimension."""
    return ops.concatenate([unit_dimension(part, dimension) for part in parts], dimension)


def move_dimension(x: Instruction, source: int, target: int) -> Instruction:
    order = [d for d in range(len(x.dims)) if d != source]
    order.insert(target, source)
    return ops.transpose(x, order)


def starts_along(x: Instruction, dimension: int, start: Instruction) -> list[Instruction]:
    return [start if d == dimension else index(0) for d in range(len(x.dims))]


def read_along(x: Instruction, dimension: int, start: Instruction, size: int) -> Instruction:
    sizes = [size if d == dimension else n for d, n in enumerate(x.dims)]
    return ops.dynamic_slice(x, starts_along(x, dimension, start), sizes)


def write_along(x: Instruction, dimension: int, start: Instruction, update: Instruction) -> Instruction:
    return ops.dynamic_update_slice(x, update, starts_along(x, dimension, start))


def counted_loop(
    name: str,
    steps: range,
    state: Sequence[Instruction],
    invariants: Sequence[Instruction],
    step: Callable[..., Sequence[Instruction]],
) -> list[Instruction]:
    """`for i in steps: state = step(i, *state, *invariants)`, where `steps` counts up. Returns the last state."""
    start = ops.make_tuple([index(steps.start), *state, *invariants])

    def body(carried: Instruction) -> Instruction:
        counter, *rest = (ops.element(carried, k) for k in range(len(start.operands)))
        following = ops.elementwise("add", counter, steps.step)
        return ops.make_tuple([following, *step(counter, *rest), *rest[len(state) :]])

    condition = ops.computation(
        f"{name}_condition", [start.shape], lambda carried: ops.compare("LT", ops.element(carried, 0), steps.stop)
    )
    loop = ops.while_loop(condition, ops.computation(f"{name}_body", [start.shape], body), start)
    return [ops.element(loop, 1 + k) for k in range(len(state))]


def build(opcode: str, shape: Shape, operands: Sequence[Instruction], **attributes: Any) -> Instruction:
    """An instruction whose other attributes have their defaults."""
    return Instruction(opcode, shape, operands, OPCODES[opcode].blank | attributes)


def part_of(opcode: str, z: Instruction) -> Instruction:
    """`real` or `imag`."""
    return Instruction(opcode, Shape(z.dtype.real, z.dims), [z])


def take(x: Instruction, dimension: int, positions: Instruction) -> Instruction:
    """Index one dimension by an array of positions, which clamp."""
    rank = len(positions.dims)
    dims = (*x.dims[:dimension], *positions.dims, *x.dims[dimension + 1 :])
    if x.size == 0:
        return ops.full(x.dtype, dims, 0)
    return build(
        "gather",
        Shape(x.dtype, dims),
        [x, positions],
        offset_dims=(*range(dimension), *range(dimension + rank, len(dims))),
        collapsed_slice_dims=(dimension,),
        start_index_map=(dimension,),
        index_vector_dim=rank,
        slice_sizes=tuple(1 if d == dimension else n for d, n in enumerate(x.dims)),
    )


def with_entry(
    module: Module,
    translated: Computation,
    inward: Callable[[Instruction], Instruction],
    outward: Callable[[Instruction, Shape], Instruction],
) -> Module:
    """`module` with its own signature around a translated entry. The two functions convert one array each way."""

    def leave(value: Instruction, shape: Shape) -> Instruction:
        if not shape.is_tuple:
            return outward(value, shape)
        return ops.make_tuple(leave(ops.element(value, k), part) for k, part in enumerate(shape.elements))

    entry = module.entry
    arguments = [ops.nest(parameter.shape, map(inward, ops.leaves(parameter))) for parameter in entry.parameters]
    root, effects = ops.inline(translated, arguments)
    return replace(
        module, entry=Computation(entry.name, entry.parameters, leave(root, entry.root.shape), tuple(effects))
    )
