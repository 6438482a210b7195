"""Diagnostics: every error that bad input raises, and where in the input it points."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Source:
    """HLO text and the name that messages call it by."""

    name: str
    text: str


class Span(NamedTuple):
    """The characters `start:end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def excerpt(self, reach: int = 70) -> str:
        """The line around the span, underlined."""
        text = self.source.text
        first = max(self.start - self.column + 1, self.start - reach)
        before = text[first : self.start]
        after = text[self.start : self.start + reach].split("\n")[0].rstrip("\r")
        underline = "^".ljust(min(self.end - self.start, len(after)), "~")
        shown = "".join(c if c.isprintable() else " " for c in before + after)
        return f"{shown}\n{' ' * len(before)}{underline}"


class Error(Exception):
    """Base of all that bad input raises."""

    def __init__(self, message: str, at: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.at, self.hint = message, at, hint

    def __str__(self) -> str:
        text = self.message
        if self.at:
            text = f"{self.at.source.name}:{self.at.line}:{self.at.column}: error: {text}\n{self.at.excerpt()}"
        return f"{text}\nhint: {self.hint}" if self.hint else text


class ParseError(Error):
    """The text is not HLO."""


class ShapeError(Error):
    """An instruction's operands, attributes and shape do not fit together."""


class UnsupportedError(Error):
    """Valid HLO that hlocc does not take."""


class MissingExtraError(UnsupportedError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(f"{purpose} needs the {extra} extra", hint=install_hint(extra))
        self.args = purpose, extra  # what pickle makes it from


class ArgumentError(Error):
    """A call's arguments do not fit the program's parameters."""


class OutOfMemoryError(Error, MemoryError):
    """A compile, or a call's results and temporaries, do not fit in memory."""


class OptionError(Error):
    """An unknown option, or a bad value for one."""


def install_hint(extra: str) -> str:
    return f"pip install 'hlocc[{extra}]'"
