"""What lets a target sort quickly: the keys behind a comparator, and how much of each result is read."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from hlocc.hlo.graph import Computation, Instruction, post_order
from hlocc.passes.control import edited, with_bodies


class Key(NamedTuple):
    function: Computation  # of one element from each of `operands`
    operands: tuple[int, ...]
    is_descending: bool
    is_total_order: bool


def keys_of(comparator: Computation) -> list[Key] | None:
    """If a comparator is `f(a) < f(b) or (f(a) == f(b) and ...)`, to any depth: each f, the most significant first."""
    spellings = _spellings(comparator)
    keys, rest = [], comparator.root
    while rest.opcode == "or":
        if not (split := _split_tie(rest)):
            return None
        order, rest = split
        keys.append(_key(order, spellings))
    keys.append(_key(rest, spellings))
    return [key for key in keys if key] if all(keys) else None


def _split_tie(either: Instruction) -> tuple[Instruction, Instruction] | None:
    """`order or (tie and rest)` as `order` and `rest`, if `tie` compares the same things in the same way."""
    for order, both in (either.operands, either.operands[::-1]):
        if order.opcode == "compare" and both.opcode == "and":
            for tie, rest in (both.operands, both.operands[::-1]):
                is_equality = tie.opcode == "compare" and tie["direction"] == "EQ"
                if is_equality and tie["type"] == order["type"] and {*tie.operands} == {*order.operands}:
                    return order, rest
    return None


def _spellings(comparator: Computation) -> dict[Instruction, int]:
    """Numbers that are equal for instructions that differ only in which of the two elements they read."""
    known: dict[Hashable, int] = {}
    numbers: dict[Instruction, int] = {}
    for each in comparator.instructions:
        detail = each["number"] // 2 if each.opcode == "parameter" else frozenset(each.attributes.items())
        spelling = each.opcode, each.shape, detail, *(numbers[operand] for operand in each.operands)
        numbers[each] = known.setdefault(spelling, len(known))
    return numbers


def _key(order: Instruction, spellings: dict[Instruction, int]) -> Key | None:
    if order.opcode != "compare" or order["direction"] not in ("LT", "GT"):
        return None
    x, y = order.operands
    read = [tuple(each for each in post_order([side]) if each.opcode == "parameter") for side in (x, y)]
    sides = [{parameter["number"] % 2 for parameter in parameters} for parameters in read]
    if spellings[x] != spellings[y] or sides not in ([{0}, {1}], [{1}, {0}]):
        return None
    operands = tuple(parameter["number"] // 2 for parameter in read[0])
    is_descending = (order["direction"] == "GT") == (sides[0] == {0})
    return Key(Computation("key", read[0], x), operands, is_descending, order["type"] == "TOTALORDER")


def _sorts(computation: Computation) -> bool:
    return any(
        each.opcode == "sort" or (each.opcode in ("while", "conditional") and any(map(_sorts, each.called())))
        for each in computation.instructions
    )


def mark_extents_read(computation: Computation) -> Computation:
    """Give each sort `extents_read`: for each result, how far along the sorted dimension anything reads it.

    A target may leave the rest unwritten. That makes top-k of a sort and a slice, and argsort moves no values.
    """
    if not _sorts(computation):
        return computation
    users: dict[Instruction, list[Instruction]] = {}
    for user in computation.instructions:
        for operand in user.operands:
            users.setdefault(operand, []).append(user)

    def extent(value: Instruction, index: int, dimension: int, length: int) -> int:
        """Of the array `value`, or of its element `index` if it is a tuple."""
        extents = [length if value is computation.root else 0]
        for user in users.get(value, ()):
            if user.opcode == "get-tuple-element":
                extents.append(extent(user, index, dimension, length) if user["index"] == index else 0)
            else:
                extents.append(user["slice"][dimension].limit if user.opcode == "slice" else length)
        return max(extents)

    def edit(old: Instruction, new: Instruction) -> Instruction:
        if old.opcode != "sort":
            return with_bodies(new, mark_extents_read)
        (along,) = old["dimensions"]
        extents = (extent(old, index, along, x.dims[along]) for index, x in enumerate(old.operands))
        return new.with_attributes(extents_read=tuple(extents))

    return edited(computation, edit)
