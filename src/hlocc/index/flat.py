"""Between an index and a position in row-major order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hlocc.index.expr import ZERO, Expr, Index, Quotient, Remainder, weighted_sum


def strides_of(dims: Sequence[int]) -> list[int]:
    return [math.prod(dims[d + 1 :]) for d in range(len(dims))]


def flatten(index: Sequence[Expr], dims: Sequence[int]) -> Expr:
    if len(index) == 1:
        return index[0]
    return rejoin(weighted_sum(zip(index, strides_of(dims), strict=True)))


def unflatten(position: Expr, dims: Sequence[int]) -> Index:
    """The index at `position`, which the caller knows to be in bounds."""
    index = []
    outermost = True
    for size, stride in zip(dims, strides_of(dims), strict=True):
        if size == 1:
            index.append(ZERO)
        else:
            steps = position // stride if stride > 1 else position
            index.append(steps if outermost else steps % size)
            outermost = False
    return tuple(index)


def reshape(index: Index, dims: Sequence[int], new_dims: Sequence[int]) -> Index:
    """The same element's index under `new_dims`. Dimensions that the two shapes share pass through untouched."""
    result: list[Expr] = []
    first = 0
    while len(result) < len(new_dims):
        new_first = len(result)
        if new_dims[new_first] == 1:
            result.append(ZERO)
            continue
        last, new_last, size, new_size = first, new_first + 1, 1, new_dims[new_first]
        while size != new_size:
            if size < new_size:
                size, last = size * dims[last], last + 1
            else:
                new_size, new_last = new_size * new_dims[new_last], new_last + 1
        result += unflatten(flatten(index[first:last], dims[first:last]), new_dims[new_first:new_last])
        first = last
    return tuple(result)


def rejoin(expr: Expr) -> Expr:
    """c * (x // c) + x % c -> x"""
    for atom, weight in expr.terms:
        if isinstance(atom, Remainder):
            for quotient in _spellings(atom.inner, atom.divisor):
                multiple = quotient * (atom.divisor * weight)
                if all(term in expr.terms for term in multiple.terms):
                    return rejoin(expr - multiple + (atom.inner - atom.expr) * weight)
    return expr


def _spellings(x: Expr, divisor: int) -> Iterator[Expr]:
    """Of x // divisor: (y // a + z) // c is also (y + a * z) // (a * c)."""
    yield x // divisor
    for atom, weight in x.terms:
        if isinstance(atom, Quotient) and weight == 1:
            yield (atom.inner + (x - atom.expr) * atom.divisor) // (atom.divisor * divisor)
