"""Passes over loops: flatten and prune their state, and unroll short ones."""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, post_order
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import REARRANGEMENTS, splat_value
from hlocc.passes.control import (
    Loop,
    edit_control_flow,
    flatten_conditional,
    is_self_contained,
    with_bodies,
)
from hlocc.passes.sparse_sums import add_sparse_sums_in_place

MAX_UNROLLED_TRIPS = 8
MAX_UNROLLED_SIZE = 500
LARGE_STATE = 1024  # elements
_FUSIBLE = ELEMENTWISE | REARRANGEMENTS | {"parameter", "constant", "iota", "dynamic-slice", "concatenate"}


def used_elements(computation: Computation) -> dict[Instruction, set[int] | None]:
    """Which elements of each tuple are read."""
    used: dict[Instruction, set[int] | None] = {computation.root: None}  # None: the whole tuple
    for instruction in computation.instructions:
        for operand in instruction.operands:
            if instruction.opcode != "get-tuple-element":
                used[operand] = None
            elif (elements := used.setdefault(operand, set())) is not None:
                elements.add(instruction["index"])
    return used


def tidy_control_flow(computation: Computation, is_in_loop: bool = False) -> Computation:
    """Give every loop and branch flat tuples, without the arrays that are constant or never used."""
    used = used_elements(computation)

    def edit(old: Instruction, new: Instruction) -> tuple[Instruction, Instruction]:
        new = with_bodies(new, lambda body: tidy_control_flow(body, is_in_loop or old.opcode == "while"))
        if old.opcode == "conditional":
            return flatten_conditional(new)
        is_flat = old.shape.is_tuple and not any(element.is_tuple for element in old.shape.elements)
        return _tidy_loop(new, used.get(old) if is_flat else None, is_in_loop)

    return edit_control_flow(computation, edit)


def _tidy_loop(old: Instruction, used: set[int] | None, is_in_loop: bool) -> tuple[Instruction, Instruction]:
    loop = Loop.open(old)
    known = {slot: value for slot, value in loop.unchanged.items() if is_self_contained(value)}
    trips = trip_count(loop)
    if trips is not None and not old.has_effect and _should_unroll(loop, trips, is_in_loop):
        values = loop.initial
        for _ in range(trips):
            values = loop.body.substituted(dict(zip(loop.slots, values, strict=True))).results
        return old, ops.nest(old.shape, values)

    asked = [slot for k, slot in enumerate(loop.slots) if used is None or k in used]
    add_sparse_sums_in_place(loop, trips)
    for k in _overwritten_slots(loop, trips):
        loop.initial[k] = ops.undefined(loop.slots[k].dtype, loop.slots[k].dims)
    unchanged, numbers = loop.unchanged, {slot: k for k, slot in enumerate(loop.slots)}
    wanted = [slot for slot in asked if slot not in unchanged]
    live, pending = set(), [*loop.test.roots, *loop.body.effects, *wanted]
    while pending:
        if (instruction := pending.pop()) not in live:
            live.add(instruction)
            pending += [loop.body.results[numbers[instruction]]] if instruction in numbers else instruction.operands
    new, finals = loop.close([k for slot, k in numbers.items() if slot in live and slot not in known], known)
    return new, ops.nest(old.shape, finals)


def trip_count(loop: Loop) -> int | None:
    """Of a loop that counts up by one from a constant to a constant."""
    (test,) = loop.test.results
    if test.opcode != "compare" or test["direction"] != "LT" or test.operands[0] not in loop.slots:
        return None
    counter, bound = test.operands
    k = loop.slots.index(counter)
    step, first, last = (
        loop.body.results[k],
        splat_value(loop.initial[k]),
        splat_value(loop.unchanged.get(bound, bound)),
    )
    counts = step.opcode == "add" and step.operands[0] is counter and splat_value(step.operands[1]) == 1
    if not (counts and counter.dtype.is_integer) or first is None or last is None:
        return None
    return max(int(last) - int(first), 0)


def _overwritten_slots(loop: Loop, trips: int | None) -> list[int]:
    """The arrays that a scan fills, one row on each trip, without ever reading them."""
    if not trips:
        return []
    counter = loop.test.results[0].operands[0]
    if splat_value(loop.initial[loop.slots.index(counter)]) != 0:
        return []
    uses = loop.use_counts()
    return [
        k
        for k, (slot, new) in enumerate(zip(loop.slots, loop.body.results, strict=True))
        if new.opcode == "dynamic-update-slice"
        and new.operands[:3:2] == (slot, counter)
        and uses[slot] == uses[new] == 1
        if slot.dims == (trips, *new.operands[1].dims[1:])
    ]


def _should_unroll(loop: Loop, trips: int, is_in_loop: bool) -> bool:
    """A few elementwise trips fuse into one kernel. That is worth the code if the state is large or the loop hot."""
    if trips <= 1 or trips > MAX_UNROLLED_TRIPS:
        return trips <= 1
    body = post_order(loop.body.results)
    is_worthwhile = is_in_loop or any(slot.size >= LARGE_STATE for slot in loop.slots)
    return is_worthwhile and trips * len(body) <= MAX_UNROLLED_SIZE and all(each.opcode in _FUSIBLE for each in body)
