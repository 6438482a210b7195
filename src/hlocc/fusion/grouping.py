"""Groups stages into kernels.

Two groups merge if they touch the same array, and share loops along which each tile reads only what the same tile
wrote. The largest arrays go first, since they have the most to gain from staying in cache.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.fusion import cost, grid, hazards
from hlocc.fusion.groups import Group, Order
from hlocc.fusion.kernel import Axis, Kernel
from hlocc.fusion.placement import panel_width
from hlocc.fusion.stage import Kind, Stage, loop_variable
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import Index
from hlocc.machine import Machine

MAX_STAGES = 32
MAX_KERNEL_SIZE = 600
ENOUGH_TILES = 4
MAX_BETWEEN = 6
FEW_ROWS = 256  # of a contraction, such that a tile of columns may read them all
LONG_WORK = 80_000  # cycles, beside which one more barrier is nothing
ROUNDS = 4  # a merge may have to wait for the stages on the way between its two
_ALONE = (Kind.UPDATE, Kind.SCATTER, Kind.OPAQUE)

Access = tuple[Stage, Index]


class Link(NamedTuple):
    """An array that one stage writes and another reads, or that two read."""

    array: Instruction
    first: Access
    second: Access


class Grouping:
    """`needs` has the arrays that each stage takes whole, apart from its loads."""

    def __init__(self, stages: Sequence[Stage], needs: dict[Stage, list[Instruction]], machine: Machine) -> None:
        self.machine, self.order = machine, Order()
        self.work = {stage: cost.cycles(stage, machine) for stage in stages}
        self.group = {
            stage: Group([stage], self.own_axes(stage), self.work[stage], (-stage.level, number))
            for number, stage in enumerate(stages)
        }
        writer = {array: (stage, at) for stage in stages for array, at in stage.stores()}
        self.inputs: dict[Stage, list[Link]] = {stage: [] for stage in stages}
        readers: dict[Instruction, list[Access]] = {}
        for stage in stages:
            for array, at in [*dict.fromkeys(stage.loads), *((array, ()) for array in needs[stage])]:
                if array in writer:
                    self.inputs[stage].append(Link(array, writer[array], (stage, at)))
                    self.group[stage].producers.add(self.group[writer[array][0]])
                    self.group[writer[array][0]].consumers.add(self.group[stage])
                if stage.points == array.size and array.shape.bytes > machine.l1_bytes:
                    readers.setdefault(array, []).append((stage, at))
        effects = [(stage, stage.next_effect) for stage in stages if stage.next_effect]
        for earlier, later in [*hazards.reads_and_updates(stages), *effects]:
            self.group[later].producers.add(self.group[earlier])
            self.group[earlier].consumers.add(self.group[later])
        siblings = [Link(array, *pair) for array, both in readers.items() for pair in itertools.pairwise(both)]
        self.links = sorted(itertools.chain(*self.inputs.values()), key=self._traffic, reverse=True) + siblings
        self.refused: dict[tuple[Group, Group], str] = {}

    @staticmethod
    def _traffic(link: Link) -> int:
        return min(link.array.size, link.second[0].points) * link.array.dtype.bytes

    def run(self) -> list[Kernel]:
        # Brief stages wait, lest they pair up into a group with no loop in common, which no large one could take in.
        for least_work in (cost.PARALLEL_CYCLES, 0):
            for _ in range(ROUNDS):
                self.links = [
                    link for link in self.links if self.group[link.first[0]] is not self.group[link.second[0]]
                ]
                if not sum(self._merge(link, least_work, set()) for link in self.links):
                    break
        kernels = []
        for group in dict.fromkeys(self.group.values()):
            stages = sorted(group.stages, key=lambda stage: -stage.level)
            kernels.append(self.kernel(stages, group.axes, group.work))
        return kernels

    def _merge(self, link: Link, least_work: int, tried: set[tuple[Group, Group]]) -> bool:
        """`tried` keeps detours from meeting one pair by every path, of which there are exponentially many."""
        a, b = self.group[link.first[0]], self.group[link.second[0]]
        if a is b or a.work + b.work < least_work or (a, b) in tried:
            return False
        tried.add((a, b))
        merged = self.refused.get((a, b)) or self._merged(a, b, link)
        if isinstance(merged, str):
            link.second[0].why_apart[link.first[0]] = self.refused[a, b] = merged
        elif self.order.merge(a, b, merged):
            self.group.update(dict.fromkeys(merged.stages, merged))
            return True
        else:
            link.second[0].why_apart[link.first[0]] = "other kernels lie between the two"
            # Take in a few that lie between now, before lesser links spoil the loops that these two share.
            between = self.order.between(a, b, MAX_BETWEEN)
            detours = [
                each for stage in b.stages for each in self.inputs[stage] if self.group[each.first[0]] in between
            ]
            if any(self._merge(detour, least_work, tried) for detour in detours):
                self._merge(link, least_work, tried)
                return True
        return False

    def _merged(self, a: Group, b: Group, link: Link) -> Group | str:
        """The two as one group, or why not."""
        stages, work = a.stages + b.stages, a.work + b.work
        if any(stage.kind in _ALONE for stage in stages):
            return "control flow, custom calls and updates in place each run alone"
        if len(stages) > MAX_STAGES or sum(stage.size for stage in stages) > MAX_KERNEL_SIZE:
            return "together they are more code than LLVM compiles quickly"
        links = [link]
        for source, target in ((a, b), (b, a)):
            links += [
                each for stage in target.stages for each in self.inputs[stage] if self.group[each.first[0]] is source
            ]
        pairs = (x | y for y in b.axes for x in a.axes if grid.extent_of(x) == grid.extent_of(y))
        axes = [axis for axis in pairs if all(_lines_up(axis, each) for each in links)]
        light, heavy = sorted((a, b), key=lambda group: group.work)
        if self.is_spoilt(heavy, light.work, axes):
            return "the larger would have to be tiled across its rows, for the sake of one that does little"
        if self.fits(stages, axes, work):
            return Group(stages, axes, work)
        if axes:
            return "tiles along their common loops would be too large for the cache, or too few for the threads"
        return "they have no loop in common: each tile of the reader needs more than one tile of the writer"

    # The choices that depend on the processor. These suit cores and caches.

    def own_axes(self, stage: Stage) -> list[Axis]:
        return grid.own_axes(stage)

    def kernel(self, stages: list[Stage], axes: list[Axis], work: int) -> Kernel:
        return Kernel(stages, work, *grid.choose_grid(stages, axes, self.work, self.machine))

    def is_spoilt(self, group: Group, other_work: int, axes: list[Axis]) -> bool:
        """Whether a group loses more than it gains by taking in a little more work, and keeping only `axes`."""
        if not (axes and other_work < cost.PARALLEL_CYCLES and group.work > LONG_WORK):
            return False
        is_walk = all(stage.kind is not Kind.CONTRACTION for stage in group.stages)  # through memory, in order
        return is_walk and not any(group.axes[0].items() <= axis.items() for axis in axes)

    def fits(self, stages: list[Stage], axes: list[Axis], work: int) -> bool:
        """Whether stages that share only `axes` make a good kernel."""
        if (tasks := cost.tasks_for(work)) == 1:
            return True
        tiles = grid.least_tiles(axes, self.work)
        count = math.prod(grid.extent_of(axis) // tile for axis, tile in zip(axes, tiles, strict=True))
        wanted = min(tasks, max(ENOUGH_TILES, min(work // grid.LONG_TASK, cost.MAX_TASKS // 2)))
        loaded = {load.array for stage in stages for load in stage.loads}
        return (
            count >= wanted
            and grid.most_tasks(stages, axes[:1], work) >= min(wanted, ENOUGH_TILES)
            and grid.tile_bytes(stages, loaded, axes, tiles) <= self.machine.l2_bytes
        )


class SerialGrouping(Grouping):
    """For code that is itself one of many tasks."""

    def kernel(self, stages: list[Stage], axes: list[Axis], work: int) -> Kernel:
        return dataclasses.replace(super().kernel(stages, axes, work), tasks=1)


def _lines_up(axis: Axis, link: Link) -> bool:
    """Whether an axis steps along the same dimension of the array in both accesses."""
    array, extent = link.array, grid.extent_of(axis)
    steps = tuple(loop_variable(axis[stage], extent).expr for stage, _ in (link.first, link.second))
    layout = array.shape.layout
    blocked = layout.minor_to_major[0] if layout and panel_width(array.shape) else None
    if (
        blocked is not None
        and array.dims[blocked] > panel_width(array.shape)
        and link.second[0].points <= FEW_ROWS * array.size
    ):
        blocked = None  # each tile may pack its own panels
    pairs = enumerate(zip(link.first[1], link.second[1], strict=True))
    return any(pair == steps and array.dims[d] == extent and d != blocked for d, pair in pairs)
