"""A program as phases on buffers, with its loops and branches, before any of it is made into kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hlocc.errors import UnsupportedError
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.plan import Control, Plan
from hlocc.fusion.stage import Kind
from hlocc.gpu.block import RESIDENT_BLOCKS, Block, Phase, ceil_div
from hlocc.gpu.launches import THREADS, Copy, LibraryCall, Slot
from hlocc.gpu.loops import loop_phases
from hlocc.gpu.scan import scan_phases
from hlocc.gpu.scatter import scatter_phases, select_and_scatter_phases
from hlocc.gpu.sort import sort_phases
from hlocc.hlo import ops
from hlocc.hlo.dtypes import PRED, U8, U32
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.kernel.identity import identity
from hlocc.memory import arena
from hlocc.memory.assignment import Assignment, Buffer, Home, Move

SCHEDULES: dict[Kind, Callable[[Kernel], Iterator[Phase]]] = {
    Kind.LOOP: loop_phases,
    Kind.UPDATE: loop_phases,
    Kind.SCAN: scan_phases,
    Kind.SCATTER: scatter_phases,
    Kind.SELECT_AND_SCATTER: select_and_scatter_phases,
    Kind.SORT: sort_phases,
}
MAX_NARROW_INDEX = (1 << 31) - (1 << 20)  # with room for the idle threads past an array's end
MAX_PERSISTENT_PHASES = 64  # LLVM and ptxas are superlinear in the size of a function


class Task(NamedTuple):
    """A phase, with a slot for each array that it reads and then for each that it writes."""

    phase: Phase
    slots: tuple[Slot, ...]
    key: Hashable  # equal for tasks that have the same code
    is_wide: bool  # needs 64-bit indices

    @property
    def writes(self) -> tuple[Slot, ...]:
        return self.slots[len(self.phase.reads) :]


class Repeat(NamedTuple):
    test: Sequence[Work]
    verdict: Slot
    body: Sequence[Work]
    outputs: Sequence[Slot]


class Choose(NamedTuple):
    """The selector is a pred or an s32, and its value the number of an arm. Out of range it picks the last."""

    selector: Slot
    arms: Sequence[Sequence[Work]]
    outputs: Sequence[Slot]


Work = Task | Copy | LibraryCall | Repeat | Choose


def copy_task(copy: Copy) -> Task:
    size = copy.target.bytes
    source, target = (ops.parameter(k, Shape(U8, (size,)) if size % 4 else Shape(U32, (size // 4,))) for k in range(2))

    def emit(block: Block) -> None:
        with block.steps(source.dims, block.all_threads) as (index, limits), block.only(limits):
            block.memory.store(block.views[target], index, block.memory.load(block.views[source], index))

    phase = Phase("copy", ceil_div(source.size, 4 * THREADS), [source], [target], emit)
    return Task(phase, tuple(copy), ("copy", size), source.size > MAX_NARROW_INDEX)


def flattened(works: Sequence[Work]) -> Iterator[Task | LibraryCall]:
    for work in works:
        if isinstance(work, Repeat):
            yield from flattened([*work.test, *work.body])
        elif isinstance(work, Choose):
            yield from flattened([each for arm in work.arms for each in arm])
        else:
            yield copy_task(work) if isinstance(work, Copy) else work


def slots_of(works: Sequence[Work]) -> tuple[Slot, ...]:
    found: list[Slot] = []
    for work in works:
        if isinstance(work, Repeat):
            found += [work.verdict, *slots_of([*work.test, *work.body])]
        elif isinstance(work, Choose):
            found += [work.selector, *slots_of([each for arm in work.arms for each in arm])]
        else:
            found += work if isinstance(work, Copy) else work.slots
    return tuple(dict.fromkeys(found))


def suits_one_kernel(work: Repeat | Choose) -> bool:
    """Whether its phases are so brief that launching them would take longer than running them."""
    parts = list(flattened([work]))
    are_brief = all(isinstance(part, Task) and part.phase.blocks <= 2 * RESIDENT_BLOCKS for part in parts)
    return are_brief and len(parts) <= MAX_PERSISTENT_PHASES


class Scheduler:
    """`arena_bytes` grows to hold what passes between the phases of a fusion."""

    def __init__(self, assignment: Assignment) -> None:
        self.frames = assignment.frames
        self.arena_bytes = self._scratch_start = arena.aligned(assignment.arena_bytes)

    def works(self, plan: Plan, swapped: Mapping[Buffer, Buffer]) -> list[Work]:
        """`swapped` has the buffers that stand in for others on this trip through a loop."""
        frame, works = self.frames[plan], list[Work]()
        for step in plan.steps:
            works += _copies(frame.copies_before.get(step, ()), swapped)
            slots = {array: _slot(frame.buffers[array], swapped) for array in [*step.inputs, *step.outputs]}
            outputs = [slots[array] for array in step.outputs]
            if isinstance(step, Kernel):
                works += self._tasks(step, slots) if step.outputs else ()
            elif step.instruction.opcode == "while":
                works.append(self._repeat(step, _slot(frame.workspaces[step], swapped), outputs))
            elif step.instruction.opcode == "conditional":
                arms = [self.works(branch, swapped) for branch in step.plans]
                works.append(Choose(slots[step.inputs[0]], arms[:: -1 if step.inputs[0].dtype is PRED else 1], outputs))
            elif problem := step.instruction.attributes.get("problem"):
                works.append(LibraryCall(problem, (*(slots[array] for array in step.inputs), *outputs)))
            else:
                message = f"the custom call to {step.instruction['custom_call_target']!r} cannot run on a GPU"
                raise UnsupportedError(message, step.instruction.span, hint="use the cpu target")
        return works + _copies(frame.copies_after, swapped)

    def _tasks(self, kernel: Kernel, slots: dict[Instruction, Slot]) -> Iterator[Task]:
        key, top, is_wide = identity(kernel), self._scratch_start, _reach(kernel) > MAX_NARROW_INDEX
        for phase in SCHEDULES[kernel.stages[0].kind](kernel):
            arrays = [*phase.reads, *phase.writes]
            for array in arrays:
                if array not in slots:
                    slots[array], top = Slot(Home.ARENA, top, array.shape.bytes), top + arena.aligned(array.shape.bytes)
                    is_wide |= array.size > MAX_NARROW_INDEX
            yield Task(phase, tuple(slots[array] for array in arrays), (key, phase.role), is_wide)
        self.arena_bytes = max(self.arena_bytes, top)

    def _repeat(self, loop: Control, verdict: Slot, outputs: Sequence[Slot]) -> Repeat:
        """A graph's addresses are fixed. So that large state need not be copied, trips go in pairs: there and back."""
        condition, body = loop.plans
        swaps, test, there = self.frames[body].swaps, self.works(condition, {}), self.works(body, {})
        simple = Repeat(test, verdict, [*there, *_copies(swaps, {})], outputs)
        has_control_flow = any(isinstance(work, Repeat | Choose) for work in [*test, *there])
        if not swaps or has_control_flow or suits_one_kernel(simple):
            return simple
        swapped = {x.final(): y.final() for pair in swaps for x, y in (pair, pair[::-1])}
        back = Choose(verdict, [_copies(swaps, {}), self.works(body, swapped)], outputs)
        return Repeat(test, verdict, [*there, *self.works(condition, swapped), back], outputs)


def _slot(buffer: Buffer, swapped: Mapping[Buffer, Buffer]) -> Slot:
    buffer = swapped.get(buffer.final(), buffer.final())
    return Slot(buffer.home, buffer.place, buffer.bytes)


def _copies(moves: Sequence[Move], swapped: Mapping[Buffer, Buffer]) -> list[Work]:
    return [Copy(_slot(source, swapped), _slot(target, swapped)) for source, target in moves if target.bytes]


def _reach(kernel: Kernel) -> int:
    """A bound on the size of any index in a kernel."""
    reach = max(array.size for array in [*kernel.inputs, *kernel.outputs])
    for stage in kernel.stages:
        reach = max(reach, stage.points, *(member.size for member in stage.members))
        reach = max([reach, *(max(-condition.low, condition.high) for condition in stage.conditions)])
    return reach
