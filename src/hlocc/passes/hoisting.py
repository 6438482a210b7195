"""Takes out of loops the work that is the same on every trip."""

from __future__ import annotations

import math
from collections.abc import Container
from functools import cache

from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, post_order
from hlocc.hlo.opcodes import ELEMENTWISE, OPCODES
from hlocc.hlo.patterns import REARRANGEMENTS, splat_value
from hlocc.passes.control import Body, Loop, copy_graph, edit_control_flow, slots_for, with_bodies
from hlocc.passes.loops import trip_count
from hlocc.passes.rewrite import Rewriter, RuleSet

MIN_CARRIED_COST = 12  # operations for each element
MIN_COLUMN = 16  # elements
SHORT_RUN = 16  # bytes


def invariants(instructions: list[Instruction], unchanged: Container[Instruction]) -> set[Instruction]:
    """The instructions of a loop's body that give the same value on every trip."""
    found: set[Instruction] = set()
    for instruction in instructions:
        is_derived = instruction.opcode != "parameter" and all(operand in found for operand in instruction.operands)
        if instruction in unchanged or (is_derived and not instruction.has_effect):
            found.add(instruction)
    return found


def hoist_invariants(computation: Computation) -> Computation:
    def edit(old: Instruction, new: Instruction) -> tuple[Instruction, Instruction]:
        new = with_bodies(new, hoist_invariants)
        return _hoist(new) if old.opcode == "while" else (new, new)

    return edit_control_flow(computation, edit)


def _carry_what_the_test_shares(loop: Loop) -> None:
    """vmap of a loop works out each member's test again in the body. As state, it is worked out once."""
    (test,) = loop.test.results
    if test.opcode != "reduce" or loop.original.has_effect:
        return
    both = Computation("both", tuple(loop.slots), ops.make_tuple([test.operands[0], *loop.body.results]))
    goes_on, *results = Rewriter(RuleSet()).computation(both).root.operands
    slot = ops.parameter(len(loop.slots), goes_on.shape)
    saved = set(post_order(results)) - {*post_order(results, known=[goes_on]), *loop.slots}
    if sum(OPCODES[step.opcode].cost for step in saved if step.size >= slot.size) < MIN_CARRIED_COST:
        return

    def tested(state: list[Instruction]) -> list[Instruction]:
        return Body("", [goes_on], []).substituted(dict(zip(loop.slots, state, strict=True))).results

    loop.body = Body(loop.body.name, results, []).substituted({goes_on: slot})
    loop.body.results += tested(loop.body.results)
    loop.initial += tested(loop.initial)
    loop.test = loop.test.substituted({test.operands[0]: slot})
    loop.slots.append(slot)


def _read_columns_as_rows(loop: Loop) -> None:
    """A loop that reads much of a fixed array, a column on each trip, reads a transposed copy instead."""
    if not (trips := trip_count(loop)):
        return
    instructions = post_order(loop.body.roots)
    fixed = invariants(instructions, loop.unchanged)

    @cache
    def transposed(x: Instruction, order: tuple[int, ...]) -> Instruction:
        moved = ops.transpose(x, order)
        return Instruction("copy", moved.shape, [moved])

    def edit(old: Instruction, new: Instruction) -> Instruction:
        if old.opcode != "dynamic-slice" or old in fixed or old.operands[0] not in fixed or old.size < MIN_COLUMN:
            return new
        x, *starts = new.operands
        moving = [d for d, start in enumerate(starts) if new.dims[d] < x.dims[d] and splat_value(start) is None]
        if len(moving) != 1 or new.dims[d := moving[0]] != 1 or 2 * trips * new.size < x.size:
            return new
        if math.prod(new.dims[d:]) * x.dtype.bytes > SHORT_RUN or x.opcode in REARRANGEMENTS | {"iota"}:
            return new
        order = (d, *(other for other in range(x.shape.rank) if other != d))
        row = ops.dynamic_slice(transposed(x, order), [starts[k] for k in order], [new.dims[k] for k in order])
        return ops.reshape(row, new.dims)

    copies = copy_graph(instructions, {}, edit)
    loop.body = Body(loop.body.name, [copies[x] for x in loop.body.results], [copies[x] for x in loop.body.effects])


def _hoist(old: Instruction) -> tuple[Instruction, Instruction]:
    loop = Loop.open(old)
    _read_columns_as_rows(loop)
    _carry_what_the_test_shares(loop)
    unchanged, roots = loop.unchanged, [*loop.test.roots, *loop.body.roots]
    instructions = post_order(roots)
    fixed = invariants(instructions, unchanged)
    spread: set[Instruction] = set()  # cheaper to compute again than to read back
    for each in instructions:
        is_cheap = each.opcode in REARRANGEMENTS or (each.opcode in ELEMENTWISE and OPCODES[each.opcode].cost <= 1)
        if each.opcode in ("broadcast", "iota") or (is_cheap and all(x in spread for x in each.operands)):
            spread.add(each)
    given_whole = {x for each in instructions if each.opcode == "custom-call" for x in each.operands}
    hoisted, inside = [], set(roots)
    for each in reversed(instructions):
        is_fused = each.opcode in REARRANGEMENTS and (each.opcode == "reshape" or each not in given_whole)
        stays = is_fused or each.opcode in ("tuple", "constant", "parameter") or each in spread
        if each in inside and each in fixed and not stays and not each.shape.is_tuple:
            hoisted.append(each)
        elif each in inside:
            inside.update(each.operands)

    values = Body("", hoisted, []).substituted(unchanged).results
    slots = slots_for(hoisted)
    changes = dict(zip(hoisted, slots, strict=True))
    test, body = loop.test.substituted(changes), loop.body.substituted(changes)
    body.results += slots
    wider = Loop(loop.slots + slots, loop.initial + values, test, body, loop.original)
    read = {operand for each in post_order([*test.roots, *body.roots]) for operand in each.operands}
    read.update(test.results, (x for x, slot in zip(body.results, wider.slots, strict=True) if x is not slot))
    new, finals = wider.close(
        [k for k, slot in enumerate(wider.slots) if slot in read or body.results[k] is not slot], {}
    )
    return new, ops.nest(old.shape, finals)
