"""Turns index expressions into values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from hlocc.index.expr import Atom, Clamp, Expr, Lane, Lookup, Quotient, Remainder, Variable, constant
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I32, I64, Pointer, Type, Value


@cache
def lane_of(lanes: int) -> Lane:
    return Lane("lane", 0, lanes - 1)


def vector_runs(lanes: int, width: int) -> list[tuple[int, int]]:
    """Split a vector into starts and lengths, each a power of two or under one register of `width` lanes.

    LLVM takes any other vector apart, lane by lane, wherever it lives from one block to the next.
    """
    runs, start = [], 0
    while left := lanes - start:
        runs.append((start, left if left < width else 1 << left.bit_length() - 1))
        start += runs[-1][1]
    return runs


def whole_runs(lanes: int, width: int) -> list[tuple[int, int]]:
    """The same where lanes may be computed twice: a ragged end steps back to fill its register."""
    runs = vector_runs(lanes, width)
    if lanes > width > runs[-1][1] and runs[-1][1].bit_count() > 1:
        runs[-1] = lanes - width, width
    return runs


def _narrowest(low: int, high: int) -> Type:
    return I32 if low >= -(1 << 31) and high < 1 << 31 else I64


class Indices:
    """Knows the value of each variable. Scalars have the builder's index type; vectors are 32-bit if that fits."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._values: dict[Atom, Value] = {}
        self.look_up: Callable[[Lookup], Value]  # gives the element that an index is read from

    def symbol(self, name: str, value: Value, low: int, high: int) -> Expr:
        """An expression for a scalar that the caller knows to lie in `low..high`."""
        variable = Variable(name, low, high)
        self._values[variable] = value
        return variable.expr

    @contextmanager
    def loop(self, name: str, start: Expr | int, stop: Expr | int) -> Iterator[Expr]:
        first, last = (constant(bound) if isinstance(bound, int) else bound for bound in (start, stop))
        if not (trips := last - first).terms and trips.offset == 1:
            yield first
        else:
            with self.b.loop(name, self.value(first), self.value(last)) as counter:
                yield self.symbol(name, counter, first.low, max(last.high - 1, first.low))

    def blocks(self, size: int, step: int, streams: int = 1) -> Iterator[tuple[Expr, int]]:
        """Loop over `0..size` in whole steps, then take what is left. Gives each block's start and length."""
        whole, rest = divmod(size, step)
        if whole:
            with self.loop("block", 0, whole) as block:
                yield self.dealt(block, whole, streams) * step, step
        if rest:
            yield constant(whole * step), rest

    def dealt(self, trip: Expr, trips: int, streams: int) -> Expr:
        """The trips of a loop in another order: its range is cut into `streams` parts, which take turns."""
        if streams == 1 or trips < 2 * streams:
            return trip
        (length, longer), stream = divmod(trips, streams), trip % streams
        return self.symbol(
            "dealt", self.value(stream * length + stream.clamp(0, longer) + trip // streams), 0, trips - 1
        )

    def run(self, name: str, start: Expr, length: int, limit: int) -> AbstractContextManager[Expr]:
        """A loop of `length` trips from `start`, which stops short at `limit`."""
        return self.loop(name, start, (start + length).clamp(0, limit))

    def value(self, expr: Expr) -> Value:
        scalars, vectors = self._parts(expr)
        total = self.b.constant(self.b.index_type, 0)
        for k, part in enumerate(scalars):
            total = total + part if k else part
        total += expr.offset
        if not vectors:
            return total
        type = _narrowest(expr.low, expr.high)
        return self._vector_sum(vectors, type) + self.b.resize(total, type, signed=True)

    def advance(self, pointer: Pointer, expr: Expr) -> Pointer:
        """`pointer + expr`, in steps from the outermost loop inwards so that each is hoisted and shared."""
        scalars, vectors = self._parts(expr)
        for part in scalars:
            pointer = self.b.advance(pointer, part)
        pointer = self.b.advance(pointer, expr.offset)
        if vectors:
            reach = sum(abs(weight) * max(abs(atom.low), atom.high) for atom, weight in expr.terms)
            pointer = self.b.advance(pointer, self._vector_sum(vectors, _narrowest(0, reach)))
        return pointer

    def _parts(self, expr: Expr) -> tuple[list[Value], list[tuple[Value, int]]]:
        """The scalar terms, multiplied out and from the outermost inwards, and the vector terms."""
        terms = [(self._atom(atom), weight) for atom, weight in expr.terms]
        scalars = [value * weight for value, weight in terms if value.type.lanes == 1]
        scalars.sort(key=lambda value: value.block.depth)
        return scalars, [term for term in terms if term[0].type.lanes > 1]

    def _vector_sum(self, terms: list[tuple[Value, int]], type: Type) -> Value:
        first, *others = (self.b.resize(value, type, signed=True) * weight for value, weight in terms)
        return sum(others, first)

    def _atom(self, atom: Atom) -> Value:
        value = self._values.get(atom)
        if value is None or not value.block.is_open:
            value = self._values[atom] = self._compute(atom)
        return value

    def _compute(self, atom: Atom) -> Value:
        b = self.b
        match atom:
            case Lane():
                return b.vector(I32, range(atom.high + 1))
            case Quotient():
                return b.binary("udiv", self.value(atom.inner), atom.divisor)
            case Remainder():
                return b.binary("urem", self.value(atom.inner), atom.divisor)
            case Clamp():
                value = self.value(atom.inner)
                value = b.intrinsic("smax", value, atom.low) if atom.inner.low < atom.low else value
                return b.intrinsic("smin", value, atom.high) if atom.inner.high > atom.high else value
            case Lookup():
                value = self.look_up(atom)
                value = b.intrinsic("smax", value, 0) if atom.array.dtype.is_signed else value
                if atom.high < atom.array.dtype.limits[1]:
                    value = b.intrinsic("umin", value, atom.high)
                type = b.index_type if value.type.lanes == 1 else _narrowest(0, atom.high)
                return b.resize(value, type, signed=False)
        raise AssertionError(f"{atom} has no value here")
