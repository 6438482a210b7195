"""Decides which instructions are written to memory, and which are computed where they are used.

One walk from the results back to the parameters. By the time it reaches an instruction, it knows every stage that
uses it and at which indices. Stages get levels that rise towards the parameters, and only stages of one level are
ever merged, so no cycle can form and none is looked for.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.fusion import cost, hazards, indexing
from hlocc.fusion.indexing import PIECEWISE, Read
from hlocc.fusion.stage import Elements, Kind, Root, Stage, hero_stage, loop_stage, storage
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import REARRANGEMENTS, splat_value
from hlocc.index import flat
from hlocc.index.expr import Index, variables_of

MAX_STAGE_SIZE = 400  # LLVM is superlinear in the size of a block
MAX_ROOTS = 12
MAX_CONDITIONS = 12  # each may cost a copy of the loop body
MAX_COPIES = 9  # of one instruction's code, at different indices
MAX_LIGHT_OPS = 3  # recomputing this much costs less than a store and a load
DEAR_OPS = 10
MAX_UNROLLED_TERMS = {"reduce": 4, "reduce-window": 9, "dot": 4, "convolution": 1}
TINY = 4  # loops this short are unrolled
STREAMED_ELEMENTS, STREAMED_ROWS = 1 << 16, 16
LONG_ROW = 1024  # scalar work done once for a row this long is lost in the noise

_GENERATORS = ELEMENTWISE | REARRANGEMENTS | {"iota", "pad", "concatenate", "dynamic-slice", "gather", "copy"}


class Use(NamedTuple):
    stage: Stage
    at: Index


def has_generator(instruction: Instruction) -> bool:
    """Whether its elements are computed one by one, on demand, in the loops of its users."""
    opcode = instruction.opcode
    if opcode in _GENERATORS:
        return True
    if opcode == "constant":
        return splat_value(instruction) is not None
    if opcode == "dynamic-update-slice":
        # Rewriting most of an array costs no more than updating it in place, and may read the old array freely.
        _, update, *starts = instruction.operands
        is_static = all(splat_value(start) is not None for start in starts)
        return is_static and (2 * update.size >= instruction.size or instruction.size <= TINY)
    if indexing.is_reduction(instruction) and not instruction.shape.is_tuple:
        is_tuned = "vector_dimension" in instruction.attributes
        return not is_tuned and indexing.term_count(instruction) <= MAX_UNROLLED_TERMS[opcode]
    return False


def is_free(instruction: Instruction) -> bool:
    """Whether computing an element always costs less than loading it."""
    return instruction.opcode == "iota" or splat_value(instruction) is not None


def array_operands(instruction: Instruction, elements: Elements) -> list[Instruction]:
    return [storage(array) for operand in instruction.operands for array in _arrays(operand, elements)]


def _arrays(value: Instruction, elements: Elements) -> Sequence[Instruction]:
    return value.operands if value.opcode == "tuple" else elements.of(value)


def results_of(computation: Computation, elements: Elements) -> list[Instruction]:
    return [storage(array) for array in _arrays(computation.root, elements)]


def form_stages(computation: Computation, elements: Elements) -> list[Stage]:
    return _Staging(computation, elements).run()


class _Staging:
    def __init__(self, computation: Computation, elements: Elements) -> None:
        self.instructions = computation.instructions
        self.elements = elements
        self.generated = {instruction for instruction in self.instructions if has_generator(instruction)}
        self.destroys = {x: hazards.may_overwrite(x, elements) for x in self.instructions if x not in self.generated}
        destroyed = {array for arrays in self.destroys.values() for array in arrays}
        if destroyed and any(hazards.source_of_small_read(x) in destroyed for x in self.generated):
            self.instructions = hazards.updates_last(self.instructions, lambda x: bool(self.destroys.get(x)))
        self.destroyer: dict[Instruction | None, Stage] = {}
        self.order = {instruction: k for k, instruction in enumerate(self.instructions)}
        self.light = self._light_instructions()
        self.uses: dict[Instruction, list[Use]] = {}
        self.stages: list[Stage] = []
        self.next_effect: Stage | None = None
        # Arrays that are needed whole, in memory, and the least level that may write each.
        self.required = dict.fromkeys(results_of(computation, elements), 0)

    def run(self) -> list[Stage]:
        for instruction in reversed(self.instructions):
            if instruction in self.generated:
                self._place(instruction)
            elif instruction.opcode == "parameter" or instruction.opcode == "constant":
                for value in self.elements.of(instruction):
                    self._load(value, self._take_uses(value))
            elif instruction.opcode not in ("tuple", "get-tuple-element"):
                self._place_hero(instruction)
        return [stage for stage in self.stages if not stage.merged_into]

    def _light_instructions(self) -> set[Instruction]:
        """Those so cheap that every user may compute them again: a few simple ops on at most two arrays."""
        light: dict[Instruction, tuple[int, frozenset[Instruction]]] = {}
        users = Counter(operand for instruction in self.instructions for operand in set(instruction.operands))
        dear = set()  # shared, and so stored in any case
        for instruction in self.instructions:
            opcode, operands = instruction.opcode, instruction.operands
            if opcode in ELEMENTWISE and users[instruction] > 1 and cost.of_element(instruction) >= DEAR_OPS:
                dear.add(instruction)
            if instruction not in self.generated or instruction in dear:
                light[instruction] = 0, frozenset([instruction])
            elif not operands or (opcode == "broadcast" and instruction.size > operands[0].size):
                light[instruction] = 0, frozenset()
            elif opcode in REARRANGEMENTS or opcode in PIECEWISE or opcode == "dynamic-slice":
                self._weigh(instruction, int(opcode in PIECEWISE), light)
            elif opcode in ELEMENTWISE and cost.of_element(instruction) <= 1:
                self._weigh(instruction, 1, light)
        return light.keys() - dear

    @staticmethod
    def _weigh(
        instruction: Instruction, own: int, light: dict[Instruction, tuple[int, frozenset[Instruction]]]
    ) -> None:
        sources: frozenset[Instruction] = frozenset()
        for operand in instruction.operands[: 1 if instruction.opcode == "dynamic-slice" else None]:
            if operand not in light:
                return
            own += light[operand][0]
            sources |= light[operand][1]
        if own <= MAX_LIGHT_OPS and len(sources) <= 2:
            light[instruction] = own, sources

    def _take_uses(self, value: Instruction) -> list[Use]:
        return list({Use(use.stage.current(), use.at): None for use in self.uses.pop(value, ())})

    def _need(self, stage: Stage, needs: Sequence[Read]) -> None:
        for array, at in needs:
            self.uses.setdefault(array, []).append(Use(stage, at))

    def _require(self, value: Instruction, level: int) -> None:
        self.required[value] = max(level, self.required.get(value, 0))

    def _level_above(self, value: Instruction, uses: Sequence[Use]) -> int:
        return max([self.required.get(value, 0), *(use.stage.level + 1 for use in uses)])

    def _place_hero(self, hero: Instruction) -> None:
        outputs = self.elements.of(hero)
        if not (hero.has_effect or any(output in self.uses or output in self.required for output in outputs)):
            return  # it lies in a part of a concatenation that is sliced away
        stage, needs = hero_stage(hero, outputs)
        self.stages.append(stage)
        if hero.has_effect:
            stage.next_effect, self.next_effect = self.next_effect, stage
            stage.level = stage.next_effect.level + 1 if stage.next_effect else 0
        stage.destroys = self.destroys[hero]
        self.destroyer.update(dict.fromkeys(stage.destroys, stage))
        for output in outputs:
            uses = self._take_uses(output)
            stage.level = max(stage.level, self._level_above(output, uses))
            self._load(output, uses)
        for array in array_operands(hero, self.elements) if stage.kind is Kind.OPAQUE else stage.overwrites:
            self._require(array, stage.level + 1)
        for array, _ in needs if stage.overwrites else ():
            if self._reads_any(array, stage.overwrites):
                self._require(array, stage.level + 1)
        self._need(stage, needs)

    def _reads_any(self, value: Instruction, arrays: Sequence[Instruction]) -> bool:
        """Whether computing `value` on demand might read one of `arrays`. When in doubt, it might."""
        earliest = min(self.order.get(array, 0) for array in arrays)
        seen, stack = {value}, [value]
        while stack and len(seen) < MAX_STAGE_SIZE:
            instruction = stack.pop()
            if instruction in arrays and not is_free(instruction):
                return True
            if instruction in self.generated and self.order[instruction] > earliest:
                stack += set(instruction.operands) - seen
                seen.update(instruction.operands)
        return bool(stack)

    def _place(self, instruction: Instruction) -> None:
        uses = self._take_uses(instruction)
        update = self.destroyer.get(hazards.source_of_small_read(instruction))
        if update and (instruction in self.required or any(use.stage.level <= update.level for use in uses)):
            self._require(instruction, update.level + 1)
        is_required = instruction in self.required or instruction.opcode == "copy"
        why_stored = "it is needed whole, in memory" if is_required else self._why_not_inline(instruction, uses)
        if is_free(instruction) or not why_stored:
            for use in uses:
                self._compute(instruction, use)
            if not is_required:
                return
            uses = []
        if host := self._host(instruction, uses):
            outside = [use for use in uses if use.stage.level < host.stage.level]
            if is_required or outside:
                host.stage.roots.append(Root(instruction, (instruction,), host.at))
            uses = outside
        else:
            host = Use(*loop_stage(instruction))
            host.stage.level = self._level_above(instruction, uses)
            self.stages.append(host.stage)
        host.stage.why_stored[instruction] = why_stored
        self._compute(instruction, host)
        self._load(instruction, uses)

    def _why_not_inline(self, instruction: Instruction, uses: Sequence[Use]) -> str:
        """Empty if every user should compute it for itself."""
        if instruction.opcode in REARRANGEMENTS or is_free(instruction):
            return ""
        for use in uses:
            if refusal := _refusal(use, instruction):
                return refusal
        if instruction in self.light and (len(uses) <= MAX_COPIES or instruction.opcode not in PIECEWISE):
            return ""
        if len(uses) > MAX_COPIES:
            return "it is used at too many indices to repeat its code for each"
        if len(uses) == 1 and _is_streamed(uses[0], instruction):
            return ""
        is_repeated = sum(_evaluations(use, instruction) for use in uses) > instruction.size
        return "its users would compute each element more than once" if is_repeated else ""

    def _host(self, instruction: Instruction, uses: Sequence[Use]) -> Use | None:
        """Merge the earliest users into one stage that computes each element once, if there is such a stage."""
        if not uses or instruction.opcode == "copy":
            return None
        level = max(use.stage.level for use in uses)
        first, *others = (use for use in uses if use.stage.level == level)
        stages = [first.stage, *(use.stage for use in others)]
        if level < self.required.get(instruction, 0) or any(use.at != first.at for use in others):
            return None
        if not _can_merge(stages) or _refusal(first, instruction) or not _covers_once(first, instruction):
            return None
        for use in others:
            first.stage.absorb(use.stage)
        return first

    def _compute(self, instruction: Instruction, use: Use) -> None:
        stage, index = use
        stage.members[instruction] = stage.members.get(instruction, 0) + 1
        if instruction.opcode in PIECEWISE:
            cases = indexing.cases(instruction, index)
            stage.conditions.update(condition for case in cases for condition in case.conditions)
            needs = [case.read for case in cases]
        else:
            needs = indexing.reads(instruction, index)
        if instruction.opcode == "iota":
            stage.counters.add(index[instruction["iota_dimension"]])
        if instruction.opcode not in REARRANGEMENTS:
            stage.size += (len(needs) + 1) // 2
        self._need(stage, needs)

    def _load(self, value: Instruction, uses: Sequence[Use]) -> None:
        """Have `uses` read memory. Stages that walk all of it in the same way become one, and read it once."""
        walkers: dict[object, Stage] = {}
        for use in uses:
            stage = use.stage.current()
            stage.loads.append(Read(value, use.at))
            if len(uses) > 1 and stage.points == value.size > TINY:
                sibling = walkers.setdefault((stage.level, stage.dims, use.at), stage).current()
                if sibling is not stage and _can_merge([sibling, stage]):
                    sibling.absorb(stage)


def _can_merge(stages: Sequence[Stage]) -> bool:
    return (
        all(stage.kind is Kind.LOOP and stage.dims == stages[0].dims for stage in stages)
        and all(root.instruction.opcode != "copy" for stage in stages for root in stage.roots)
        and len({stage.reduced for stage in stages if any(root.terms is not None for root in stage.roots)}) <= 1
        and sum(stage.size for stage in stages) < MAX_STAGE_SIZE
        and sum(len(stage.roots) for stage in stages) < MAX_ROOTS
        and (len(stages) == 1 or len(set().union(*(stage.conditions for stage in stages))) <= MAX_CONDITIONS)
    )


def _is_block_in_memory(instruction: Instruction) -> bool:
    """Whether it is a dynamic slice whose elements lie together, such as one layer of stacked weights."""
    if instruction.opcode != "dynamic-slice" or has_generator(storage(source := instruction.operands[0])):
        return False
    outer = next((d for d, n in enumerate(instruction.dims) if n > 1), 0)
    return instruction.dims[outer + 1 :] == source.dims[outer + 1 :]


def _is_transposed(x: Instruction) -> bool:
    return x.opcode == "transpose" or (x.opcode in REARRANGEMENTS and _is_transposed(x.operands[0]))


def _is_streamed(use: Use, instruction: Instruction) -> bool:
    """Whether a contraction has few rows for these vectors, as when narrow weights are widened for a few tokens."""
    stage, root = use.stage, use.stage.roots[0]
    if stage.kind is not Kind.CONTRACTION or instruction.opcode not in ELEMENTWISE:
        return False
    return (
        instruction.size >= STREAMED_ELEMENTS
        and stage.points <= STREAMED_ROWS * instruction.size
        and root.at[root.instruction["vector_dimension"]].variables <= use.at[-1].variables
        and cost.of_element(instruction) <= 1
        and not any(map(_is_transposed, instruction.operands))
    )


def _refusal(use: Use, instruction: Instruction) -> str:
    """Empty if a stage has room for an instruction, and can compute it at that index without losing speed."""
    stage = use.stage
    if stage.kind is Kind.CONTRACTION and (_is_block_in_memory(instruction) or _is_streamed(use, instruction)):
        return ""
    if stage.kind in (Kind.CONTRACTION, Kind.SELECT_AND_SCATTER):
        return "a contraction or select-and-scatter reads its operands from memory"
    if stage.size >= MAX_STAGE_SIZE:
        return "its user's loop body is as long as LLVM compiles quickly"
    if instruction.opcode not in PIECEWISE:
        return ""
    conditions = {c for case in indexing.cases(instruction, use.at) for c in case.conditions}
    if not conditions:
        return ""
    # The holes of an interior padding would make every load a gather.
    unclamped = [condition.unclamped() for condition in conditions]
    is_simple = all(all(c.stride(variable) is not None for variable in c.variables) for c in unclamped)
    is_cut = all(len(condition.variables) <= 1 for condition in unclamped)
    is_simple &= is_cut or stage.points <= 2 * instruction.size  # or else each use of an element pays for a test
    fits = len(conditions | stage.conditions) <= MAX_CONDITIONS
    may_cut = is_simple and fits and stage.kind in (Kind.LOOP, Kind.UPDATE)
    return "" if may_cut else "its user's loops cannot be cut at the edges of its pieces"


def _evaluations(use: Use, instruction: Instruction) -> int:
    """How many elements of an instruction a stage would compute."""
    stage, used = use.stage, variables_of(use.at)
    if not used:
        return 1
    positions = [position for position, variable in enumerate(stage.variables) if variable in used]
    count = math.prod(stage.dims[position] for position in positions)
    if count > instruction.size and any(position.unclamped() is not position for position in use.at):
        count = instruction.size  # a part of a pad or concatenation is computed only in its own range
    repeats = math.prod(n for position, n in enumerate(stage.dims) if position not in positions)
    inner = math.prod(stage.dims[positions[-1] + 1 :])
    is_hoisted = (inner >= LONG_ROW or instruction.dtype.kind != "float") and stage.reduced.isdisjoint(positions)
    return count * (repeats // inner if is_hoisted or inner <= TINY else repeats)


def _covers_once(use: Use, instruction: Instruction) -> bool:
    if use.stage.points != instruction.size:
        return False
    position = flat.flatten(use.at, instruction.dims)
    strides = sorted((abs(position.stride(variable) or 0), variable.high + 1) for variable in use.stage.variables)
    return all(stride == math.prod(n for _, n in strides[:k]) for k, (stride, _) in enumerate(strides))
