"""The walk that every pass shares: apply rules to a fixed point, merge equal instructions, drop dead ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable

from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, Module

Rule = Callable[[Instruction], Instruction | None]


class RuleSet:
    """Rules by opcode. A rule sees rewritten operands, and returns an equal instruction or None."""

    def __init__(self, *others: RuleSet, inlines_calls: bool = False) -> None:
        self.by_opcode: dict[str, list[Rule]] = {}
        self.inlines_calls: bool = inlines_calls or any(other.inlines_calls for other in others)
        for other in others:
            for opcode, rules in other.by_opcode.items():
                self.by_opcode.setdefault(opcode, []).extend(rules)

    def on(self, *opcodes: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for opcode in opcodes:
                self.by_opcode.setdefault(opcode, []).append(rule)
            return rule

        return register


def rewrite_module(module: Module, rules: RuleSet) -> Module:
    return dataclasses.replace(module, entry=Rewriter(rules).computation(module.entry))


class Rewriter:
    def __init__(self, rules: RuleSet) -> None:
        self.rules = rules
        self._rewritten: dict[Computation, Computation] = {}
        self._small: dict[Hashable, Computation] = {}

    def computation(self, old: Computation) -> Computation:
        if old not in self._rewritten:
            walk = _Walk(self, old.parameters)
            *_, root = [walk.visit(instruction) for instruction in (*old.effects, old.root)]
            new = Computation(old.name, old.parameters, root, tuple(walk.effects))
            # JAX writes a new combiner for each reduction. Equal ones must be one object for the reductions to merge.
            if len(new.instructions) <= 32:
                new = self._small.setdefault(fingerprint(new.instructions, [root]), new)
            self._rewritten[old] = self._rewritten[new] = new
        return self._rewritten[old]


class _Walk:
    """The rewriting of one computation."""

    def __init__(self, rewriter: Rewriter, parameters: Iterable[Instruction]) -> None:
        self.rewriter = rewriter
        self.done = {parameter: parameter for parameter in parameters}
        self.known: dict[Hashable, Instruction] = {}
        self.effects: list[Instruction] = []

    def visit(self, root: Instruction) -> Instruction:
        done = self.done
        replaced: dict[Instruction, tuple[Instruction, Hashable]] = {}
        stack = [root]
        while stack:
            old = stack[-1]
            if old in done:
                stack.pop()
            elif old in replaced:
                replacement, key = replaced[old]
                done[old] = self.known[key] = done[replacement]
            elif waiting := [operand for operand in old.operands if operand not in done]:
                stack += waiting[::-1]
            else:
                new, key = self._rebuild(old)
                if key in self.known:
                    done[old] = self.known[key]
                elif steps := self._replace(new):
                    replaced[old] = steps[-1], key
                    stack += steps[::-1]
                else:
                    done[old] = done[new] = self.known[key] = new
                    if key is new:
                        self.effects.append(new)
        return done[root]

    def _rebuild(self, old: Instruction) -> tuple[Instruction, Hashable]:
        """`old` on rewritten operands and callees, and a key that equal instructions share."""
        operands = tuple([self.done[operand] for operand in old.operands])
        new = old if operands == old.operands else old.with_operands(operands)
        if not old.attributes:
            return new, (new.opcode, new.shape, operands)
        if not (old.opcode == "call" and self.rewriter.rules.inlines_calls):
            for name, value in old.attributes.items():
                if isinstance(value, Computation):
                    new = new.with_attributes(**{name: self.rewriter.computation(value)})
                elif name in ("branch_computations", "called_computations"):
                    new = new.with_attributes(**{name: tuple(map(self.rewriter.computation, value))})
        is_unique = new.opcode == "rng" or new.attributes.get("literal", True) is None
        if new.has_effect:
            return new, new
        return new, (new,) if is_unique else (new.opcode, new.shape, operands, frozenset(new.attributes.items()))

    def _replace(self, instruction: Instruction) -> list[Instruction]:
        """What to rewrite in place of an instruction: effects, then its new value. Empty if it stays."""
        rules = self.rewriter.rules
        if instruction.opcode == "call" and rules.inlines_calls:
            root, effects = ops.inline(instruction["to_apply"], instruction.operands)
            return [*effects, root]
        for rule in rules.by_opcode.get(instruction.opcode, ()):
            if replacement := rule(instruction):
                if replacement.origin is None and replacement not in self.done:
                    replacement.origin = instruction.origin
                return [replacement]
        return []


def fingerprint(instructions: Iterable[Instruction], roots: Iterable[Instruction]) -> Hashable:
    """Equal for graphs that differ only in names. `instructions` holds the graph, operands first."""
    numbers: dict[Instruction, int] = {}
    rows = []
    for instruction in instructions:
        numbers[instruction] = len(numbers)
        operands = tuple([numbers[operand] for operand in instruction.operands])
        rows.append((instruction.opcode, instruction.shape, operands, frozenset(instruction.attributes.items())))
    return tuple(rows), tuple(numbers[root] for root in roots)
