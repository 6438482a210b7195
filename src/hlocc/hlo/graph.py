"""The graph: instructions, computations and modules.

Instructions never change once made, and belong to whichever computations reach them. A pass builds new ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from hlocc.errors import Span
from hlocc.hlo.dtypes import TOKEN
from hlocc.hlo.opcodes import TRANSFERS
from hlocc.hlo.shapes import Dims, Shape, tuple_shape


class Origin(NamedTuple):
    """What the text said about an instruction that does not bear on its value."""

    name: str
    span: Span | None = None
    annotations: tuple[tuple[str, str], ...] = ()  # metadata, sharding and the like, as written


class Instruction:
    """One operation. `instruction["dimensions"]` reads an attribute.

    Attributes go by their names in HLO text, and hold ints, bools, strings, tuples of ints, computations or the
    classes of `attributes.py`. Those that the text may leave out are present, with their defaults. A parameter has
    `number`; a constant has `literal`, which is None where the text says `{...}`.
    """

    __slots__ = ("attributes", "dims", "dtype", "opcode", "operands", "origin", "shape")

    def __init__(
        self,
        opcode: str,
        shape: Shape,
        operands: Sequence[Instruction] = (),
        attributes: Mapping[str, Any] | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.opcode = opcode
        self.shape = shape
        self.dtype = shape.dtype
        self.dims = shape.dims
        self.operands = tuple(operands)
        self.attributes = attributes or {}
        self.origin = origin

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __repr__(self) -> str:
        return f"<{self.name} = {self.shape} {self.opcode}>"

    @property
    def name(self) -> str:
        """A name for messages. The printer makes names unique."""
        return self.origin.name if self.origin else self.opcode

    @property
    def span(self) -> Span | None:
        return self.origin.span if self.origin else None

    @property
    def size(self) -> int:
        return self.shape.size

    def with_operands(self, operands: Sequence[Instruction]) -> Instruction:
        return Instruction(self.opcode, self.shape, operands, self.attributes, self.origin)

    def with_attributes(self, **changes: Any) -> Instruction:
        return Instruction(self.opcode, self.shape, self.operands, {**self.attributes, **changes}, self.origin)

    def called(self) -> Iterator[Computation]:
        """The computations that the attributes name."""
        for value in self.attributes.values():
            if isinstance(value, Computation):
                yield value
            elif type(value) is tuple and value and isinstance(value[0], Computation):
                yield from value

    @property
    def has_effect(self) -> bool:
        """Whether it must run, once, even if nothing reads its result."""
        if not self.attributes:
            return False
        if self.opcode in TRANSFERS or self.attributes.get("custom_call_has_side_effect"):
            return True
        if self.opcode == "custom-call" and any(leaf.dtype is TOKEN for leaf in self.shape.leaves()):
            return True
        return any(c.effects for c in self.called())


def post_order(roots: Iterable[Instruction], known: Iterable[Instruction] = ()) -> list[Instruction]:
    """All that `roots` reach, operands first. The walk stops at `known`."""
    order: list[Instruction] = []
    seen = set(known)
    stack: list[tuple[Instruction | None, Iterator[Instruction]]] = [(None, iter(roots))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen:
                seen.add(operand)
                stack.append((operand, iter(operand.operands)))
                break
        else:
            if finished := stack.pop()[0]:
                order.append(finished)
    return order


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    """A function. Whatever neither the root nor an effect reaches is dead, and is no part of it."""

    name: str
    parameters: tuple[Instruction, ...]  # by number
    root: Instruction
    effects: tuple[Instruction, ...] = ()  # the instructions for which `has_effect` holds, in the order they run

    def __repr__(self) -> str:
        return f"<computation {self.name}>"

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Parameters, then the rest with operands first."""
        return post_order([*self.parameters, *self.effects, self.root])


class Alias(NamedTuple):
    """One entry of `input_output_alias`: a result that may reuse a parameter's memory. Paths lead into tuples."""

    output: Dims
    parameter: int
    parameter_path: Dims = ()
    must: bool = False


def aliased_leaves(aliases: Iterable[Alias], output: Shape, inputs: Shape) -> Iterator[tuple[int, int]]:
    """Each leaf of `output` that has an alias, and its leaf in the tuple of `inputs`, by number."""
    for alias in aliases:
        source = alias.parameter, *alias.parameter_path
        yield from zip(_leaf_numbers(output, alias.output), _leaf_numbers(inputs, source), strict=True)


def _leaf_numbers(shape: Shape, path: Dims) -> range:
    """The places, among all the leaves of a shape, of those under `path`."""
    first = 0
    for step in path:
        first += len(list(tuple_shape(shape.elements[:step]).leaves()))
        shape = shape.elements[step]
    return range(first, first + len(list(shape.leaves())))


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    entry: Computation
    aliases: tuple[Alias, ...] = ()
    entry_layout: tuple[tuple[Shape, ...], Shape] | None = None  # entry_computation_layout: parameters, result
    annotations: Mapping[str, str] = field(default_factory=dict)  # the header's other attributes, as written
    tables: str = ""  # the stack-frame tables, as written

    def computations(self) -> list[Computation]:
        """All that the entry reaches, callees first."""
        order: dict[Computation, None] = {}

        def visit(computation: Computation) -> None:
            if computation not in order:
                for instruction in computation.instructions:
                    for callee in instruction.called():
                        visit(callee)
                order[computation] = None

        visit(self.entry)
        return list(order)
