"""Parses HLO text into modules: the header, the stack-frame tables and the computations."""

from __future__ import annotations

import re
from collections.abc import Collection

from hlocc.errors import ParseError, ShapeError, Source, Span, UnsupportedError
from hlocc.hlo.graph import Alias, Computation, Instruction, Module
from hlocc.hlo.inference import same
from hlocc.hlo.instruction_parser import InstructionParser
from hlocc.hlo.limits import MAX_CALL_DEPTH, MAX_INSTRUCTIONS
from hlocc.hlo.opcodes import CALLERS, TRANSFERS, Attribute
from hlocc.hlo.scanner import STRING, Scanner, without_comments
from hlocc.hlo.shapes import Shape

_SEPARATOR = re.compile(r"// -----[ \t\r]*$", re.MULTILINE)
_HEADER = re.compile(r"\s*+HloModule\b")
_ENTRY = re.compile(r"ENTRY\s++(?![({])")
_TABLES = re.compile(
    rf"(?:\s*+(?:FileNames|FunctionNames|FileLocations|StackFrames)\b(?:\s*+\d++\s*+(?:{STRING}|\{{[^{{}}]*+\}}))*+)++"
)
_ALIASES = Attribute("input_output_alias", "aliasing")


def parse(source: Source) -> Module:
    """The one module that `source` holds."""
    text = without_comments(source)
    parts = _parts(source, text)
    if len(parts) > 1:
        at = Span(source, parts[0][1], parts[0][1] + len("// -----"))
        raise ParseError(f"expected one module, found {len(parts)}", at, "put each module in a file of its own")
    return _ModuleParser(source, text[: parts[0][1]], parts[0][0]).module()


def parse_all(source: Source) -> list[Module]:
    """The modules of `source`, which lines of `// -----` separate."""
    text = without_comments(source)
    return [_ModuleParser(source, text[:end], start).module() for start, end in _parts(source, text)]


def _parts(source: Source, text: str) -> list[tuple[int, int]]:
    """Where each module starts and ends."""
    cuts = [match.start() for match in _SEPARATOR.finditer(source.text) if text[match.start()] == " "]
    parts = [(start, end) for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True) if text[start:end].strip()]
    if not parts:
        raise ParseError("expected an HLO module, found no code", Span(source, 0, 0))
    return parts


class _ModuleParser(InstructionParser):
    def __init__(self, source: Source, text: str, position: int) -> None:
        super().__init__(source, text, position)
        self._extents: dict[Computation, tuple[int, int]] = {}

    def module(self) -> Module:
        name = None
        aliases: tuple[Alias, ...] = ()
        entry_layout = None
        annotations = {}
        if self.match(_HEADER):
            name = self.name("the module's name")
            self.accept(":")
            for key, value, _ in self.settings():
                if key == _ALIASES.name:
                    aliases = self.value(_ALIASES, value)
                elif key == "entry_computation_layout":
                    entry_layout = self._entry_layout(self.position - len(value))
                else:
                    annotations[key] = value
        tables = match[0].strip() if (match := self.match(_TABLES)) else ""
        entry = self._computations()
        return Module(name or entry.name, entry, aliases, entry_layout, annotations, tables)

    def _entry_layout(self, start: int) -> tuple[tuple[Shape, ...], Shape]:
        scanner = Scanner(self.source, self.text, start, self.shapes)
        scanner.expect("{")
        parameters = tuple(scanner.sequence("(", scanner.shape))
        scanner.expect("->")
        result = scanner.shape()
        scanner.expect("}")
        return parameters, result

    def _computations(self) -> Computation:
        """Read to the end, and return the entry: the computation so marked, or else the last."""
        entry = None
        while not (self.at_end() and self.computations):
            if _HEADER.match(self.text, self.position):
                raise self.expected("a computation", "a line of // ----- must separate modules")
            is_entry = self.match(_ENTRY)
            start = self.position
            name = self.name("a computation")
            at = self.span(start)
            if name in self.computations:
                raise ParseError(f"computation {name} is defined twice", at)
            if is_entry and entry:
                raise ParseError(f"a second ENTRY: {entry.name} is the first", at)
            last = self.computations[name] = self._computation(name, at)
            self._measure(last, self.scope.values(), at)
            entry = last if is_entry else entry
        return entry or last

    def _measure(self, computation: Computation, body: Collection[Instruction], at: Span) -> tuple[int, int]:
        """Note, and hold to the limits, how deep calls nest from here and how many instructions they stand for."""
        depth, size = 1, len(body)
        for callee in (callee for op in body if op.opcode in CALLERS for callee in op.called()):
            # Only the wrappers that `OP-start` stands for are not yet measured.
            callee_depth, callee_size = self._extents.get(callee) or self._measure(callee, callee.instructions, at)
            depth, size = max(depth, callee_depth + 1), size + callee_size
        if depth > MAX_CALL_DEPTH:
            raise UnsupportedError(f"calls nest more than {MAX_CALL_DEPTH} deep", at)
        if size > MAX_INSTRUCTIONS:
            raise UnsupportedError(
                f"this has more than {MAX_INSTRUCTIONS:,} instructions once its calls are inlined", at
            )
        self._extents[computation] = depth, size
        return depth, size

    def _computation(self, name: str, at: Span) -> Computation:
        result = self._signature() if self.at("(") else None
        self.expect("{")
        root = self.instructions()
        for key, _, start in self.settings():
            if key != "execution_thread":
                raise ParseError(f"a computation has no attribute {key}", self.span(start, start + len(key)))
        body = list(self.scope.values())
        if not body:
            raise ParseError(f"computation {name} is empty", at)
        effects = tuple(i for i in body if (i.opcode in CALLERS or i.opcode in TRANSFERS) and i.has_effect)
        root = root or body[-1]
        if result and not same(result, root.shape):
            raise ShapeError(f"this is {root.shape}, but the signature of {name} says {result}", root.span)
        return Computation(name, _parameters(body), root, effects)

    def _signature(self) -> Shape:
        """Returns the result's shape. As in XLA, the list of parameters need not match the body."""

        def parameter() -> Shape:
            self.name("a parameter's name")
            self.expect(":")
            return self.shape()

        self.sequence("(", parameter)
        self.expect("->")
        return self.shape()


def _parameters(body: list[Instruction]) -> tuple[Instruction, ...]:
    parameters = sorted((i for i in body if i.opcode == "parameter"), key=lambda parameter: parameter["number"])
    for number, parameter in enumerate(parameters):
        if parameter["number"] < number:
            raise ParseError(f"parameter number {number - 1} is used twice", parameter.span)
        if parameter["number"] > number:
            raise ParseError(f"there is a parameter {parameter['number']}, but no parameter {number}", parameter.span)
    return tuple(parameters)
