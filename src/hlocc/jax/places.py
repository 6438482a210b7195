"""Finds the line of the user's Python that an instruction came from."""

from __future__ import annotations

import linecache
import re

from hlocc.errors import Error
from hlocc.hlo.frames import Frame, StackFrames

_INSTRUCTION_NAME = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = ")


def point_at_python(error: Error, annotated: str) -> None:
    """Move an error from its place in HLO to that in Python, if `annotated`, the HLO with its metadata, has one."""
    if not error.at:
        return
    text = error.at.source.text
    name = _INSTRUCTION_NAME.match(text, text.rfind("\n", 0, error.at.start) + 1)
    frame = _frame_of(name[1], annotated) if name else None
    if not frame:
        return
    code = linecache.getline(frame.file, frame.line).strip()
    error.message = f"{frame.file}:{frame.line}:{frame.column + 1}: error: {error.message}" + (code and f"\n    {code}")
    error.at, error.args = None, (error.message,)


def _frame_of(name: str, annotated: str) -> Frame | None:
    """An instruction's stack frame. One in a function that JAX shares has none, and takes that of a call."""
    tables = re.search(r"^FileNames$.*?^(?:%|ENTRY)", annotated, re.MULTILINE | re.DOTALL)
    frames = StackFrames(tables[0] if tables else "")
    line = re.search(rf"%{re.escape(name)} = .*", annotated)
    while line:
        if frame := frames.named_by(line[0].partition(" metadata=")[2]):
            return frame
        start = annotated.rfind("\n%", 0, line.start()) + 1
        computation = annotated[start : annotated.index(" ", start)]
        line = (
            re.compile(rf"[={{ ]{re.escape(computation)}(?![\w.-]).*").search(annotated, line.end()) if start else None
        )
    return None
