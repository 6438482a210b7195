"""Makes kernels of phases: one phase alone, or many in a persistent kernel that holds their loops and branches too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlocc.gpu.block import MAX_BLOCKS, Block, Phase, barrier, register, shared_memory
from hlocc.gpu.launches import THREADS, Copy, Slot
from hlocc.gpu.work import Choose, Repeat, Task, Work, copy_task, flattened, slots_of
from hlocc.kernel import formats
from hlocc.kernel.access import View
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I8, I32, I64, POINTER, VOID, Aliasing, Function, Pointer, Value
from hlocc.machine import Machine

PRIVATE_BYTES = 11 * 1024
FEW_BLOCKS = 4  # one block does the work of so few sooner than they could wait for each other


def lone_kernel(name: str, machine: Machine, task: Task) -> Function:
    """It takes each of the task's slots once, and then the phase's numbers."""
    writer = _Writer(name, machine, [task], task.slots)
    b, phase = writer.b, task.phase
    numbers = [b.parameter("number", I64) for _ in phase.numbers]
    pointers = [writer.pointers[slot] for slot in task.slots]
    if phase.blocks <= MAX_BLOCKS:
        writer.emit_block(phase, pointers, numbers, register(b, "ctaid.x"))
    else:
        writer.emit_blocks(phase, pointers, numbers, register(b, "ctaid.x"), register(b, "nctaid.x"))
    return b.function


def setter_kernel(name: str, machine: Machine, selector: Slot, arms: int) -> Function:
    """Passes a selector on to a conditional node of the graph that is running."""
    b = Builder(name, machine, I32)
    b.function.threads = THREADS
    pointer, handle = Pointer(b.parameter("selector", POINTER), I8), b.parameter("handle", I64)
    with b.when(b.compare("eq", register(b, "tid.x"), 0)):
        b.call("cudaGraphSetConditional", handle, _choice(b, pointer, selector, arms))
    return b.function


def _choice(b: Builder, pointer: Pointer, selector: Slot, arms: int) -> Value:
    value = b.load(pointer._replace(element=I8 if selector.bytes == 1 else I32))
    return b.intrinsic("umin", b.resize(value, I32, signed=False), arms - 1)


class _Writer:
    def __init__(self, name: str, machine: Machine, tasks: Sequence[Task], slots: Iterable[Slot]) -> None:
        self.b = b = Builder(name, machine, I64 if any(task.is_wide for task in tasks) else I32)
        b.function.threads, self.shared_top = THREADS, 0
        self.written = {slot for task in tasks for slot in task.writes}
        self.pointers: dict[Slot, Pointer] = {}
        for scope, slot in enumerate(dict.fromkeys(slots)):
            # What a kernel never writes cannot change while it runs, and so goes through the read-only cache.
            is_written = any(map(slot.overlaps, self.written))
            aliasing = Aliasing(scope) if is_written else Aliasing(is_input=True, is_invariant=True)
            self.pointers[slot] = Pointer(b.parameter("buffer", POINTER), I8, aliasing)
            b.function.scopes |= {scope} if is_written else set()

    def emit_block(self, phase: Phase, pointers: Sequence[Pointer], numbers: Sequence[Value], number: Value) -> None:
        block = Block(self.b, number, phase.blocks, self.shared_top)
        block.numbers = numbers
        for k, (array, pointer) in enumerate(zip([*phase.reads, *phase.writes], pointers, strict=True)):
            pointer = pointer._replace(element=formats.memory_type(array.dtype))
            block.views[array] = View(self.b.settle(pointer) if k < len(phase.reads) else pointer, array.shape)
        phase.emit(block)

    def emit_blocks(
        self, phase: Phase, pointers: Sequence[Pointer], numbers: Sequence[Value], first: Value, step: Value
    ) -> None:
        """Do the work of block `first`, and of every `step`-th after it."""
        b, number = self.b, self.b.variable(first)
        with b.while_loop(lambda: b.compare("ult", number.get(), phase.blocks)):
            self.emit_block(phase, pointers, numbers, number.get())
            barrier(b)
            number.set(number.get() + step)


class _Traffic(NamedTuple):
    """Accesses to the memory that all blocks see."""

    touched: frozenset[Slot] = frozenset()
    written: frozenset[Slot] = frozenset()

    def __or__(self, other: _Traffic) -> _Traffic:
        return _Traffic(self.touched | other.touched, self.written | other.written)

    def conflicts_with(self, other: _Traffic) -> bool:
        pairs = (self.written, other.touched), (other.written, self.touched)
        return any(x.overlaps(y) for written, touched in pairs for x in written for y in touched)


class PersistentKernel(_Writer):
    """Runs phases one after another. Between two that conflict, all blocks wait for each other.

    Every block keeps a private copy of the small buffers in shared memory, and runs the small phases for itself. So
    counters and conditions cost no waiting. `outputs` are the slots whose values matter afterwards.
    """

    def __init__(self, name: str, machine: Machine, works: Sequence[Work], outputs: Sequence[Slot]) -> None:
        tasks = [part for part in flattened(works) if isinstance(part, Task)]
        self.slots = slots_of(works)
        super().__init__(name, machine, tasks, self.slots)
        widest = max((task.phase.blocks for task in tasks), default=1)
        self.blocks = min(widest, MAX_BLOCKS) if widest > FEW_BLOCKS else 1
        self.is_cooperative = False
        self._pending = _Traffic()  # since the blocks last waited for each other

        self._private: dict[Slot, Pointer] = {}
        for slot in self._small_slots(tasks) if any(isinstance(work, Repeat) for work in works) else ():
            pointer, self.shared_top = shared_memory(self.b, self.shared_top, slot.bytes)
            self._private[slot] = pointer
        for slot, copy in self._private.items():
            self._emit(copy_task(Copy(slot, slot)).phase, [self.pointers[slot], copy], is_replicated=True)
        self._pending = _Traffic(frozenset(self._private))
        self._run(works)
        kept = [slot for slot in self._private if slot in outputs and slot in self.written]
        self._order(_Traffic(frozenset(kept), frozenset(kept)))
        for slot in kept:
            self._emit(copy_task(Copy(slot, slot)).phase, [self._private[slot], self.pointers[slot]], False)

    def _small_slots(self, tasks: Sequence[Task]) -> list[Slot]:
        """The smallest that fit, but for those that several blocks share the writing of."""
        small, total = [], 0
        for slot in sorted(self.slots, key=lambda slot: slot.bytes):
            total += slot.bytes + 15
            small += [slot] if slot.bytes and total <= PRIVATE_BYTES else []
        while self.blocks > 1:
            spread = [task for task in tasks if task.phase.blocks > 1 or not {*task.writes} <= {*small}]
            if not (shared := {slot for task in spread for slot in task.writes}.intersection(small)):
                break
            small = [slot for slot in small if slot not in shared]
        return small

    def _emit(self, phase: Phase, pointers: Sequence[Pointer], is_replicated: bool) -> None:
        b = self.b
        numbers = [b.constant(I64, number) for number in phase.numbers]
        if self.blocks > 1 and not is_replicated:
            self.emit_blocks(phase, pointers, numbers, register(b, "ctaid.x"), register(b, "nctaid.x"))
        else:
            self.emit_blocks(phase, pointers, numbers, *(b.constant(b.index_type, number) for number in (0, 1)))

    def _run(self, works: Sequence[Work]) -> None:
        for work in works:
            if isinstance(work, Repeat):
                self._repeat(work)
            elif isinstance(work, Choose):
                self._choose(work)
            else:
                (task,) = flattened([work])
                assert isinstance(task, Task)
                self._order(traffic := self._traffic([task]))
                pointers = [self._private.get(slot) or self.pointers[slot] for slot in task.slots]
                self._emit(task.phase, pointers, is_replicated=not traffic.written)
                self._pending |= traffic

    def _repeat(self, loop: Repeat) -> None:
        traffic = self._traffic([loop])
        self._order(traffic)
        leftover = [self._pending]

        def test() -> Value:
            self._run(loop.test)
            verdict = self._read(loop.verdict, 2)
            leftover.append(self._pending)
            return self.b.compare("ne", verdict, 0)

        with self.b.while_loop(test):
            self._run(loop.body)
            self._order(traffic)
        self._pending |= leftover[0] | leftover[1]

    def _choose(self, branch: Choose) -> None:
        choice = self._read(branch.selector, len(branch.arms))
        before = after = self._pending
        for number, arm in enumerate(branch.arms):
            self._pending = before
            with self.b.when(self.b.compare("eq", choice, number)):
                self._run(arm)
            after |= self._pending
        self._pending = after

    def _read(self, selector: Slot, arms: int) -> Value:
        traffic = _Traffic(frozenset([selector]).difference(self._private))
        self._order(traffic)
        choice = _choice(self.b, self._private.get(selector) or self.pointers[selector], selector, arms)
        barrier(self.b)
        self._pending |= traffic
        return choice

    def _traffic(self, works: Sequence[Work]) -> _Traffic:
        touched = frozenset(slots_of(works))
        written = frozenset(slot for task in flattened(works) if isinstance(task, Task) for slot in task.writes)
        return _Traffic(touched.difference(self._private), written.difference(self._private))

    def _order(self, traffic: _Traffic) -> None:
        if self.blocks > 1 and self._pending.conflicts_with(traffic):
            self._wait_for_all_blocks()
            self._pending, self.is_cooperative = _Traffic(), True

    def _wait_for_all_blocks(self) -> None:
        """Each block adds to a counter. The sum flips its top bit and leaves the rest at zero, for the next time."""
        b = self.b
        counter, others = b.pure("static", POINTER, ()), b.resize(register(b, "nctaid.x"), I32, signed=False) - 1
        share = b.select(b.compare("eq", register(b, "ctaid.x"), 0), (1 << 31) - others, 1)
        with b.when(b.compare("eq", register(b, "tid.x"), 0)):  # each phase has ended with the block's own barrier
            b.effect("intrinsic", VOID, (), "nvvm.membar.gl")
            before = b.effect("atomic", I32, (counter, share), "add")
            with b.while_loop(lambda: b.compare("sge", b.effect("atomic", I32, (counter,), "load") ^ before, 0)):
                pass
            b.effect("intrinsic", VOID, (), "nvvm.membar.gl")
        barrier(b)
