"""The table of rules, and the checks that rules share. Each check raises ShapeError."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from hlocc.errors import ShapeError, Span
from hlocc.hlo.attributes import WindowDimension
from hlocc.hlo.dtypes import DType
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.limits import MAX_ELEMENTS
from hlocc.hlo.opcodes import MANY, OPCODES
from hlocc.hlo.shapes import Dims, Shape, tuple_shape

Rule = Callable[[Instruction], Shape]

RULES: dict[str, Rule] = {}
NEEDS_STATED_SHAPE: set[str] = set()  # opcodes whose shape the text cannot leave out


def rule(opcodes: str, stated: bool = False) -> Callable[[Rule], Rule]:
    """Make a function the rule for `opcodes`. With `stated`, it reads the stated shape or needs verified operands."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(opcodes.split(), function))
        NEEDS_STATED_SHAPE.update(opcodes.split() if stated else ())
        return function

    return register


def infer(op: Instruction) -> Shape:
    """The shape that `op` must have, layouts and dynamic bounds aside."""
    row = OPCODES[op.opcode]
    fewest, most = row.arity
    if not fewest <= len(op.operands) <= most:
        count = f"{'at least ' if most == MANY else ''}{fewest} operand{'' if fewest == 1 else 's'}"
        raise fault(op, f"{op.opcode} takes {count}, not {len(op.operands)}")
    for operand in op.operands:
        if operand.dtype.kind not in row.kinds:
            kinds = ", ".join(sorted(row.kinds))
            raise fault(op, f"{op.opcode} does not take {operand.shape}", operand, f"it takes these kinds: {kinds}")
    return RULES[op.opcode](op)


def fault(op: Instruction, message: str, operand: Instruction | None = None, hint: str | None = None) -> ShapeError:
    """An error that points at `op`, or at where it names `operand`."""
    at = op.span
    if at is None:
        return ShapeError(f"{op.name}: {message}", None, hint)
    if operand:
        mentions = re.compile(rf"(?<![\w.\-]){re.escape(operand.name)}(?=\s*[,)])")
        if mention := mentions.search(at.source.text, at.start, at.end):
            at = Span(at.source, *mention.span())
    return ShapeError(message, at, hint)


def same(a: Shape, b: Shape) -> bool:
    """Whether shapes are equal, layouts and dynamic bounds aside."""
    if a.dtype is not b.dtype or a.dims != b.dims:
        return False
    return a.elements == b.elements or (len(a.elements) == len(b.elements) and all(map(same, a.elements, b.elements)))


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """The result of a variadic op."""
    return shapes[0] if len(shapes) == 1 else tuple_shape(shapes)


def without(dims: Dims, dropped: Iterable[int]) -> Dims:
    dropped = set(dropped)
    return tuple([size for d, size in enumerate(dims) if d not in dropped])


def with_size(dims: Dims, dimension: int, size: int) -> Dims:
    return (*dims[:dimension], size, *dims[dimension + 1 :])


def stated_array(op: Instruction) -> Shape:
    if op.dtype.kind in ("tuple", "token"):
        raise fault(op, f"{op.opcode} gives an array, not {op.shape}")
    return op.shape


def check_operand(op: Instruction, operand: Instruction, role: str, shape: Shape) -> None:
    if not same(operand.shape, shape):
        raise fault(op, f"the {role} of {op.opcode} must be {shape.without_layout()}, not {operand.shape}", operand)


def check_same_dims(op: Instruction, operands: Sequence[Instruction]) -> None:
    for operand in operands:
        if operand.dims != operands[0].dims:
            raise fault(op, f"operands of {op.opcode} differ: {operands[0].shape} and {operand.shape}", operand)


def check_dimensions(op: Instruction, what: str, dimensions: Dims, rank: int) -> None:
    """`dimensions` are distinct dimensions of an array of this rank."""
    for dimension in dimensions:
        if not 0 <= dimension < rank:
            raise fault(op, f"{what} of {op.opcode}: an array of rank {rank} has no dimension {dimension}")
    if len(dimensions) > 1 and len(set(dimensions)) < len(dimensions):
        raise fault(op, f"{what} of {op.opcode}: {list(dimensions)} names a dimension twice")


def check_count(op: Instruction, what: str, entries: Sequence[object], count: int) -> None:
    if len(entries) != count:
        raise fault(op, f"{what} of {op.opcode}: expected {count}, found {len(entries)}")


def only_dimension(op: Instruction, rank: int) -> int:
    """The one entry of `dimensions`."""
    dimensions: Dims = op["dimensions"]
    check_count(op, "entries in dimensions", dimensions, 1)
    check_dimensions(op, "dimensions", dimensions, rank)
    return dimensions[0]


def check_callee(
    op: Instruction, callee: Computation, arguments: Sequence[Shape], result: Shape | None = None
) -> Shape:
    """`callee` takes `arguments` and, if `result` is given, gives it. Returns what it gives."""
    if len(callee.parameters) != len(arguments):
        counts = f"{len(arguments)} arguments to {callee.name}, which takes {len(callee.parameters)}"
        raise fault(op, f"{op.opcode} passes {counts}")
    for number, (parameter, argument) in enumerate(zip(callee.parameters, arguments, strict=True)):
        if not same(parameter.shape, argument):
            raise fault(
                op, f"{op.opcode} passes {argument} to parameter {number} of {callee.name}, a {parameter.shape}"
            )
    if result and not same(callee.root.shape, result):
        raise fault(op, f"{op.opcode} needs {callee.name} to give {result}, not {callee.root.shape}")
    return callee.root.shape


def check_combiner(op: Instruction, callee: Computation, dtypes: Iterable[DType]) -> None:
    """`callee` takes two scalars of each type, all the first ones first, and gives one of each."""
    scalars = [Shape(dtype) for dtype in dtypes]
    check_callee(op, callee, scalars * 2, one_or_tuple(scalars))


def window_positions(op: Instruction, sizes: Dims) -> Dims:
    """How many places `op`'s window takes along each of these dimensions."""
    window: tuple[WindowDimension, ...] = op["window"]
    check_count(op, "window dimensions", window, len(sizes))
    counts = []
    for size, w in zip(sizes, window, strict=True):
        if min(w.size, w.stride, w.base_dilation, w.window_dilation) < 1:
            raise fault(op, "a window's size, stride and dilations must be positive")
        dilated = max((size - 1) * w.base_dilation + 1, 0)
        reach = (w.size - 1) * w.window_dilation + 1
        if max(dilated, reach, w.stride, abs(w.low), abs(w.high)) > MAX_ELEMENTS:
            raise fault(op, f"the window spans more than {MAX_ELEMENTS:,} elements")
        counts.append(max((dilated + w.low + w.high - reach) // w.stride + 1, 0))
    return tuple(counts)
