"""Alias metadata: tells LLVM which loads and stores of a function cannot touch the same bytes."""

from __future__ import annotations

from collections.abc import Hashable

from hlocc.kernel.ir import Aliasing, Function
from hlocc.options import Options

MAX_NOALIAS = 500  # LLVM's queries are linear in the list


class Metadata:
    """The metadata nodes of one module."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._names: dict[Hashable, str] = {}
        self._tags: dict[tuple[Function, Aliasing, bool], str] = {}
        self.definitions: list[str] = []

    def node(self, *fields: str, is_distinct: bool = False) -> str:
        if fields not in self._names:
            name = self._names[fields] = f"!{len(self._names)}"
            body = ", ".join((name, *fields) if is_distinct else fields)
            self.definitions.append(f"{name} = {'distinct ' * is_distinct}!{{{body}}}")
        return self._names[fields]

    def tags(self, function: Function, aliasing: Aliasing, is_load: bool) -> str:
        """What follows a load or a store."""
        key = (function, aliasing, is_load)
        if key not in self._tags:
            is_invariant = is_load and aliasing.is_invariant and self._options.invariant_loads
            text = f", !invariant.load {self.node()}" if is_invariant else ""
            self._tags[key] = text + (self._scope_tags(function, aliasing) if self._options.alias_scopes else "")
        return self._tags[key]

    def _scope_tags(self, function: Function, aliasing: Aliasing) -> str:
        """A kernel's other buffers are a buffer's operands, siblings, users and their operands."""
        if aliasing.scope is None and not aliasing.is_input:
            return ""
        lists = {
            "alias.scope": [] if aliasing.scope is None else [aliasing.scope],
            "noalias": sorted(function.scopes - {aliasing.scope})[:MAX_NOALIAS],
        }
        return "".join(
            f", !{tag} {self.node(*(self._scope(function, number) for number in numbers))}"
            for tag, numbers in lists.items()
            if numbers
        )

    def _scope(self, function: Function, number: int) -> str:
        # Scopes go by argument, and one call's result may be the next call's operand. LLVM gives each inlined call
        # scopes of its own only if the nodes refer to themselves.
        domain = self.node(f'!"{function.name}"', is_distinct=True)
        return self.node(domain, f'!"{function.name}.buffer{number}"', is_distinct=True)
