"""What a schedule is given: one stage, and the part of its loops to emit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from hlocc.fusion import cost
from hlocc.fusion.stage import Stage
from hlocc.fusion.tiles import Point, Span
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import Expr
from hlocc.kernel.generator import Generator
from hlocc.kernel.indices import lane_of, vector_runs
from hlocc.kernel.ir import Pointer, Type


@dataclass
class Tile:
    stage: Stage
    spans: list[Span]  # for each of the stage's loops
    generator: Generator
    scratch: Callable[[Type, int], Pointer]  # memory of this thread's own, for this stage
    task: Expr
    tasks: int  # that share this tile; only a scatter's is ever shared
    is_plain: bool  # scalar loops in their written order, for LLVM to optimise
    is_in_place: bool  # an output shares memory with an input, so no element may be computed twice
    is_in_loop: bool
    resumes: bool  # reductions add to what their outputs already hold
    far_outputs: set[Instruction]  # these need not stay in any cache

    def __post_init__(self) -> None:
        self.b = self.generator.b
        self.memory = self.generator.memory
        self.indices = self.memory.indices
        self.views = self.generator.views
        self.width = cost.lanes(self.stage, self.b.machine)  # of one register

    @contextmanager
    def loops(self, positions: Sequence[int]) -> Iterator[Point]:
        """Scalar loops over some of the stage's dimensions."""
        with ExitStack() as stack:
            point = {}
            for position in positions:
                variable, (start, size) = self.stage.variables[position], self.spans[position]
                point[variable] = start + stack.enter_context(self.indices.loop(variable.name, 0, size))
            yield point

    def vectors(self, position: int | None, lanes: int) -> Iterator[tuple[Point, int]]:
        """A vector loop over one of the stage's dimensions, if there is one. Gives each vector and its width."""
        if position is None:
            yield {}, 1
            return
        start, size = self.spans[position]
        for block, length in self.indices.blocks(size, 1 if self.is_plain else lanes):
            for offset, width in vector_runs(length, self.width):
                yield {self.stage.variables[position]: start + block + offset + lane_of(width).expr}, width
