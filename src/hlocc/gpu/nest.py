"""One stage on one tile: elementwise results, and reductions along rows or columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hlocc.fusion.stage import Root, Stage
from hlocc.fusion.tiles import Point, Span, at_point
from hlocc.gpu import coalescing
from hlocc.gpu.block import WARP, Block, Team, barrier, power_above, power_below, shuffle
from hlocc.gpu.launches import THREADS
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.index.expr import constant, variables_of
from hlocc.kernel import shuffles
from hlocc.kernel.access import Store
from hlocc.kernel.builder import Variable
from hlocc.kernel.generator import Generator, reducing_opcode
from hlocc.kernel.indices import lane_of
from hlocc.kernel.ir import Value

LONG_SUM = 256  # terms for one thread, beyond which a float sum is taken in blocks

Totals = dict[Root, list[Variable]]


def has_totals(root: Root) -> bool:
    return bool(root.terms and variables_of(root.terms))


def emit_elements(generator: Generator, stage: Stage, point: Point) -> None:
    """Write the stage's elementwise results. All is read first, as outputs may share memory with inputs."""
    stores = []
    for root in stage.roots:
        if not has_totals(root):
            at = at_point(root.at, point)
            if root.terms is None:
                array, index = root.source or (root.instruction, root.at)
                values = [generator.element(array, at_point(index, point))]
            else:  # a reduction of one term
                values = generator.accumulate(root.instruction, generator.start(root.instruction), at, root.terms)
            views = (generator.views.get(output) for output in root.outputs)
            stores += [Store(view, view.position(at), x) for view, x in zip(views, values, strict=True) if view]
    generator.memory.store_all(stores)


def emit_nest(block: Block, stage: Stage, spans: Sequence[Span], resumes: Value | None = None) -> None:
    """If `resumes` is true, reductions add to what their outputs hold."""
    fastest = coalescing.fastest_loop(stage)
    ordered = dict(sorted(enumerate(spans), key=lambda pair: pair[0] == fastest))
    lanes = coalescing.lanes_along(stage, fastest) if math.prod(span.size for span in spans) >= 2 * THREADS else 1
    lanes = math.gcd(lanes, 1 if fastest is None else spans[fastest].size)
    if stage.reduced:
        _Reduction(block, stage, ordered, lanes, fastest in stage.reduced).emit(resumes)
    else:
        with block.points(stage, ordered, block.threads, lanes) as point:
            emit_elements(block.generator(stage), stage, point)


class _Reduction:
    """Threads form a rectangle: some `along` the terms of a result, and some `across` the results.

    Neighbours lie along a row, or across columns. The order in which terms are combined depends on shapes alone.
    """

    def __init__(self, block: Block, stage: Stage, spans: dict[int, Span], lanes: int, is_row: bool) -> None:
        self.block, self.b, self.stage, self.generator = block, block.b, stage, block.generator(stage)
        self.kept = {p: span for p, span in spans.items() if p not in stage.reduced}
        self.summed = {p: span for p, span in spans.items() if p in stage.reduced}
        self.lanes, self.is_row = lanes, is_row
        self.result_lanes, self.term_lanes = (1, lanes) if is_row else (lanes, 1)
        results = math.prod(span.size for span in self.kept.values()) // self.result_lanes
        self.terms = math.prod(span.size for span in self.summed.values()) // self.term_lanes

        along = 1 if stage.whole else min(max(THREADS // power_above(results), 1), power_above(self.terms))
        if is_row:
            along = max(along, min(WARP, power_below(self.terms // 2)))
        across, thread = THREADS // along, block.thread
        self.along = Team(thread % along if is_row else thread // across, along)
        self.across = Team(thread // along if is_row else thread % across, across)
        self.spacing = 1 if is_row else across  # between threads that are neighbours along the terms

    def emit(self, resumes: Value | None) -> None:
        b, block, generator = self.b, self.block, self.generator
        with block.tile_steps(self.stage, self.kept, self.across, self.result_lanes) as (outer, limits):
            totals = self._new_totals()
            with block.only(limits), self._terms(totals) as (inner, running):
                point = outer | inner
                for root, variables in running.items():
                    at, term = at_point(root.at, point), at_point(root.terms or (), point)
                    _set(variables, generator.accumulate(root.instruction, _get(variables), at, term))
                emit_elements(generator, self.stage, point)
            results = {root: self._gathered(root.instruction, _get(variables)) for root, variables in totals.items()}
            with block.only([*limits, (self.along.member, 1)]):
                for root, values in results.items():
                    at = at_point(root.at, outer)
                    for output, value in zip(root.outputs, values, strict=True):
                        if view := block.views.get(output):
                            if resumes:
                                resumed = self._combine(output, block.memory.load(view, at), value)
                                value = b.select(resumes, resumed, value)
                            block.memory.store(view, at, value)

    def _new_totals(self) -> Totals:
        b, roots = self.b, filter(has_totals, self.stage.roots)
        return {r: [b.variable(b.splat(x, self.lanes)) for x in self.generator.start(r.instruction)] for r in roots}

    def _combine(self, reduction: Instruction, x: Value, y: Value) -> Value:
        return self.generator.combine(reduction, [x], [y])[0]

    @contextmanager
    def _terms(self, totals: Totals) -> Iterator[tuple[Point, Totals]]:
        """Loop over this thread's terms. Long float sums are blocked, so that their error grows slowly."""
        stage, trips = self.stage, self.terms // self.along.size
        sums = (root.instruction for root in totals if reducing_opcode(root.instruction) == "add")
        if trips <= LONG_SUM or stage.whole or not any(total.dtype.is_float for total in sums):
            with self.block.points(stage, self.summed, self.along, self.term_lanes) as point:
                yield point, totals
            return
        # Each thread plays several members of a larger team in turn, with totals of their own.
        turns = power_below(math.isqrt(trips))
        with self.block.indices.loop("sum", 0, turns) as turn:
            partial, team = (
                self._new_totals(),
                Team(turn * self.along.size + self.along.member, turns * self.along.size),
            )
            with self.block.points(stage, self.summed, team, self.term_lanes) as point:
                yield point, partial
            for root, variables in totals.items():
                _set(variables, self.generator.combine(root.instruction, _get(variables), _get(partial[root])))

    def _gathered(self, reduction: Instruction, values: list[Value]) -> list[Value]:
        """Combine the lanes, the threads of a warp and the warps. The first thread along the terms gets the result."""
        if self.stage.whole:
            return values
        b, block, (total,) = self.b, self.block, values
        if self.is_row:
            total = shuffles.fold(b, total, lambda x, y: self._combine(reduction, x, y))
        in_warp = min(self.along.size, max(WARP // self.spacing, 1))
        for level in range(in_warp.bit_length() - 1):
            total = self._combine(reduction, total, shuffle(b, "bfly", total, self.spacing << level))
        if (parts := self.along.size // in_warp) == 1:
            return [total]

        top, exchange = (
            block.shared_top,
            block.scratch(Shape(reduction.dtype, (parts, self.across.size, total.type.lanes))),
        )
        block.shared_top, mine = top, (self.across.member, lane_of(total.type.lanes).expr)
        with block.only([(self.along.member % in_warp, 1)]):
            block.memory.store(exchange, (self.along.member // in_warp, *mine), total)
        barrier(b)
        total, *others = (block.memory.load(exchange, (constant(part), *mine)) for part in range(parts))
        for other in others:
            total = self._combine(reduction, total, other)
        barrier(b)
        return [total]


def _get(variables: Sequence[Variable]) -> list[Value]:
    return [variable.get() for variable in variables]


def _set(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.set(value)
