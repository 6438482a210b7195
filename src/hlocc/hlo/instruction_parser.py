"""Parses instructions: `ROOT name = shape opcode(operands), key=value, ...`.

One pattern cuts an instruction into pieces. Shapes, literals and settings recur, so each distinct text is
read once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from hlocc.errors import ParseError, ShapeError, Source, Span
from hlocc.hlo import ops
from hlocc.hlo.attribute_text import CODECS
from hlocc.hlo.attributes import Literal
from hlocc.hlo.dtypes import TOKEN
from hlocc.hlo.graph import Computation, Instruction, Origin
from hlocc.hlo.inference import NEEDS_STATED_SHAPE, infer, same
from hlocc.hlo.limits import check_limits
from hlocc.hlo.literal_text import read_array
from hlocc.hlo.opcodes import OPCODES, Attribute, Opcode
from hlocc.hlo.scanner import NAME, STRING, Scanner, suggestion
from hlocc.hlo.shapes import Shape

# In a shape, every lower-case word is followed by `[`. That finds its end without counting brackets.
_SHAPE = r"(?:[^a-z=%\"]++|(?<=[<(:])[a-z=]\w*+(?!\s*+\[)|[a-z]\w*+\s*+\[)*+"
_FLAT_VALUE = rf'(?:[^\s,"(){{}}\[\]]++|{STRING}|\{{(?:[^"(){{}}]++|{STRING})*+\}})*+'
# The last two groups are absent when brackets nest, inside the parentheses or among the settings.
_INSTRUCTION = re.compile(
    rf"\s*+(?P<root>ROOT\s++)?%?(?P<name>{NAME})\s*+=\s*+(?P<shape>{_SHAPE})(?P<opcode>[a-z][a-z0-9\-]*+)\s*+"
    rf'\((?P<inside>[^()]*+)(?:(?P<closed>\))(?:(?P<settings>(?:, {NAME}={_FLAT_VALUE})*+)(?!\s*+[,({{\["]))?)?'
)
_ATTRIBUTE = re.compile(rf"\s*+,\s*+({NAME})\s*+=\s*+({_FLAT_VALUE})(?=\s*+([,({{\[\"])?)")
_DEVICE_IDS = re.compile(r"\s*+,\s*+device_ids\s*+=")  # part of a mesh in replica_groups
_COMMA = re.compile(r"\s*+,")
_MORE_VALUE = re.compile(_FLAT_VALUE)
_UP_TO_DELIMITER = re.compile(r"(?:[^,()]++|(?<=nan)\(\w++\))*+")
_ASYNC_SUGAR = re.compile(r"(.+)-(start|update|done)")
_BRANCHES = {name: Attribute(name, "computation") for name in ("true_computation", "false_computation")}
_UNSTATED = Shape(TOKEN)

Annotations = tuple[tuple[str, str], ...]


class InstructionParser(Scanner):
    def __init__(self, source: Source, text: str, position: int) -> None:
        super().__init__(source, text, position, {})
        self.computations: dict[str, Computation] = {}
        self.scope: dict[str, Instruction] = {}  # the instructions of the computation being read
        self._settings: dict[tuple[str, str], tuple[dict[str, Any], Annotations]] = {}
        self._literals: dict[tuple[Shape, str], Literal] = {}
        self._values: dict[tuple[Attribute, str], Any] = {}

    def instructions(self) -> Instruction | None:
        """Read a computation's body into `scope`, up to and including its `}`. Returns the one marked ROOT."""
        text, source, shapes, known_settings = self.text, self.source, self.shapes, self._settings
        scope = self.scope = {}
        root = None
        while head := _INSTRUCTION.match(text, self.position):
            is_root, name, shape_text, opcode, inside, closed, settings = head.groups()
            if name in scope:
                raise ParseError(f"{name} is defined twice", self.span(*head.span("name")))
            shape = shapes.get(shape_text) or self._new_shape(head)
            if closed:
                end = head.end("closed")
            else:
                self.position = head.start("inside") - 1
                self.skip_brackets()
                end, inside = self.position, text[head.start("inside") : self.position - 1]

            if known := known_settings.get((opcode, settings)):
                self.position = head.end()
            else:
                self.position = end
                known = self._attributes(head)
                if settings is not None and self.position == head.end():
                    known_settings[opcode, settings] = known
            attributes, annotations = known

            operands: Sequence[Instruction] = ()
            if opcode == "parameter":
                attributes = {"number": self._parameter_number(inside, head.start("inside"))}
            elif opcode == "constant":
                opcode, operands, attributes = self._constant(shape, inside, head.start("inside"))
            else:
                try:
                    operands = [scope[word.strip("% \t\r\n")] for word in inside.split(",")]
                except KeyError:  # there are none, or they carry shapes, or one is wrong
                    operands = self._within(head.start("inside") - 1).operands()

            origin = Origin(name, Span(source, head.start("name"), end), annotations)
            if shape is _UNSTATED:
                shape = _inferred_shape(opcode, operands, attributes, origin)
            instruction = Instruction(opcode, shape, operands, attributes, origin)
            scope[name] = instruction = instruction if opcode in OPCODES else _unsugar(instruction, self._row(head))
            if is_root:
                if root:
                    raise ParseError(f"a second ROOT: {root.name} is the first", self.span(*head.span("name")))
                root = instruction
        if not self.accept("}"):
            raise self._bad_instruction()
        return root

    def _within(self, position: int) -> _Pieces:
        return _Pieces(self, position)

    def _bad_instruction(self) -> ParseError:
        """Take an instruction's head piece by piece, to say which piece is wrong."""
        if self.name("an instruction or '}'") == "ROOT" and not self.at("="):
            self.name("an instruction's name")
        self.expect("=")
        self.shape()
        start = self.skip_space()
        if self.name("an opcode") in OPCODES and not self.at("("):
            return self.expected("'('")
        self.position = start
        return self.expected("an opcode")

    def _new_shape(self, head: re.Match[str]) -> Shape:
        if not head["shape"] and self._row(head).name == head["opcode"] and head["opcode"] not in NEEDS_STATED_SHAPE:
            return _UNSTATED
        self.position = head.start("shape")
        shape = self.shapes[head["shape"]] = self.shape()
        if self.skip_space() != head.start("opcode"):
            raise self.expected("an opcode")
        return shape

    def _row(self, head: re.Match[str]) -> Opcode:
        """The row that gives an instruction's attributes. For `OP-start`, it is that of OP."""
        opcode = head["opcode"]
        if opcode in OPCODES:
            return OPCODES[opcode]
        sugar = _ASYNC_SUGAR.fullmatch(opcode)
        if not sugar or sugar[1] not in OPCODES or sugar[1] in ("parameter", "constant"):
            raise ParseError(f"unknown opcode {opcode}", self.span(*head.span("opcode")), suggestion(opcode, OPCODES))
        return OPCODES[sugar[1] if sugar[2] == "start" else f"async-{sugar[2]}"]

    def _parameter_number(self, text: str, start: int) -> int:
        if not (text.isascii() and text.strip().isdigit() and len(text.strip()) < 10):
            raise self._within(start).expected("the parameter's number")
        return int(text)

    def _constant(self, shape: Shape, text: str, start: int) -> tuple[str, Sequence[Instruction], dict[str, Any]]:
        if literal := self._literals.get((shape, text)):
            return "constant", (), {"literal": literal}
        if shape.is_tuple:
            pieces = self._within(start)
            elements = pieces.constant(shape).operands
            pieces.expect(")")
            return "tuple", elements, {}
        if shape.dims and text.strip() == "0":  # XLA sets the first element to a lone value, and the others to zero
            return "broadcast", (ops.full(shape.dtype, (), 0),), {"dimensions": ()}
        literal = _literal(shape, text, self.span(start, start + len(text)))
        if literal:
            self._literals[shape, text] = literal
        return "constant", (), {"literal": literal}

    def settings(self) -> Iterator[tuple[str, str, int]]:
        """Each `, key=value` from here on: its key, its value's text, and where the key starts."""
        following = ","
        while following == "," and (match := _ATTRIBUTE.match(self.text, self.position)):
            self.position = match.end()
            key, value, following = match.groups()
            if following and following != ",":
                value, following = self._nested_value(match.start(2)), ","
                if key == "replica_groups" and self.match(_DEVICE_IDS):
                    value = self._nested_value(match.start(2))
            if not value:
                raise self.expected(f"a value for {key}")
            yield key, value, match.start(1)
        if following == "," and _COMMA.match(self.text, self.position):
            self.expect(",")
            self.name("an attribute")
            raise self.expected("'='")

    def _nested_value(self, start: int) -> str:
        end = self.position
        while self.text.startswith(("(", "[", "{", '"'), self.skip_space()):
            self.skip_brackets()
            self.match(_MORE_VALUE)
            end = self.position
        self.position = end
        return self.text[start:end]

    def _attributes(self, head: re.Match[str]) -> tuple[dict[str, Any], Annotations]:
        row = self._row(head)
        given: dict[str, Any] = {}
        annotations: Annotations = ()
        for key, text, start in self.settings():
            attribute = row.attributes.get(key)
            if attribute is None:
                if key in row.annotations or key == "async_execution_thread":
                    annotations += ((key, text),)
                    continue
                if row.name != "conditional" or key not in _BRANCHES:
                    hint = suggestion(key, [*row.attributes, *row.annotations])
                    raise ParseError(f"{row.name} has no attribute {key}", self.span(start, start + len(key)), hint)
                attribute = _BRANCHES[key]
            if key in given:
                raise ParseError(f"{key} is given twice", self.span(start, start + len(key)))
            value = self._values.get((attribute, text))
            if value is None:
                value = self._values[attribute, text] = self.value(attribute, text)
            given[key] = value
        if row.name == "conditional" and given.keys() == _BRANCHES.keys():
            given = {"branch_computations": tuple(given[key] for key in _BRANCHES)}
        # In the row's order, so that equal attributes list their values alike.
        attributes = {**row.blank, **given}
        if len(attributes) != len(row.attributes) or not given.keys() >= row.required:
            missing = " and ".join(sorted(row.required - given.keys())) or "its branches given in one way"
            raise ParseError(f"{row.name} needs {missing}", self.span(*head.span("opcode")))
        return attributes, annotations

    def value(self, attribute: Attribute, text: str) -> Any:
        """The value of the setting that has just been read."""
        start = self.position - len(text)
        if attribute.kind in CODECS:
            codec = CODECS[attribute.kind]
            expected = f"one of {', '.join(attribute.choices)}" if attribute.choices else codec.expected
            try:
                if attribute.choices:
                    return attribute.choices[[word.lower() for word in attribute.choices].index(text.lower())]
                return codec.read(text)
            except ValueError:
                raise ParseError(f"expected {expected} for {attribute.name}", self.span(start)) from None
        pieces = self._within(start)
        value: object
        if attribute.kind == "computation":
            value = pieces.callee()
        else:
            value = tuple(pieces.sequence("{", pieces.shape if attribute.kind == "shapes" else pieces.callee))
        if pieces.position < self.position:
            raise pieces.expected(f"the end of {attribute.name}")
        return value


class _Pieces(Scanner):
    """Reads inside a piece of an instruction, and leaves the parser's position alone."""

    def __init__(self, parser: InstructionParser, position: int) -> None:
        super().__init__(parser.source, parser.text, position, parser.shapes)
        self.parser = parser

    def operands(self) -> list[Instruction]:
        return self.sequence("(", self._operand)

    def _operand(self) -> Instruction:
        stated = self.shape() if self.at_shape() else None
        start = self.skip_space()
        name = self.name("an operand")
        operand = self.parser.scope.get(name)
        if operand is None:
            hint = suggestion(name, self.parser.scope)
            raise ParseError(f"{name} is not defined earlier in this computation", self.span(start), hint)
        if stated and not same(stated, operand.shape):
            raise ShapeError(f"{name} is {operand.shape}, not {stated}", self.span(start))
        return operand

    def callee(self) -> Computation:
        start = self.skip_space()
        name = self.name("a computation's name")
        if name not in self.parser.computations:
            hint = suggestion(name, self.parser.computations)
            raise ParseError(f"no computation named {name} is defined before this one", self.span(start), hint)
        return self.parser.computations[name]

    def constant(self, shape: Shape) -> Instruction:
        """A tuple's literal, or one of its elements, as a tuple of constants."""
        if self.accept("{...}"):
            leaves = (Instruction("constant", leaf, (), {"literal": None}) for leaf in shape.leaves())
            return ops.nest(shape, leaves)
        if shape.is_tuple:
            self.expect("(")
            elements: list[Instruction] = []
            for element in shape.elements:
                if elements:
                    self.expect(",")
                elements.append(self.constant(element))
            self.expect(")")
            return ops.make_tuple(elements)
        if not self.at("(") and self.at_shape():
            self.shape()
        start = self.skip_space()
        if self.at("{") or self.at("("):
            self.skip_brackets()
        else:
            self.match(_UP_TO_DELIMITER)
        literal = _literal(shape, self.text[start : self.position], self.span(start))
        return Instruction("constant", shape, (), {"literal": literal})


def _literal(shape: Shape, text: str, at: Span) -> Literal | None:
    if shape.dtype is TOKEN:
        raise ParseError("a token cannot be a constant", at, "make one with after-all()")
    if "..." in text and "".join(text.split()) == "{...}":
        return None
    try:
        return Literal(read_array(text, shape))
    except ValueError as error:
        raise ParseError(f"bad {shape} constant: {error}", at) from None


def _inferred_shape(opcode: str, operands: Sequence[Instruction], attributes: dict[str, Any], origin: Origin) -> Shape:
    """The shape of an instruction that states none. A contraction then gives its first operand's type."""
    guess = Shape(operands[0].dtype) if operands else _UNSTATED
    shape = infer(Instruction(opcode, guess, operands, attributes, origin))
    check_limits(shape, origin.span)
    return shape


def _unsugar(sugared: Instruction, row: Opcode) -> Instruction:
    """`OP-start` is short for an async-start that calls a computation of one OP; likewise the other two steps."""
    if not sugared.opcode.endswith("-start"):
        return Instruction(row.name, sugared.shape, sugared.operands, None, sugared.origin)
    if len(sugared.shape.elements) < 2:
        raise ShapeError(f"{sugared.opcode} gives a tuple of its operands and its result", sugared.span)
    result, origin = sugared.shape.elements[1], Origin(row.name, sugared.span)
    wrapped = ops.computation(
        f"async_{sugared.name}",
        (operand.shape for operand in sugared.operands),
        lambda *parameters: Instruction(row.name, result, parameters, sugared.attributes, origin),
    )
    return Instruction("async-start", sugared.shape, sugared.operands, {"calls": wrapped}, sugared.origin)
