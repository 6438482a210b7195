"""Where an instruction came from: the user's source line if the HLO records one, or else its line in the HLO."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterable

from hlocc.errors import Source
from hlocc.hlo.graph import Instruction, Module

_STRING = r'"(?:[^"\\]|\\.)*"'
_FIELD = re.compile(rf"(\w+)\s*=\s*({_STRING}|\d+)")
_TABLE_ITEM = re.compile(rf"([A-Z]\w+)|(\d+)\s*({_STRING}|\{{[^{{}}]*\}})")


class Places:
    def __init__(self, module: Module) -> None:
        self._rows: dict[tuple[str, str | None], str] = {}  # of the stack-frame tables, by table and number
        self._line_ends: dict[Source, list[int]] = {}
        table = ""
        for heading, number, row in _TABLE_ITEM.findall(module.tables):
            table = heading or table
            self._rows[table, number] = row

    def of(self, instructions: Iterable[Instruction]) -> list[str]:
        """Their distinct places. Lines of the user's source go by how many instructions each has."""
        instructions = list(instructions)
        if lines := Counter(filter(None, map(self._source_line, instructions))):
            return [line for line, _ in lines.most_common()]
        return list(dict.fromkeys(filter(None, map(self._hlo_line, instructions))))

    def _source_line(self, instruction: Instruction) -> str | None:
        annotations = dict(instruction.origin.annotations) if instruction.origin else {}
        metadata = _fields(annotations.get("metadata", ""))
        if "source_file" in metadata:
            return f"{_unquoted(metadata['source_file'])}:{metadata.get('source_line', 0)}"
        frame = _fields(self._rows.get(("StackFrames", metadata.get("stack_frame_id")), ""))
        location = _fields(self._rows.get(("FileLocations", frame.get("file_location_id")), ""))
        file = self._rows.get(("FileNames", location.get("file_name_id")))
        return file and f"{_unquoted(file)}:{location.get('line', 0)}"

    def _hlo_line(self, instruction: Instruction) -> str | None:
        if not (span := instruction.span):
            return None
        if span.source not in self._line_ends:  # `span.line` would count from the top each time
            self._line_ends[span.source] = [match.start() for match in re.finditer("\n", span.source.text)]
        return f"{span.source.name}:{bisect.bisect_left(self._line_ends[span.source], span.start) + 1}"


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(text))


def _unquoted(string: str) -> str:
    text = re.sub(r"\\([\\'\"])", r"\1", string.strip('"'))
    return "".join(character if character.isprintable() else "?" for character in text)
