"""Alias metadata: tells LLVM which loads and stores of a function cannot touch the same bytes."""

from __future__ import annotations

from hlocc.kernel.ir import Aliasing, Function

MAX_NOALIAS = 500  # LLVM's queries are linear in the list


class Metadata:
    """The metadata nodes of one module."""

    def __init__(self, alias_scopes: bool) -> None:
        self._alias_scopes = alias_scopes
        self._numbers: dict[str, str] = {}
        self._tags: dict[tuple[Function, Aliasing, bool], str] = {}

    def node(self, *fields: str) -> str:
        return self._numbers.setdefault(f"!{{{', '.join(fields)}}}", f"!{len(self._numbers)}")

    def definitions(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._numbers.items()]

    def tags(self, function: Function, aliasing: Aliasing, is_load: bool) -> str:
        """What follows a load or a store."""
        key = (function, aliasing, is_load)
        if key not in self._tags:
            text = f", !invariant.load {self.node()}" if is_load and aliasing.is_invariant else ""
            if self._alias_scopes and aliasing.scope is not None:
                text += f", !alias.scope {self.node(self._scope(function, aliasing.scope))}"
            if self._alias_scopes and (aliasing.scope is not None or aliasing.is_input):
                others = sorted(function.scopes - {aliasing.scope})[:MAX_NOALIAS]
                if others:
                    text += f", !noalias {self.node(*(self._scope(function, other) for other in others))}"
            self._tags[key] = text
        return self._tags[key]

    def _scope(self, function: Function, number: int) -> str:
        return self.node(f'!"{function.name}.buffer{number}"', self.node(f'!"{function.name}"'))
