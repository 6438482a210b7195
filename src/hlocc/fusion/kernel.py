"""A kernel: stages that take turns on each tile of a grid, so that what passes between them stays in cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hlocc.fusion.stage import Kind, Stage
from hlocc.hlo.graph import Instruction
from hlocc.index import flat
from hlocc.index.expr import Index

Axis = dict[Stage, int]  # a loop that all stages of a kernel share, and its position in each


class GridAxis(NamedTuple):
    positions: Axis
    extent: int
    tile: int

    @property
    def tiles(self) -> int:
        return -(-self.extent // self.tile)


@dataclass(eq=False)
class Kernel:
    stages: list[Stage]  # producers first
    work: int  # cycles
    grid: list[GridAxis] = field(default_factory=list)
    tasks: int = 1  # that may run at once; each takes a run of tiles
    recomputed: set[Stage] = field(default_factory=set)  # off the grid: each tile computes what its readers need
    inputs: list[Instruction] = field(default_factory=list)
    outputs: list[Instruction] = field(default_factory=list)  # the other arrays that it writes are scratch

    @property
    def tiles(self) -> int:
        return math.prod(axis.tiles for axis in self.grid)

    @property
    def overwrites(self) -> dict[Instruction, Instruction]:
        """The outputs that start as another array, and are updated in place."""
        return {
            output: old for stage in self.stages for output, old in zip(stage.outputs, stage.overwrites, strict=False)
        }

    @property
    def is_undefined(self) -> bool:
        """Whether it only fills arrays that nothing reads before they are overwritten."""
        return all("is_undefined" in root.instruction.attributes for stage in self.stages for root in stage.roots)

    def accumulates(self, stage: Stage) -> bool:
        """Whether a stage's reductions span tiles, so that each task keeps partial results."""
        return any(axis.positions.get(stage) in stage.reduced for axis in self.grid)

    def may_overwrite(self, output: Instruction, old: Instruction) -> bool:
        """Whether `output` may share memory with the input `old`: no element is read after it has been replaced."""
        if (output.size, output.dtype.bytes) != (old.size, old.dtype.bytes) or output.shape.layout or old.shape.layout:
            return False
        writer, root = next((stage, root) for stage in self.stages for root in stage.roots if output in root.outputs)
        is_written = False
        for stage in self.stages:
            reads = [load.at for load in stage.loads if load.array is old]
            if stage is writer and reads:
                written = flat.flatten(root.at, output.dims)
                if stage.kind is not Kind.LOOP or root.terms is not None:
                    return False
                if any(flat.flatten(at, old.dims) != written for at in reads):
                    return False
            elif reads and is_written:
                return False
            elif reads and self.grid:
                tile = self._tiled_dimensions(writer, root.at)
                if (
                    not tile
                    or old.dims != output.dims
                    or any(self._tiled_dimensions(stage, at) != tile for at in reads)
                ):
                    return False
            is_written |= stage is writer
        return True

    def _tiled_dimensions(self, stage: Stage, at: Index) -> list[int] | None:
        """The dimension that each axis of the grid steps along, if an access stays within its own tile."""
        if self.recomputed:
            return None
        steps = [stage.variables[axis.positions[stage]].expr for axis in self.grid]
        return [at.index(step) for step in steps] if all(step in at for step in steps) else None
