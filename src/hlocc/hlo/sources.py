"""Turns what the user gives, text or a path, into a Source."""

from __future__ import annotations

import os

from hlocc.errors import Error, ParseError, Source, UnsupportedError
from hlocc.hlo.limits import MAX_SOURCE_BYTES


def read(text_or_path: str | os.PathLike[str]) -> Source:
    """A string with a line break or a brace in it is a program's text, unless a file has that name."""
    if isinstance(text_or_path, str) and _is_text(text_or_path):
        return _text_source("<string>", text_or_path)
    path = os.fspath(text_or_path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    try:
        return _text_source(path, data.decode())
    except UnicodeDecodeError as error:
        raise ParseError(f"{path} is not UTF-8 text: byte {error.start} is {data[error.start]:#04x}") from None


def _is_text(string: str) -> bool:
    return "\n" in string or not string or (("{" in string or "HloModule " in string) and not os.path.exists(string))


def _text_source(name: str, text: str) -> Source:
    if len(text) > MAX_SOURCE_BYTES:
        raise UnsupportedError(f"{name} is larger than {MAX_SOURCE_BYTES:,} bytes")
    return Source(name, text.removeprefix("\ufeff").replace("\r\n", "\n"))
