"""Small reads of an array that is updated in place. Unless they run before the update, the whole array is copied."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from hlocc.fusion.stage import Elements, Stage, storage
from hlocc.hlo.graph import Instruction

SMALL_SHARE = 4  # a read is small if the array has this many times as many elements
LEAST_ARRAY = 16  # elements; a smaller one costs next to nothing to copy


def is_small_part(size: int, array: Instruction) -> bool:
    return array.size >= max(SMALL_SHARE * size, LEAST_ARRAY)


def source_of_small_read(instruction: Instruction) -> Instruction | None:
    is_read = instruction.opcode in ("slice", "dynamic-slice", "gather")
    return (
        storage(instruction.operands[0])
        if is_read and is_small_part(instruction.size, instruction.operands[0])
        else None
    )


def may_overwrite(hero: Instruction, elements: Elements) -> list[Instruction]:
    """The arrays whose memory the results of an instruction may take over."""
    match hero.opcode:
        case "dynamic-update-slice" | "scatter":
            arrays = list(hero.operands[: len(elements.of(hero))])
        case "while":
            (state,), body = hero.operands, hero["body"]
            rows = enumerate(zip(state.operands, body.root.operands, strict=True))
            arrays = [x for k, (x, new) in rows if (new.operands, new.attributes.get("index")) != (body.parameters, k)]
        case "conditional":
            shapes = set(hero.shape.leaves())
            arrays = [x for operand in hero.operands[1:] for x in operand.operands if x.shape in shapes]
        case "custom-call" if hero["output_to_operand_aliasing"]:
            arrays = list(hero.operands)
        case _:
            return []
    return [storage(array) for array in arrays]


def updates_last(instructions: Sequence[Instruction], is_update: Callable[[Instruction], bool]) -> list[Instruction]:
    """An order in which each update comes after all that does not wait for as many updates."""
    depth: dict[Instruction, int] = {}
    last_effect: list[Instruction] = []
    for instruction in instructions:
        awaited = instruction.operands
        if instruction.has_effect:
            awaited, last_effect = (*awaited, *last_effect), [instruction]
        depth[instruction] = max([depth[x] for x in awaited], default=0) + is_update(instruction)
    return sorted(instructions, key=depth.__getitem__)


def reads_and_updates(stages: Sequence[Stage]) -> Iterator[tuple[Stage, Stage]]:
    """Pairs of stages, of which the first reads a little of an array and must stay ahead of the second."""
    updater = {array: stage for stage in stages for array in stage.destroys}
    for stage in stages if updater else ():
        for array, _ in stage.loads:
            if array in updater and stage.level > updater[array].level and is_small_part(stage.points, array):
                yield stage, updater[array]
