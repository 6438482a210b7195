"""Finds the sections of a 64-bit little-endian ELF file."""

from __future__ import annotations

import mmap
import struct

Content = bytes | bytearray | mmap.mmap

_MAGIC = b"\x7fELF\x02\x01"
_SHARED_OBJECT = 3
_HEADER = struct.Struct("<16xH22xQ12xHH")  # type; where the section headers are, their count, and that of the names
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size


def is_shared_library(content: Content) -> bool:
    return bool(_HEADER.unpack_from(content)[0] == _SHARED_OBJECT)


def section(content: Content, name: str) -> slice:
    """Where its bytes lie. Raises ValueError if the file is not whole, or has no such section."""
    if content[: len(_MAGIC)] != _MAGIC:
        raise ValueError("it is not a 64-bit ELF file")
    try:
        _, table, count, names = _HEADER.unpack_from(content)
        sections = [_SECTION.unpack_from(content, table + k * _SECTION.size) for k in range(count)]
        names_start = sections[names][1]
    except (struct.error, IndexError, OverflowError):
        raise ValueError("it is cut short or damaged") from None
    wanted = name.encode() + b"\0"
    for name_offset, offset, size in sections:
        if content[names_start + name_offset : names_start + name_offset + len(wanted)] == wanted:
            return slice(offset, offset + size)
    raise ValueError("hlocc did not build it")
