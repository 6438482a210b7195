"""Turns what the user gives, a program or the path to one, into HLO text."""

from __future__ import annotations

import io
import os
from typing import IO

from hlocc.errors import Error, ParseError, Source, UnsupportedError
from hlocc.hlo import foreign
from hlocc.hlo.limits import MAX_SOURCE_BYTES


def read(program: str | bytes | os.PathLike[str]) -> Source:
    """Read HLO text or, with the jax extra, StableHLO text or bytecode, a `jax.export` artefact or an HLO proto.

    Bytes are a file's content. A string is a path, unless it has several lines, or looks like code and names no file.
    """
    if isinstance(program, bytes | bytearray):
        return _from_bytes("<bytes>", bytes(program))
    if isinstance(program, str) and _is_code(program):
        return _from_text("<string>", program)
    if not isinstance(program, str | os.PathLike):
        raise Error(f"expected a program's text, its bytes or its path, not {type(program).__name__}")
    path = os.fspath(program)
    try:
        _check_size(path, os.path.getsize(path))
        with open(path, "rb") as file:
            data = _read_at_most(file, MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return _from_bytes(path, data)


def _read_at_most(file: IO[bytes], count: int) -> bytes:
    """A pipe does not tell its size, and may never end. `read(count)` would take that much memory at once."""
    content = io.BytesIO()
    while content.tell() < count and (piece := file.read(1 << 20)):
        content.write(piece)
    return content.getvalue()


def _is_code(string: str) -> bool:
    return "\n" in string or not string or (("{" in string or "HloModule " in string) and not os.path.exists(string))


def _check_size(name: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise UnsupportedError(f"{name} is larger than {MAX_SOURCE_BYTES:,} bytes")


def _from_bytes(name: str, data: bytes) -> Source:
    _check_size(name, len(data))
    if form := foreign.binary_format(data):
        return _converted(name, data, form)
    try:
        return _from_text(name, data.decode())
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name} is not UTF-8 text: line {line} holds the byte {data[error.start]:#04x}"
        raise ParseError(message, hint="save it as UTF-8") from None


def _from_text(name: str, text: str) -> Source:
    _check_size(name, len(text))
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    form = foreign.text_format(text)
    return _converted(name, text, form) if form else Source(name, text)


def _converted(name: str, content: str | bytes, form: foreign.Format) -> Source:
    # Line numbers in later errors are those of the HLO, not of the file.
    return Source(f"{name} (as HLO)", foreign.to_hlo_text(name, content, form))
