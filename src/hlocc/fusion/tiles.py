"""The part of a stage's loops that one tile covers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.fusion.kernel import GridAxis
from hlocc.fusion.stage import Root, Stage
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import ZERO, Expr, Index, Variable


class Span(NamedTuple):
    start: Expr
    size: int


Point = dict[Variable, Expr]


def at_point(index: Index, point: Point) -> Index:
    return tuple([position.substitute(point) for position in index])


def spans_of(stage: Stage, grid: Sequence[GridAxis], cuts: Sequence[Span]) -> list[Span]:
    """For each of a stage's loops, given the span along each axis of the grid."""
    spans = [Span(ZERO, n) for n in stage.dims]
    for axis, cut in zip(grid, cuts, strict=True):
        spans[axis.positions[stage]] = cut
    return spans


def part_written(stage: Stage, root: Root, array: Instruction, spans: Sequence[Span]) -> list[Span]:
    by_step = {variable.expr: span for variable, span in zip(stage.variables, spans, strict=True)}
    return [
        by_step[i] if i in by_step and i.high + 1 == n else Span(ZERO, n)
        for i, n in zip(root.at, array.dims, strict=True)
    ]
