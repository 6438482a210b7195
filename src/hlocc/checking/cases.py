"""A test case: a program, its arguments, and how to compile it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hlocc import hlo
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Module


@dataclass(frozen=True)
class Case:
    text: str
    arguments: Sequence[Array]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type[Case], tuple[object, ...]]:
        """Only the text of the module goes to another process."""
        return Case, (self.text, self.arguments, self.options)

    @cached_property
    def module(self) -> Module:
        module = hlo.parse(hlo.read(self.text))
        hlo.verify(module)
        return module
