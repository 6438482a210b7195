"""Finds the line of the user's Python that an instruction came from."""

from __future__ import annotations

import linecache
import re

from hlocc.errors import Error

_INSTRUCTION_NAME = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = ")


def point_at_python(error: Error, annotated: str) -> None:
    """Move an error from its place in HLO to that in Python, if `annotated`, the HLO with its metadata, has one."""
    if not error.at:
        return
    text = error.at.source.text
    name = _INSTRUCTION_NAME.match(text, text.rfind("\n", 0, error.at.start) + 1)
    frame = name and _frame_of(name[1], annotated)
    if not frame:
        return
    location = _field(_row(annotated, "StackFrames", frame), "file_location_id")
    place = _row(annotated, "FileLocations", location)
    path, line = _row(annotated, "FileNames", _field(place, "file_name_id")).strip('"'), _field(place, "line")
    code = linecache.getline(path, line).strip()
    error.message = f"{path}:{line}:{_field(place, 'column') + 1}: error: {error.message}" + (code and f"\n    {code}")
    error.at, error.args = None, (error.message,)


def _frame_of(name: str, annotated: str) -> int | None:
    """An instruction's stack frame. One in a function that JAX shares has none, and takes that of a call."""
    line = re.search(rf"%{re.escape(name)} = .*", annotated)
    while line:
        if frame := re.search(r"stack_frame_id=(\d+)", line[0]):
            return int(frame[1])
        start = annotated.rfind("\n%", 0, line.start()) + 1
        computation = annotated[start : annotated.index(" ", start)]
        line = (
            re.compile(rf"[={{ ]{re.escape(computation)}(?![\w.-]).*").search(annotated, line.end()) if start else None
        )
    return None


def _row(text: str, table: str, number: int) -> str:
    rows = text.partition(f"\n{table}\n")[2].split("\n", number)
    return rows[number - 1].partition(" ")[2]


def _field(row: str, name: str) -> int:
    return int(dict(re.findall(r"(\w+)=(\d+)", row))[name])
