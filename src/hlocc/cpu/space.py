"""The iteration space of a loop nest, reshaped so that its memory accesses are as simple as they can be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hlocc.cpu.tile import Tile
from hlocc.fusion.tiles import Point, Span
from hlocc.index.expr import Expr, Quotient, Remainder, Variable
from hlocc.index.flat import rejoin, unflatten
from hlocc.kernel.access import View
from hlocc.kernel.indices import lane_of

SHORT_ROW = 12
FEW_TESTS = 4  # up to here, a tile one trip long computes every piece and selects


@dataclass(eq=False)
class Axis:
    """One loop. The schedule fills in how it runs."""

    variable: Variable
    is_reduced: bool
    window: Span | None = None  # the part of the variable's range that is this tile's, if not all of it
    cuts: list[int] = field(default_factory=list)  # where the range splits into loops of their own
    lanes: int = 1  # trips taken at once as a vector
    jam: int = 1  # trips taken at once as copies of the body
    transposed: int = 0  # trips that read one transposed tile
    folded: int = 0  # trips whose vectors of totals are folded together, into one vector of results
    chunk: int = 0  # trips after which the totals go to memory
    streams: int = 1  # parts of the range that take turns
    is_apart: bool = False  # each of its few trips has totals of its own, so that none waits for another
    overlaps: bool = False  # the last vector steps back to be whole

    @property
    def extent(self) -> int:
        return self.window.size if self.window else self.variable.high + 1


def chunk_counts(axes: Iterable[Axis]) -> dict[Axis, int]:
    return {axis: math.ceil(axis.extent / axis.chunk) for axis in axes if axis.chunk}


def chunk_starts(counts: dict[Axis, int], number: Expr) -> dict[Axis, Expr]:
    """Where along each axis the `number`th pass over the terms starts."""
    return {axis: at * axis.chunk for axis, at in zip(counts, unflatten(number, [*counts.values()]), strict=True)}


class Access(NamedTuple):
    view: View
    position: Expr
    is_store: bool
    is_total: bool  # happens once for each reduction, not once for each term


class Space:
    """Axes, and the stage's own variables, accesses and conditions in terms of them."""

    def __init__(self, tile: Tile) -> None:
        stage = tile.stage
        self.axes: list[Axis] = []
        self.coordinates: Point = {}
        self.conditions = [condition.unclamped() for condition in stage.conditions]
        tests = Counter(variable for condition in self.conditions for variable in condition.variables)
        for position, (variable, span) in enumerate(zip(stage.variables, tile.spans, strict=True)):
            is_reduced = position in stage.reduced
            if tests[variable] > (0 if span.size > 1 else FEW_TESTS) and span.start.terms and not is_reduced:
                self.axes.append(Axis(variable, is_reduced, span))
                self.coordinates[variable] = variable.expr
            else:
                local = Variable(variable.name, 0, span.size - 1)
                self.axes += [Axis(local, is_reduced)] if span.size > 1 else []
                self.coordinates[variable] = span.start + local.expr

        rows = [(array, at, False, False) for array, at in dict.fromkeys(stage.loads) if array.size > 1]
        rows += [(array, root.at, True, root.terms is not None) for root in stage.roots for array in root.outputs]
        self.accesses = []
        for array, at, is_store, is_total in rows:
            view = tile.views[array]
            address = view.position(tuple(i.unclamped().substitute(self.coordinates) for i in at))
            self.accesses.append(Access(view, address, is_store, is_total))
        self.conditions = [condition.substitute(self.coordinates) for condition in self.conditions]
        self.counters = [counter.substitute(self.coordinates) for counter in stage.counters]

    @property
    def points(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def terms(self) -> int:
        return math.prod(axis.extent for axis in self.axes if axis.is_reduced)

    @staticmethod
    def lane_stride(access: Access, vector: Axis, lanes: int) -> int | None:
        """The distance between lanes. It can be constant within each vector though it is not along the whole axis."""
        if (stride := access.position.stride(vector.variable)) is not None:
            return stride
        block, lane = Variable("block", 0, vector.variable.high // lanes), lane_of(lanes)
        return access.position.substitute({vector.variable: block.expr * lanes + lane.expr}).stride(lane)

    def reach(self, position: Expr, axes: Iterable[Axis]) -> int:
        """How many elements apart the first and last that some axes access are."""
        return sum(abs(position.stride(axis.variable) or 0) * (axis.extent - 1) for axis in axes)

    def cuts_along(self, axis: Axis) -> list[int]:
        """Where some condition on this axis alone changes."""
        cuts = set()
        for condition in self.conditions:
            if len(condition.terms) == 1 and (step := condition.stride(axis.variable)):
                cuts.add(-(condition.offset // step) if step > 0 else condition.offset // -step + 1)
        return sorted(cut for cut in cuts if 0 < cut <= axis.variable.high)

    def split_divided_axes(self, keep: Axis | None = None) -> None:
        """Where an access divides a variable by a factor of its extent, make two loops, and the division goes."""
        while split := next((split for split in self._divisions() if split[0] is not keep), None):
            self.split(*split)

    def split(self, axis: Axis, factor: int) -> list[Axis]:
        """Make two loops of one. The inner has `factor` trips."""
        outer, inner = (Variable(axis.variable.name, 0, n - 1) for n in (axis.extent // factor, factor))
        at, parts = self.axes.index(axis), [Axis(outer, axis.is_reduced), Axis(inner, axis.is_reduced)]
        self.axes[at : at + 1] = parts
        self._substitute({axis.variable: outer.expr * factor + inner.expr})
        return parts

    def _divisions(self) -> Iterator[tuple[Axis, int]]:
        for expr in [*(access.position for access in self.accesses), *self.conditions]:
            for atom, _ in expr.terms:
                if isinstance(atom, Quotient | Remainder):
                    for axis in self.axes:
                        step = abs(atom.inner.stride(axis.variable) or 0)
                        factor = math.gcd(atom.divisor // math.gcd(atom.divisor, step), axis.extent)
                        if 1 < factor < axis.extent and not axis.window and not self.cuts_along(axis):
                            yield axis, factor

    def merge_contiguous_axes(self, keep: Axis | None = None) -> None:
        """Two loops become one if, for every access, the outer carries on where the inner stops."""
        for outer in reversed(self.axes[:-1]):
            inner = self.axes[self.axes.index(outer) + 1]
            if outer.is_reduced != inner.is_reduced or outer.window or inner.window or keep in (outer, inner):
                continue
            strides = ((a.position.stride(outer.variable), a.position.stride(inner.variable)) for a in self.accesses)
            # A short row may join a loop that is cut into ranges, as the colours of an image join its columns.
            ranges = [c for c in self.conditions if len(c.terms) == 1 and c.stride(outer.variable) in (1, -1)]
            ranges = ranges if inner.extent <= SHORT_ROW and inner is self.axes[-1] else []
            others = [expr for expr in (*self.conditions, *self.counters) if expr not in ranges]
            if any({outer.variable, inner.variable} & expr.variables for expr in others):
                continue
            if all(small is not None and big == small * inner.extent for big, small in strides):
                both = Variable(outer.variable.name, 0, outer.extent * inner.extent - 1)
                self.conditions = [c for c in self.conditions if c not in ranges]
                for step, offset in ((c.stride(outer.variable) or 0, c.offset) for c in ranges):
                    self.conditions.append(both.expr * step + offset * inner.extent + (step < 0) * (inner.extent - 1))
                at = self.axes.index(outer)
                self.axes[at : at + 2] = [Axis(both, outer.is_reduced)]
                self._substitute({outer.variable: both.expr // inner.extent, inner.variable: both.expr % inner.extent})

    def _substitute(self, values: Point) -> None:
        self.coordinates = {variable: expr.substitute(values) for variable, expr in self.coordinates.items()}
        self.accesses = [a._replace(position=rejoin(a.position.substitute(values))) for a in self.accesses]
        self.conditions = [condition.substitute(values) for condition in self.conditions]
        self.counters = [counter.substitute(values) for counter in self.counters]
