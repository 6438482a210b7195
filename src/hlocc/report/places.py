"""Where an instruction came from: the user's source line if the HLO records one, or else its line in the HLO."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterable

from hlocc.errors import Source
from hlocc.hlo.frames import StackFrames
from hlocc.hlo.graph import Instruction, Module


class Places:
    def __init__(self, module: Module) -> None:
        self._frames = StackFrames(module.tables)
        self._line_ends: dict[Source, list[int]] = {}

    def of(self, instructions: Iterable[Instruction]) -> list[str]:
        """Their distinct places. Lines of the user's source go by how many instructions each has."""
        instructions = list(instructions)
        if lines := Counter(filter(None, map(self._source_line, instructions))):
            return [line for line, _ in lines.most_common()]
        return list(dict.fromkeys(filter(None, map(self._hlo_line, instructions))))

    def _source_line(self, instruction: Instruction) -> str | None:
        annotations = dict(instruction.origin.annotations) if instruction.origin else {}
        frame = self._frames.named_by(annotations.get("metadata", ""))
        return f"{frame.file}:{frame.line}" if frame else None

    def _hlo_line(self, instruction: Instruction) -> str | None:
        if not (span := instruction.span):
            return None
        if span.source not in self._line_ends:  # `span.line` would count from the top each time
            self._line_ends[span.source] = [match.start() for match in re.finditer("\n", span.source.text)]
        return f"{span.source.name}:{bisect.bisect_left(self._line_ends[span.source], span.start) + 1}"
