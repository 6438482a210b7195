"""Reads the stack-frame tables of a module, which say where in the user's source its instructions came from."""

from __future__ import annotations

import re
from typing import NamedTuple

_STRING = r'"(?:[^"\\]|\\.)*"'
_FIELD = re.compile(rf"(\w+)\s*=\s*({_STRING}|\d+)")
_TABLE_ITEM = re.compile(rf"([A-Z]\w+)|(\d+)\s*({_STRING}|\{{[^{{}}]*\}})")


class Frame(NamedTuple):
    file: str
    line: int
    column: int


class StackFrames:
    def __init__(self, tables: str) -> None:
        self._rows: dict[tuple[str, str | None], str] = {}  # by table and number
        table = ""
        for heading, number, row in _TABLE_ITEM.findall(tables):
            table = heading or table
            self._rows[table, number] = row

    def named_by(self, metadata: str) -> Frame | None:
        """The place in an instruction's `metadata`, which either holds it or refers to the tables."""
        fields = _fields(metadata)
        if "source_file" in fields:
            return Frame(_unquoted(fields["source_file"]), _number(fields, "source_line"), 0)
        frame = _fields(self._rows.get(("StackFrames", fields.get("stack_frame_id")), ""))
        location = _fields(self._rows.get(("FileLocations", frame.get("file_location_id")), ""))
        file = self._rows.get(("FileNames", location.get("file_name_id")))
        return Frame(_unquoted(file), _number(location, "line"), _number(location, "column")) if file else None


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(text))


def _number(fields: dict[str, str], name: str) -> int:
    digits = fields.get(name, "")[:18]
    return int(digits) if digits.isdecimal() else 0


def _unquoted(string: str) -> str:
    text = re.sub(r"\\([\\'\"])", r"\1", string.strip('"'))
    return "".join(character if character.isprintable() else "?" for character in text)
