"""From a simplified computation to kernels and the plan that launches them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from hlocc.gpu import contractions, scan, scatter
from hlocc.gpu.block import MAX_BLOCKS
from hlocc.gpu.kernels import PersistentKernel, lone_kernel, setter_kernel
from hlocc.gpu.launches import Branch, Copy, Launch, Loop, Slot, Step
from hlocc.gpu.work import Choose, Repeat, Task, Work, slots_of, suits_one_kernel
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.patterns import scan_of
from hlocc.kernel.ir import Function
from hlocc.machine import Machine
from hlocc.passes.control import edited, with_bodies

MAX_SHARING = 16  # phases in one launch


def adapt(computation: Computation, machine: Machine, uses_libraries: bool) -> Computation:
    """Rewrite the instructions that a GPU does better in another way."""

    def edit(old: Instruction, new: Instruction) -> Instruction:
        if new.opcode in ("dot", "convolution") and uses_libraries:
            return contractions.library_call(new, machine)
        if new.opcode == "scatter":
            return scatter.with_sorted_windows(new)
        if running := scan_of(new):
            return scan.in_segments(new, *running)
        return with_bodies(new, lambda body: adapt(body, machine, uses_libraries))

    return edited(computation, edit)


class Kernels:
    """Makes each distinct kernel once, and collects them in `functions`."""

    def __init__(self, machine: Machine, may_persist: bool = True) -> None:
        self._machine, self._may_persist = machine, may_persist
        self._names: dict[Hashable, str] = {}
        self._persistent: dict[Hashable, Launch] = {}
        self.functions: dict[str, Function] = {}

    def steps(self, works: Sequence[Work], name: str = "kernel") -> list[Step]:
        """Neighbours that each take one block share a launch."""
        steps: list[Step] = []
        for is_tiny, group in itertools.groupby(works, lambda work: isinstance(work, Task) and work.phase.blocks == 1):
            while run := list(itertools.islice(group, MAX_SHARING if is_tiny and self._may_persist else 1)):
                steps.append(self.persistent(run, (), name) if len(run) > 1 else self._step(run[0], name))
        return steps

    def _step(self, work: Work, name: str) -> Step:
        if isinstance(work, Task):
            slots = tuple(dict.fromkeys(work.slots))
            key = work.key, tuple(map(slots.index, work.slots))
            kernel = self._kernel(key, name, lambda unique: lone_kernel(unique, self._machine, work))
            return Launch(kernel, min(work.phase.blocks, MAX_BLOCKS), slots, work.phase.numbers)
        if isinstance(work, Repeat | Choose) and self._may_persist and suits_one_kernel(work):
            return self.persistent([work], work.outputs, "loop" if isinstance(work, Repeat) else "branch")
        if isinstance(work, Repeat):
            return Loop(self.steps(work.test, name), self._setter(work.verdict, 2), self.steps(work.body, name))
        if isinstance(work, Choose):
            return Branch(self._setter(work.selector, len(work.arms)), [self.steps(arm, name) for arm in work.arms])
        return work

    def persistent(self, works: Sequence[Work], outputs: Sequence[Slot], name: str) -> Launch:
        slots = slots_of(works)
        overlaps = tuple(x.overlaps(y) for x, y in itertools.combinations(slots, 2))
        key = _form(works, slots), overlaps, tuple((slot.bytes, slot in outputs) for slot in slots)
        if key not in self._persistent:
            kernel = PersistentKernel(name := self._unused(name), self._machine, works, outputs)
            self.functions[name] = kernel.b.function
            self._persistent[key] = Launch(name, kernel.blocks, (), (), kernel.is_cooperative)
        return self._persistent[key]._replace(slots=slots)

    def _setter(self, selector: Slot, arms: int) -> Launch:
        key = selector.bytes, arms
        kernel = self._kernel(key, "set_condition", lambda name: setter_kernel(name, self._machine, selector, arms))
        return Launch(kernel, 1, (selector,))

    def _kernel(self, key: Hashable, name: str, build: Callable[[str], Function]) -> str:
        if key not in self._names:
            name = self._names[key] = self._unused(name)
            self.functions[name] = build(name)
        return self._names[key]

    def _unused(self, name: str) -> str:
        while name in self.functions:
            name += f"_{len(self.functions)}"
        return name


def _form(works: Sequence[Work], slots: Sequence[Slot]) -> Hashable:
    """Equal for works that differ only in where their buffers are."""
    rows: list[Hashable] = []
    for work in works:
        if isinstance(work, Repeat):
            rows.append((_form(work.test, slots), slots.index(work.verdict), _form(work.body, slots)))
        elif isinstance(work, Choose):
            rows.append((slots.index(work.selector), *(_form(arm, slots) for arm in work.arms)))
        else:
            code = (work.key, work.phase.numbers) if isinstance(work, Task) else None
            rows.append((code, *map(slots.index, work if isinstance(work, Copy) else work.slots)))
    return tuple(rows)
