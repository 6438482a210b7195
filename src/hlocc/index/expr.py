"""Quasi-affine expressions that know their range and simplify as they are built."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

_serials = itertools.count()
_NO_VARIABLES: frozenset[Variable] = frozenset()


class Atom:
    """A part of an expression that is not a sum. It lies in `low..high`, both included."""

    __slots__ = ("_hash", "high", "key", "low", "variables")

    def __init__(self, key: tuple[Any, ...], low: int, high: int, variables: frozenset[Variable]) -> None:
        self.key, self.low, self.high, self.variables = key, low, high, variables
        self._hash = hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)

    @property
    def expr(self) -> Expr:
        return constant(self.low) if self.low == self.high else Expr(((self, 1),), 0)

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        raise NotImplementedError


class Variable(Atom):
    """A loop counter, or any integer that is known only at run time."""

    __slots__ = ("__weakref__", "name")

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name = name
        super().__init__((0, next(_serials)), low, high, frozenset())
        self.variables = frozenset([self])

    def __repr__(self) -> str:
        return self.name

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return values.get(self) or self.expr


class Lane(Variable):
    """The position within a vector. An expression that holds it stands for `high + 1` numbers at once."""

    __slots__ = ()


class Quotient(Atom):
    """`inner // divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Expr, divisor: int) -> None:
        self.inner, self.divisor = inner, divisor
        super().__init__((1, divisor, inner.key), inner.low // divisor, inner.high // divisor, inner.variables)

    def __repr__(self) -> str:
        return f"(({self.inner}) // {self.divisor})"

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return self.inner.substitute(values) // self.divisor


class Remainder(Atom):
    """`inner % divisor`, where `inner` is never negative."""

    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Expr, divisor: int) -> None:
        self.inner, self.divisor = inner, divisor
        super().__init__((2, divisor, inner.key), 0, divisor - 1, inner.variables)

    def __repr__(self) -> str:
        return f"(({self.inner}) % {self.divisor})"

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return self.inner.substitute(values) % self.divisor


class Clamp(Atom):
    """`inner`, held within `low..high`."""

    __slots__ = ("inner",)

    def __init__(self, inner: Expr, low: int, high: int) -> None:
        self.inner = inner
        super().__init__((3, low, high, inner.key), low, high, inner.variables)

    def __repr__(self) -> str:
        return f"clamp({self.inner}, {self.low}, {self.high})"

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        return self.inner.substitute(values).clamp(self.low, self.high)


class Lookup(Atom):
    """An element of an integer array, held within `low..high`. The algebra never looks inside `array`."""

    __slots__ = ("array", "index")

    def __init__(self, array: Any, index: Index, low: int, high: int) -> None:
        self.array, self.index = array, index
        key = (4, low, high, id(array), tuple(position.key for position in index))
        super().__init__(key, low, high, variables_of(index))

    def __repr__(self) -> str:
        return f"{self.array}{list(self.index)}"

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        index = tuple(position.substitute(values) for position in self.index)
        return Lookup(self.array, index, self.low, self.high).expr


Terms = tuple[tuple[Atom, int], ...]


class Expr:
    """`offset + sum(coefficient * atom)`, with the terms in a canonical order."""

    __slots__ = ("_hash", "high", "key", "low", "offset", "terms", "variables")

    def __init__(self, terms: Terms, offset: int) -> None:
        self.terms, self.offset = terms, offset
        low = high = offset
        variables, key, digest = _NO_VARIABLES, [], 0
        for atom, coefficient in terms:
            if coefficient > 0:
                low, high = low + coefficient * atom.low, high + coefficient * atom.high
            else:
                low, high = low + coefficient * atom.high, high + coefficient * atom.low
            variables = variables | atom.variables if variables else atom.variables
            key.append((atom.key, coefficient))
            digest += atom._hash * coefficient
        self.low, self.high, self.variables = low, high, variables
        self.key: tuple[Any, ...] = (offset, *key)
        self._hash = digest + offset

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.key == other.key)

    def __repr__(self) -> str:
        parts = [repr(atom) if coefficient == 1 else f"{coefficient}*{atom}" for atom, coefficient in self.terms]
        return " + ".join([*parts, str(self.offset)] if self.offset or not parts else parts)

    @property
    def lane(self) -> Lane | None:
        for variable in self.variables:
            if type(variable) is Lane:
                return variable
        return None

    def stride(self, variable: Variable) -> int | None:
        """How far one step of `variable` moves the value, or None if that varies."""
        stride = 0
        if variable in self.variables:
            for atom, coefficient in self.terms:
                if atom is variable:
                    stride = coefficient
                elif variable in atom.variables:
                    return None
        return stride

    def substitute(self, values: Mapping[Variable, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        if len(self.terms) == 1:
            ((atom, weight),) = self.terms
            return atom.substitute(values) * weight + self.offset
        return weighted_sum([(atom.substitute(values), weight) for atom, weight in self.terms], self.offset)

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return Expr(self.terms, self.offset + other) if other else self
        if not other.terms:
            return self + other.offset
        return weighted_sum([(self, 1), (other, 1)]) if self.terms else other + self.offset

    __radd__ = __add__

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __rsub__(self, other: int) -> Expr:
        return self * -1 + other

    def __mul__(self, factor: int) -> Expr:
        if factor in (0, 1):
            return self if factor else ZERO
        return Expr(tuple([(atom, coefficient * factor) for atom, coefficient in self.terms]), self.offset * factor)

    def __floordiv__(self, divisor: int) -> Expr:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if coarse := rest._coarsen(divisor):
            factor, steps, _ = coarse
            return whole + steps // (divisor // factor)
        if len(rest.terms) == 1 and rest.terms[0][1] == 1:
            atom = rest.terms[0][0]
            if isinstance(atom, Quotient):  # (x // a + k) // b = (x + k*a) // (a*b)
                return whole + (atom.inner + rest.offset * atom.divisor) // (atom.divisor * divisor)
            if isinstance(atom, Remainder) and not rest.offset and atom.divisor % divisor == 0:
                return whole + atom.inner // divisor % (atom.divisor // divisor)  # x % (a*b) // b = x // b % a
        return whole + Quotient(rest, divisor).expr

    def __mod__(self, divisor: int) -> Expr:
        _, rest = self._split(divisor)
        if rest.high < divisor:
            return rest
        if coarse := rest._coarsen(divisor):
            factor, steps, fine = coarse
            return steps % (divisor // factor) * factor + fine
        for atom, coefficient in rest.terms:
            if isinstance(atom, Remainder) and atom.divisor % divisor == 0:  # (x % (a*b) + y) % b = (x + y) % b
                return (rest + (atom.inner - atom.expr) * coefficient) % divisor
        return Remainder(rest, divisor).expr

    def clamp(self, low: int, high: int) -> Expr:
        if low <= self.low and self.high <= high:
            return self
        return Clamp(self, min(max(self.low, low), high), max(min(self.high, high), low)).expr

    def unclamped(self) -> Expr:
        """What this is wherever no clamp bites."""
        if not any(isinstance(atom, Clamp) for atom, _ in self.terms):
            return self
        parts = [(a.inner.unclamped() if isinstance(a, Clamp) else a.expr, weight) for a, weight in self.terms]
        return weighted_sum(parts, self.offset)

    def _split(self, divisor: int) -> tuple[Expr, Expr]:
        """`whole, rest` with self = divisor * whole + rest, where the least `rest` is in `0..divisor - 1`."""
        rest = Expr(tuple([term for term in self.terms if term[1] % divisor]), self.offset)
        carried = rest.low // divisor
        whole = tuple([(atom, weight // divisor) for atom, weight in self.terms if weight % divisor == 0])
        return Expr(whole, carried), rest + -carried * divisor

    def _coarsen(self, divisor: int) -> tuple[int, Expr, Expr] | None:
        """A factor of `divisor`, `steps` and `fine`, with self = factor * steps + fine and 0 <= fine < factor."""
        factors, common = [], divisor
        for weight in sorted((abs(weight) for _, weight in self.terms), reverse=True):
            common = math.gcd(common, weight)
            factors.append(common)
        for factor in factors:
            if 1 < factor < divisor:
                steps, fine = self._split(factor)
                if fine.high < factor:
                    return factor, steps, fine
        return None


Index = tuple[Expr, ...]


def constant(value: int) -> Expr:
    return Expr((), value)


ZERO = constant(0)


def weighted_sum(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    weights: dict[Atom, int] = {}
    for part, factor in parts:
        offset += part.offset * factor
        for atom, coefficient in part.terms:
            weights[atom] = weights.get(atom, 0) + coefficient * factor
    terms = [term for term in weights.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: term[0].key)
    return Expr(tuple(terms), offset)


def variables_of(index: Iterable[Expr]) -> frozenset[Variable]:
    return frozenset[Variable]().union(*[position.variables for position in index])
