"""Groups stages into kernels.

As in staging, the walk runs from the results backwards, and only groups of one level are merged. A producer joins
its earliest consumers if they share loops along which each tile reads only what the same tile wrote.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hlocc.fusion import cost, grid
from hlocc.fusion.kernel import Axis, Kernel
from hlocc.fusion.stage import Kind, Stage, loop_variable
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import Index
from hlocc.machine import Machine

MAX_STAGES = 32
MAX_KERNEL_SIZE = 600
ENOUGH_TILES = 8
_ALONE = (Kind.UPDATE, Kind.SCATTER, Kind.OPAQUE)

Access = tuple[Stage, Index]


@dataclass(eq=False)
class _Group:
    stages: list[Stage]
    axes: list[Axis]
    level: int = 0


def group_stages(stages: Sequence[Stage], needs: dict[Stage, list[Instruction]], machine: Machine) -> list[Kernel]:
    """`needs` has the arrays that each stage takes whole, apart from its loads."""
    return _Grouping(stages, needs, machine).run()


class _Grouping:
    def __init__(self, stages: Sequence[Stage], needs: dict[Stage, list[Instruction]], machine: Machine) -> None:
        self.stages = sorted(stages, key=lambda stage: stage.level)
        self.machine = machine
        self.work = {stage: cost.cycles(stage, machine) for stage in stages}
        self.group: dict[Stage, _Group] = {}
        self.readers: dict[Instruction, list[Access]] = {}
        for stage in self.stages:
            for array, at in [*stage.loads, *((array, ()) for array in needs[stage])]:
                self.readers.setdefault(array, []).append((stage, at))

    def run(self) -> list[Kernel]:
        for stage in self.stages:
            self._place(stage)
        for array, readers in self.readers.items():
            if len(readers) > 1 and array.shape.bytes > self.machine.l1_bytes:
                self._merge_siblings(array, readers)
        kernels = []
        for group in dict.fromkeys(self.group.values()):
            stages = sorted(group.stages, key=lambda stage: -stage.level)
            tiles, tasks = grid.choose_grid(stages, group.axes, self.work, self.machine)
            kernels.append(Kernel(stages, sum(self.work[stage] for stage in stages), tiles, tasks))
        return kernels

    def _place(self, stage: Stage) -> None:
        own = _Group([stage], grid.own_axes(stage))
        consumers = {self.group[reader]: None for output in stage.outputs for reader, _ in self.readers.get(output, ())}
        level = max((consumer.level for consumer in consumers), default=-1)
        joined: _Group | None = own if consumers else None
        for consumer in consumers:
            if joined and consumer.level == level:
                links = [
                    (array, (stage, written), access)
                    for array, written in stage.stores()
                    for access in self.readers.get(array, ())
                    if self.group[access[0]] is consumer
                ]
                joined = self._merged(joined, consumer, links)
        self._adopt(joined or own, level if joined else level + 1)

    def _merge_siblings(self, array: Instruction, readers: Sequence[Access]) -> None:
        """Groups that read the same large array, tile for tile, read it once."""
        first_at_level: dict[int, Access] = {}
        for access in readers:
            group = self.group[access[0]]
            if access[0].points == array.size:
                first = first_at_level.setdefault(group.level, access)
                sibling = self.group[first[0]]
                if sibling is not group and (merged := self._merged(sibling, group, [(array, first, access)])):
                    self._adopt(merged, group.level)

    def _adopt(self, group: _Group, level: int) -> None:
        group.level = level
        self.group.update(dict.fromkeys(group.stages, group))

    def _merged(self, a: _Group, b: _Group, links: Iterable[tuple[Instruction, Access, Access]]) -> _Group | None:
        stages = a.stages + b.stages
        if len(stages) > MAX_STAGES or any(stage.kind in _ALONE for stage in stages):
            return None
        if sum(stage.size for stage in stages) > MAX_KERNEL_SIZE:
            return None
        axes = [
            x | y
            for y in b.axes
            for x in a.axes
            if all(_line_up(array, x, first, y, second) for array, first, second in links)
        ]
        tasks = cost.tasks_for(sum(self.work[stage] for stage in stages))
        if tasks > 1:
            tiles = grid.least_tiles(axes, self.work)
            count = math.prod(grid.extent_of(axis) // tile for axis, tile in zip(axes, tiles, strict=True))
            loaded = {load.array for stage in stages for load in stage.loads}
            too_big = grid.tile_bytes(stages, loaded, axes, tiles) > self.machine.l2_bytes
            if too_big or count < min(tasks, ENOUGH_TILES):
                return None
        return _Group(stages, axes)


def _line_up(array: Instruction, x: Axis, first: Access, y: Axis, second: Access) -> bool:
    """Whether two axes step along the same dimension of `array` in the two accesses."""
    extent = grid.extent_of(x)
    if extent != grid.extent_of(y):
        return False
    steps = loop_variable(x[first[0]], extent).expr, loop_variable(y[second[0]], extent).expr
    layout = array.shape.layout
    blocked = layout.minor_to_major[: len(layout.tiles[0])] if layout and layout.tiles else ()
    pairs = enumerate(zip(first[1], second[1], strict=True))
    return any(pair == steps and array.dims[d] == extent and d not in blocked for d, pair in pairs)
