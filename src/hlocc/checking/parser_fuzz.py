"""Fuzzes the front end: any text must give an `Error`, or a module that prints and reads back as the same graph."""

from __future__ import annotations

import random
import re
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hlocc import hlo
from hlocc.errors import Error, Source
from hlocc.hlo.dtypes import DTYPES
from hlocc.hlo.graph import Computation, Module
from hlocc.hlo.opcodes import OPCODES

_NUMBERS = ["0", "1", "2", "3", "-1", "64", "65", str(2**31), str(2**63 - 1), str(2**64), "9" * 5000, "1e999", ""]
_FRAGMENTS = [
    *'{}()[]",=%:<?-_x/\\\n\0\u0663\u00b2\ud800',
    *("ROOT ", "ENTRY ", "HloModule ", "/*", "//", "// -----\n", "{...}", "<=", "->", "-start", "-done", "()", "{}"),
    *("nan(0x1)", "-inf", ":T(2,2)", ":E(4)", "token[]", "(" * 2000, "{" * 2000),
]
_PIECES = [
    re.compile(pattern)
    for pattern in (
        r"-?\d+",
        r"\b\w+(?=\[)",  # an element type
        r"\[[\d,]*\](?:\{[\d,]*\})?",  # dimensions
        r"\b\w+\[[\d,]*\](?:\{[\d,]*\})?",  # a shape
        r"(?<![\w\-])[\w\-]+(?=\()",  # an opcode
        r"(?<=[( =])[\w.%\-]+(?=[,)\n])",  # an operand, or a value of one word
        r"(?<==)\{[^{}]*\}",  # a value in braces
        r", \w+=(?:\{[^{}]*\}|[^\s,]+)",  # an attribute
        r"(?m)^.*\n",
    )
]


@dataclass
class FuzzReport:
    accepted: int = 0
    refused: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)  # the text, and its traceback


def fuzz_parser(seconds: float, seed: int, texts: Sequence[str], cases: int | None = None) -> FuzzReport:
    """Try mutations of `texts` until `seconds` have passed, `cases` have been tried or ten have failed."""
    generator, report, deadline = random.Random(seed), FuzzReport(), time.monotonic() + seconds
    while time.monotonic() < deadline and report.accepted + report.refused != cases and len(report.failures) < 10:
        text = generator.choice(texts)
        for _ in range(generator.choice((1, 1, 1, 2, 3, 6))):
            text = mutate(text, generator.choice(texts), generator)
        try:
            if _is_accepted(text):
                report.accepted += 1
            else:
                report.refused += 1
        except Exception:
            report.failures.append((text, traceback.format_exc()))
    return report


def mutate(text: str, donor: str, generator: random.Random) -> str:
    """Change one thing. Mostly a piece gives way to another of its kind, so as to reach the verifier."""
    piece = generator.choice(_PIECES)
    places = [match.span() for match in piece.finditer(text)]
    if not places or generator.random() < 0.15:
        start = generator.randint(0, len(text))
        end = start + generator.choice((0, 0, 1, 1, 5, len(text)))
        return text[:start] + generator.choice(["", *_FRAGMENTS]) + text[end:]
    start, end = generator.choice(places)
    old = text[start:end]
    vocabulary = list(OPCODES) if old in OPCODES else list(DTYPES) if old in DTYPES else _NUMBERS
    candidates = generator.choice((piece.findall(text), piece.findall(donor), vocabulary, ["", old * 2]))
    new: str = generator.choice(candidates or [""])
    return text.replace(old, new) if generator.random() < 0.3 else text[:start] + new + text[end:]


def _is_accepted(text: str) -> bool:
    try:
        modules = hlo.parse_all(Source("mutant", text))
        for module in modules:
            hlo.verify(module)
    except Error as error:
        if error.at is None or "error:" not in str(error):
            raise AssertionError("the error has no place") from error
        return False
    for module in modules:
        check_round_trip(module)
    return True


def check_round_trip(module: Module) -> None:
    """Raise unless the module's text reads back as the same graph."""
    again = hlo.parse(Source("printed", hlo.to_text(module)))
    hlo.verify(again)
    if _structure(again) != _structure(module):
        raise AssertionError(f"module {module.name} changed when printed and read back")


def _structure(module: Module) -> list[object]:
    """All that bears on a module's meaning, with numbers in place of names."""
    numbers: dict[object, int] = {}

    def plain(value: Any) -> object:
        if isinstance(value, Computation):
            return numbers[value]
        return tuple(map(plain, value)) if type(value) is tuple else repr(value) if type(value) is float else value

    structure: list[object] = [module.aliases, module.entry_layout]
    for computation in module.computations():
        for op in computation.instructions:
            numbers[op] = len(structure)
            attributes = {key: plain(value) for key, value in op.attributes.items()}
            structure.append((op.opcode, op.shape, [numbers[operand] for operand in op.operands], attributes))
        numbers[computation] = len(structure)
        structure.append([numbers[op] for op in (*computation.parameters, *computation.effects, computation.root)])
    return structure
