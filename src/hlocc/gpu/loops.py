"""Kernels of loop nests: one flat loop, a transpose through shared memory, or stages on a tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from hlocc.fusion.indexing import Read
from hlocc.fusion.kernel import GridAxis, Kernel
from hlocc.fusion.stage import Stage, hero_stage
from hlocc.fusion.tiles import Span, at_point, part_written, spans_of
from hlocc.gpu import coalescing, tiling
from hlocc.gpu.block import RESIDENT_BLOCKS, WARP, Block, Phase, Team, barrier, ceil_div, whole_spans
from hlocc.gpu.launches import THREADS
from hlocc.gpu.nest import emit_elements, emit_nest, has_totals
from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims, Shape
from hlocc.index import flat
from hlocc.index.expr import Expr
from hlocc.kernel.access import View
from hlocc.kernel.generator import reducing_opcode


def loop_phases(kernel: Kernel) -> Iterator[Phase]:
    stage = kernel.stages[0]
    if len(kernel.stages) > 1 or stage.reduced:
        yield from _Staged(kernel).phases()
    elif transposed := coalescing.transposed_loads(stage):
        sides = transposed[0], len(stage.dims) - 1
        grid = [GridAxis({stage: p}, n, min(n, WARP) if p in sides else 1) for p, n in enumerate(stage.dims)]
        emit = partial(_emit_transpose, stage, grid, *transposed)
        yield Phase("transpose", math.prod(axis.tiles for axis in grid), kernel.inputs, kernel.outputs, emit)
    else:
        is_large = stage.points >= coalescing.MAX_LANES * THREADS * tiling.ENOUGH_BLOCKS
        lanes = coalescing.lanes_along(stage, coalescing.fastest_loop(stage)) if stage.points > THREADS else 1
        # With a few elements each, threads have enough loads in flight to hide the latency of memory.
        share = coalescing.MAX_LANES if is_large and stage.size <= coalescing.MAX_WIDENED_SIZE else lanes
        emit = partial(_emit_flat, stage, lanes)
        yield Phase("flat", ceil_div(stage.points, THREADS * share), kernel.inputs, kernel.outputs, emit)


def _emit_flat(stage: Stage, lanes: int, block: Block) -> None:
    with block.points(stage, whole_spans(stage), block.all_threads, lanes) as point:
        emit_elements(block.generator(stage), stage, point)


def _cuts(grid: Sequence[GridAxis], tile: Expr) -> list[Span]:
    numbers = flat.unflatten(tile, [axis.tiles for axis in grid])
    return [Span(number * axis.tile, axis.tile) for axis, number in zip(grid, numbers, strict=True)]


def _emit_transpose(stage: Stage, grid: Sequence[GridAxis], along: int, reads: Sequence[Read], block: Block) -> None:
    """Read a square along one side and write it along the other. A spare column spreads it over the banks."""
    generator, spans, last = block.generator(stage), dict(enumerate(_cuts(grid, block.number))), len(stage.dims) - 1
    sides, corner = (stage.variables[last], stage.variables[along]), (spans[last].start, spans[along].start)
    squares = {read: block.scratch(Shape(read.array.dtype, (WARP, WARP + 1)))._replace(origin=corner) for read in reads}
    across_the_grain = dict(sorted(spans.items(), key=lambda pair: pair[0] == along))
    with block.points(stage, across_the_grain, block.threads) as point:
        for (array, at), square in squares.items():
            block.memory.store(square, tuple(point[v] for v in sides), generator.element(array, at_point(at, point)))
    barrier(block.b)
    with block.points(stage, spans, block.threads) as point:
        for (array, at), square in squares.items():
            value = block.memory.load(square, tuple(point[v] for v in sides))
            generator.provide(Read(array, at_point(at, point)), value)
        emit_elements(generator, stage, point)


class _Staged:
    """A block runs every stage on its tile. Sums that span tiles are split, and a second pass adds up the parts."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.free = [axis for axis in kernel.grid if not tiling.is_summed(axis.positions)]
        self.summed = [axis for axis in kernel.grid if tiling.is_summed(axis.positions)]
        self.free_tiles, self.summed_tiles = (math.prod(a.tiles for a in axes) for axes in (self.free, self.summed))
        roots = [root for stage in filter(kernel.accumulates, kernel.stages) for root in stage.roots]
        sums = [root.instruction for root in roots if has_totals(root)]
        affordable = max(stage.points for stage in kernel.stages) // (8 * sum(total.size for total in sums) or 1)
        self.splits = max(1, min(self.summed_tiles, 2 * RESIDENT_BLOCKS // self.free_tiles, affordable))
        self.parts = {total: ops.parameter(0, Shape(total.dtype, (self.splits, *total.dims))) for total in sums}

    def phases(self) -> Iterator[Phase]:
        writes = [output for output in self.kernel.outputs if output not in self.parts] + list(self.parts.values())
        yield Phase("tiles", self.splits * self.free_tiles, self.kernel.inputs, writes, self._emit)
        finishes: dict[Dims, Stage] = {}
        for total, parts in self.parts.items():
            stage = _sum_of_parts(total, parts)
            if finishes.setdefault(total.dims, stage) is not stage:
                finishes[total.dims].absorb(stage)
        for dims, stage in finishes.items():
            grid = tiling.reduction_grid(stage) if stage.reduced else []
            finish = Kernel([stage], 0, grid, inputs=[load.array for load in stage.loads], outputs=stage.outputs)
            yield from (phase._replace(role=(dims, phase.role)) for phase in loop_phases(finish))

    def _emit(self, block: Block) -> None:
        b, kernel = block.b, self.kernel
        split, tile = flat.unflatten(block.number, (self.splits, self.free_tiles))
        for total, parts in self.parts.items():
            block.views[total] = View(
                block.indices.advance(block.views[parts].pointer, split * total.size), total.shape
            )
        with block.steps([self.summed_tiles], Team(split, self.splits)) as ((turn,), limits), block.only(limits):
            is_later = b.compare("uge", block.indices.value(turn), self.splits) if turn.high >= self.splits else None
            cuts = [*_cuts(self.free, tile), *_cuts(self.summed, turn)]
            for stage in kernel.stages:
                spans = spans_of(stage, [*self.free, *self.summed], cuts)
                passed_on = self._add_scratch(block, stage, spans)
                emit_nest(block, stage, spans, is_later if kernel.accumulates(stage) else None)
                # A later stage may overwrite what this one reads, and the next tile reuses the scratch.
                if is_later if stage is kernel.stages[-1] else passed_on or _reads_replaceable(kernel, stage):
                    barrier(b)
                for array in passed_on:
                    block.views[array] = block.views[array]._replace(pointer=b.settle(block.views[array].pointer))

    def _add_scratch(self, block: Block, stage: Stage, spans: Sequence[Span]) -> list[Instruction]:
        """Gives the outputs that later stages read. Those that never leave the kernel get shared memory."""
        loaded = {load.array for each in self.kernel.stages for load in each.loads}
        for root in stage.roots:
            for array in root.outputs:
                if array in loaded and array not in block.views:
                    part = part_written(stage, root, array, spans)
                    scratch = block.scratch(Shape(array.dtype, tuple(span.size for span in part)))
                    block.views[array] = scratch._replace(origin=tuple(span.start for span in part))
        return [output for output in stage.outputs if output in loaded]


def _sum_of_parts(total: Instruction, parts: Instruction) -> Stage:
    initial = total.operands[1] if "to_apply" in total.attributes else ops.full(total.dtype, (), 0)
    attributes = {"dimensions": (0,), "to_apply": ops.combiner(reducing_opcode(total) or "add", total.dtype)}
    stage, needs = hero_stage(Instruction("reduce", total.shape, (parts, initial), attributes), (total,))
    stage.loads = needs[-1:]
    return stage


def _reads_replaceable(kernel: Kernel, stage: Stage) -> bool:
    """Whether a stage reads an input that another stage's result may share memory with."""
    outputs = [output for output in kernel.outputs if output not in stage.outputs]
    inputs = {load.array for load in stage.loads}.intersection(kernel.inputs)
    return not kernel.grid or any(kernel.may_overwrite(output, old) for output in outputs for old in inputs)
