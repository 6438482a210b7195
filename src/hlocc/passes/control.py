"""Taking loops and branches apart, and putting them together with flat tuples of arrays for operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, post_order
from hlocc.hlo.patterns import splat_value
from hlocc.hlo.shapes import tuple_shape
from hlocc.passes.rewrite import RuleSet

CONTROL = RuleSet()

Edit = Callable[[Instruction, Instruction], Instruction]


def copy_graph(
    instructions: Iterable[Instruction], copies: dict[Instruction, Instruction], edit: Edit | None = None
) -> dict[Instruction, Instruction]:
    """Add to `copies` what each instruction becomes. `edit(old, new)` may put something else in its place."""
    for old in instructions:
        if old not in copies:
            operands = tuple([copies[operand] for operand in old.operands])
            if old.opcode == "get-tuple-element" and operands[0].opcode == "tuple":
                copies[old] = operands[0].operands[old["index"]]
            else:
                new = old if operands == old.operands else old.with_operands(operands)
                copies[old] = edit(old, new) if edit else new
    return copies


def edited(computation: Computation, edit: Edit, effects: dict[Instruction, Instruction] | None = None) -> Computation:
    """`effects` has the instruction that takes over each effect, where that is not the value in its place."""
    copies = copy_graph(computation.instructions, {parameter: parameter for parameter in computation.parameters}, edit)
    root = copies[computation.root]
    copies.update(effects or {})
    return Computation(computation.name, computation.parameters, root, tuple(copies[e] for e in computation.effects))


def edit_control_flow(
    computation: Computation, edit: Callable[[Instruction, Instruction], tuple[Instruction, Instruction]]
) -> Computation:
    """`edit(old, new)` gives the instruction to run in place of a loop or branch, and the value to use."""
    if not has_control_flow(computation):
        return computation
    successors: dict[Instruction, Instruction] = {}

    def replace(old: Instruction, new: Instruction) -> Instruction:
        if old.opcode in ("while", "conditional"):
            successors[old], new = edit(old, new)
        return new

    return edited(computation, replace, successors)


def has_control_flow(computation: Computation) -> bool:
    return any(instruction.opcode in ("while", "conditional") for instruction in computation.instructions)


def with_bodies(instruction: Instruction, change: Callable[[Computation], Computation]) -> Instruction:
    if instruction.opcode == "while":
        return instruction.with_attributes(condition=change(instruction["condition"]), body=change(instruction["body"]))
    if instruction.opcode == "conditional":
        return instruction.with_attributes(branch_computations=tuple(map(change, instruction["branch_computations"])))
    return instruction


@dataclass
class Body:
    """A computation of one parameter, as expressions in placeholders for that parameter's arrays."""

    name: str
    results: list[Instruction]
    effects: list[Instruction]

    @staticmethod
    def open(computation: Computation, slots: Sequence[Instruction]) -> Body:
        (parameter,) = computation.parameters
        copies = copy_graph(computation.instructions, {parameter: ops.nest(parameter.shape, slots)})
        return Body(computation.name, ops.leaves(copies[computation.root]), [copies[e] for e in computation.effects])

    @property
    def roots(self) -> list[Instruction]:
        return [*self.effects, *self.results]

    def substituted(self, changes: dict[Instruction, Instruction]) -> Body:
        copies = copy_graph(post_order(self.roots), dict(changes))
        return Body(self.name, [copies[x] for x in self.results], [copies[x] for x in self.effects])

    def close(
        self, slots: Sequence[Instruction], changes: dict[Instruction, Instruction], is_test: bool = False
    ) -> Computation:
        """The parameter is a tuple with an element for each of `slots`."""
        parameter = ops.parameter(0, tuple_shape(slot.shape for slot in slots))
        body = self.substituted({slot: ops.element(parameter, k) for k, slot in enumerate(slots)} | changes)
        root = body.results[0] if is_test else ops.make_tuple(body.results)
        return Computation(self.name, (parameter,), root, tuple(body.effects))


def slots_for(values: Iterable[Instruction]) -> list[Instruction]:
    return [ops.parameter(k, value.shape) for k, value in enumerate(values)]


@dataclass
class Loop:
    slots: list[Instruction]
    initial: list[Instruction]
    test: Body
    body: Body
    original: Instruction

    @staticmethod
    def open(loop: Instruction) -> Loop:
        initial = ops.leaves(loop.operands[0])
        slots = slots_for(initial)
        return Loop(slots, initial, Body.open(loop["condition"], slots), Body.open(loop["body"], slots), loop)

    @property
    def unchanged(self) -> dict[Instruction, Instruction]:
        """The slots that the body passes on as they are, with their values."""
        rows = zip(self.slots, self.body.results, self.initial, strict=True)
        return {slot: value for slot, result, value in rows if result is slot}

    def use_counts(self) -> Counter[Instruction]:
        roots = [*self.test.roots, *self.body.roots]
        return Counter([*roots, *(operand for each in post_order(roots) for operand in each.operands)])

    def close(
        self, kept: Sequence[int], changes: dict[Instruction, Instruction]
    ) -> tuple[Instruction, list[Instruction]]:
        """The loop over the slots in `kept`, with `changes` made inside it, and the final value of every slot."""
        slots, unchanged = [self.slots[k] for k in kept], self.unchanged
        body = Body(self.body.name, [self.body.results[k] for k in kept], self.body.effects)
        state = ops.make_tuple(self.initial[k] for k in kept)
        callees = {"condition": self.test.close(slots, changes, is_test=True), "body": body.close(slots, changes)}
        loop = Instruction("while", state.shape, [state], {**self.original.attributes, **callees}, self.original.origin)
        finals = list(self.initial)
        for number, k in enumerate(kept):
            if self.slots[k] not in unchanged:
                finals[k] = ops.element(loop, number)
        return loop, finals


@CONTROL.on("conditional")
def take_known_branch(conditional: Instruction) -> Instruction | None:
    selector, *operands = conditional.operands
    if (known := splat_value(selector)) is None:
        return None
    number = int(not known) if selector.dtype.bits == 1 else int(known) if 0 <= known < len(operands) else -1
    return Instruction(
        "call", conditional.shape, [operands[number]], {"to_apply": conditional["branch_computations"][number]}
    )


def flatten_conditional(conditional: Instruction) -> tuple[Instruction, Instruction]:
    """The flat conditional, whose branches take only the arrays that they use, and its value in the old shape."""
    selector, *operands = conditional.operands
    branches, arguments = [], []
    for branch, operand in zip(conditional["branch_computations"], operands, strict=True):
        values = ops.leaves(operand)
        slots = slots_for(values)
        body = Body.open(branch, slots)
        used = set(post_order(body.roots))
        known = {slot: value for slot, value in zip(slots, values, strict=True) if is_self_contained(value)}
        kept = [k for k, slot in enumerate(slots) if slot in used and slot not in known]
        branches.append(body.close([slots[k] for k in kept], known))
        arguments.append(ops.make_tuple(values[k] for k in kept))
    attributes = {"branch_computations": tuple(branches)}
    flat = Instruction("conditional", branches[0].root.shape, [selector, *arguments], attributes, conditional.origin)
    return flat, ops.nest(conditional.shape, ops.leaves(flat))


def is_self_contained(value: Instruction) -> bool:
    """Whether a body may have a copy of its own, at no cost."""
    return (value.operands[0] if value.opcode == "broadcast" else value).opcode in ("constant", "iota")
