"""A position in HLO text, and the pieces of grammar that every part of the parser shares: names, brackets, shapes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from hlocc.errors import Error, ParseError, Source, Span, UnsupportedError
from hlocc.hlo.dtypes import DTYPES, TOKEN
from hlocc.hlo.limits import MAX_TUPLE_DEPTH, check_array_limits
from hlocc.hlo.shapes import Dims, Layout, Shape, tuple_shape

T = TypeVar("T")

NAME = r"[A-Za-z_][\w.\-]*+"
STRING = r'"(?:[^"\\]++|\\[\s\S])*+"'

_SPACE = re.compile(r"\s*+")
_NAME = re.compile(rf"%?({NAME})")
_TOKEN = re.compile(r"%?[\w.\-]{1,40}|\S")
_UP_TO_COMMENT = re.compile(rf'(?:[^"/]++|{STRING}|/(?![/*]))*+(//[^\n]*+|/\*[\s\S]*?(?:\*/|\Z))')
_UP_TO_BRACKET = re.compile(rf'(?:[^"(){{}}\[\]]++|{STRING}|\[[\d,]*+\]|\{{[\d,]*+\}})*+')
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
# In `-> f32[8] {`, the brace opens a body and not a layout. What follows the brace tells them apart.
_ARRAY_SHAPE = re.compile(
    r"\s*+((?P<type>[a-z]\w*+)\s*+\[(?P<dims>[\w\s,<=?.\-]*+)(?P<closed>\])?"
    r"(?:\s*+\{(?P<order>[0-9,\s]*+)(?::(?P<extras>[^{}]*+))?\})?)"
)
_DIMENSION = re.compile(r"\s*+(?:<=\s*+)?[0-9]{1,30}+\s*+")
_TILES = re.compile(r"(?<![A-Z])T((?:\([0-9]{1,9}(?:,[0-9]{1,9})*\))+)")
_LAYOUT_SUFFIX = re.compile(r"(?:(?:[A-SU-Z#*]|SC)\([\w,:+~]*\))*")


def without_comments(source: Source) -> str:
    """The text with comments turned to spaces, so that positions hold and no pattern need know of them."""
    text = source.text
    if "//" not in text and "/*" not in text:
        return text
    pieces: list[str] = []
    position = 0
    while match := _UP_TO_COMMENT.match(text, position):
        start, end = match.span(1)
        if match[1].startswith("/*") and not match[1].endswith("*/", 2):
            raise ParseError("this comment is never closed", Span(source, start, start + 2))
        pieces += text[position:start], " " * (end - start)
        position = end
    return "".join([*pieces, text[position:]])


def suggestion(word: str, known: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(word[:100], list(known)[-1000:], n=1)
    return f"did you mean {close[0]}?" if close else None


class Scanner:
    """Reads `text`, which is the source's without its comments, from `position` on."""

    def __init__(self, source: Source, text: str, position: int, shapes: dict[str, Shape]) -> None:
        self.source = source
        self.text = text
        self.position = position
        self.shapes = shapes  # those read so far, by their text

    def span(self, start: int, end: int | None = None) -> Span:
        return Span(self.source, start, self.position if end is None else end)

    def expected(self, what: str, hint: str | None = None) -> ParseError:
        self.skip_space()
        if token := _TOKEN.match(self.text, self.position):
            return ParseError(f"expected {what}, found {token[0]!r}", self.span(*token.span()), hint)
        end = len(self.text.rstrip())
        return ParseError(f"expected {what}, found the end of the text", self.span(end, end), hint)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def skip_space(self) -> int:
        if self.text[self.position : self.position + 1].isspace():
            self.match(_SPACE)
        return self.position

    def at(self, symbol: str) -> bool:
        return self.text.startswith(symbol, self.skip_space())

    def at_end(self) -> bool:
        return self.skip_space() == len(self.text)

    def accept(self, symbol: str) -> bool:
        if found := self.at(symbol):
            self.position += len(symbol)
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.expected(repr(symbol))

    def name(self, what: str) -> str:
        self.skip_space()
        if match := self.match(_NAME):
            return match[1]
        raise self.expected(what)

    def sequence(self, opener: str, item: Callable[[], T]) -> list[T]:
        """Items between brackets, with commas between them."""
        closer = _CLOSERS[opener]
        self.expect(opener)
        items: list[T] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                raise self.expected(f"',' or {closer!r}")
            items.append(item())
        return items

    def skip_brackets(self) -> None:
        """Move from an opening bracket to just past the one that closes it."""
        opened: list[int] = []
        while True:
            symbol = self.text[self.position : self.position + 1]
            if symbol in _CLOSERS:
                opened.append(self.position)
            elif symbol == '"':
                raise ParseError("this string is never closed", self.span(self.position, self.position + 1))
            elif symbol != _CLOSERS[self.text[start := opened.pop()]]:
                raise ParseError(f"this {self.text[start]!r} is never closed", self.span(start, start + 1))
            self.position += 1
            if not opened:
                return
            self.match(_UP_TO_BRACKET)

    def at_shape(self) -> bool:
        return self.at("(") or _ARRAY_SHAPE.match(self.text, self.position) is not None

    def shape(self, depth: int = 0) -> Shape:
        if head := self.match(_ARRAY_SHAPE):
            if head[1] not in self.shapes:
                self.shapes[head[1]] = self._array_shape(head)
            return self.shapes[head[1]]
        if not self.at("("):
            raise self.expected("a shape such as f32[2,3]")
        if depth == MAX_TUPLE_DEPTH:
            raise UnsupportedError(f"tuples nest more than {depth} deep", self.span(self.position, self.position + 1))
        return tuple_shape(self.sequence("(", lambda: self.shape(depth + 1)))

    def _array_shape(self, head: re.Match[str]) -> Shape:
        dtype = DTYPES.get(head["type"])
        if dtype is None:
            at = self.span(*head.span("type"))
            raise ParseError(f"unknown element type {head['type']}", at, suggestion(head["type"], DTYPES))
        sizes = head["dims"].split(",") if head["dims"].strip() else []
        if not head["closed"] or not all(map(_DIMENSION.fullmatch, sizes)):
            raise self._bad_dimensions(head.start("dims"))
        dims = tuple([int(size.replace("<=", "").strip()) for size in sizes])
        dynamic = tuple([d for d, size in enumerate(sizes) if "<" in size])
        if dtype is TOKEN and dims:
            raise ParseError("a token has no dimensions", self.span(*head.span(1)))
        check_array_limits(dims, dynamic, self.span(*head.span(1)))
        return Shape(dtype, dims, None if head["order"] is None else self._layout(head, len(dims)), (), dynamic)

    def _bad_dimensions(self, start: int) -> Error:
        self.position = start
        while self.match(_DIMENSION):
            if not self.accept(","):
                return self.expected("',' or ']'")
        if self.at("?"):
            at = self.span(self.position, self.position + 1)
            return UnsupportedError("this dimension has no bound", at, "give it a size, or a bound such as <=128")
        return self.expected("a dimension's size")

    def _layout(self, head: re.Match[str], rank: int) -> Layout | None:
        at = self.span(head.start("order") - 1)
        order = head["order"].replace(",", " ").split()
        if sorted(order) != sorted(map(str, range(rank))):
            raise ParseError(f"a layout must list each of the shape's {rank} dimensions once", at)
        minor_to_major = tuple(map(int, order))
        if not head["extras"]:
            return None if minor_to_major == tuple(reversed(range(rank))) else Layout(minor_to_major)
        suffix = "".join(head["extras"].split())
        tiles: tuple[Dims, ...] = ()
        if tiling := _TILES.search(suffix):
            tiles = tuple(tuple(map(int, tile.split(","))) for tile in tiling[1][1:-1].split(")("))
            suffix = suffix.replace(tiling[0], "", 1)
        if not _LAYOUT_SUFFIX.fullmatch(suffix) or not all(map(all, tiles)):
            raise ParseError("expected tiles such as T(8,128), or properties such as E(4), after the colon", at)
        return Layout(minor_to_major, tiles, suffix)
