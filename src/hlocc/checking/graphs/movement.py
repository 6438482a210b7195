"""Makers of ops that move elements to places known in advance."""

from __future__ import annotations

import math

from hlocc.checking.graphs.scope import Scope, build, maker
from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding, Range
from hlocc.hlo.graph import Instruction
from hlocc.hlo.opcodes import NUMBERS
from hlocc.hlo.shapes import Layout, Shape


@maker(4, "broadcast")
def broadcast(scope: Scope) -> Instruction | None:
    x = scope.pick()
    added = scope.dims(scope.random.randint(1, 2), 2 * scope.theme.elements // max(x.size, 1))
    rank = x.shape.rank + len(added)
    places = sorted(scope.random.sample(range(rank), x.shape.rank))
    old, new = iter(x.dims), iter(added)
    dims = [next(old if d in places else new) for d in range(rank)]
    return ops.broadcast(x, dims, places) if scope.fits(dims) else None


@maker(5, "reshape")
def reshape(scope: Scope) -> Instruction:
    """Merge or split neighbours, add a dimension of 1, or factor the size afresh."""
    x = scope.pick()
    dims = list(x.dims)
    if not x.size:
        return ops.reshape(x, scope.shuffled([0, *scope.dims(scope.random.randint(0, 2), 16)]))
    for _ in range(scope.random.randint(1, 3)):
        start = scope.random.randint(0, len(dims))
        end = min(start + scope.random.choice([0, 1, 1, 2, 2, 6]), len(dims))
        size = math.prod(dims[start:end])
        factor = scope.random.choice([n for n in range(1, min(size, 130) + 1) if size % n == 0])
        dims[start:end] = scope.shuffled([factor, size // factor]) if scope.chance(0.55) and len(dims) < 5 else [size]
    if scope.chance(0.3) or len(dims) > 5:
        dims = [n for n in dims if n != 1]
    return ops.reshape(x, dims)


@maker(5, "transpose")
def transpose(scope: Scope) -> Instruction:
    x = scope.pick(rank=2)
    order = scope.shuffled(range(x.shape.rank))
    return ops.transpose(x, order[::-1] if list(order) == sorted(order) else order)


@maker(1.5, "reverse")
def reverse(scope: Scope) -> Instruction:
    x = scope.pick(rank=1)
    return ops.reverse(x, scope.subset(range(x.shape.rank), 0.6))


@maker(4, "slice")
def slice_array(scope: Scope) -> Instruction:
    x = scope.pick(rank=1)

    def bounds(size: int) -> Range:
        if scope.chance(0.35) or size == 0:
            return Range(0, size)
        start = scope.random.randrange(min(size, scope.random.choice([1, 3, size])))
        least = start + (not scope.theme.has_empties)
        limit = scope.random.randint(max(least, size - scope.random.choice([0, 3, size])), size)
        return Range(start, limit, scope.random.choice([1, 1, 1, 2, 3]))

    return ops.slice_of(x, map(bounds, x.dims))


@maker(3, "pad")
def pad(scope: Scope) -> Instruction | None:
    x = scope.pick(rank=1)

    def padding() -> Padding:
        low, high = scope.random.choices([0, 1, 1, 2, 3, 9, 17, -1, -2], k=2)
        return Padding(0, 0) if scope.chance(0.35) else Padding(low, high, scope.random.choice([0, 0, 0, 0, 1, 2]))

    padded = ops.pad(x, scope.like(x.dtype, ()), [padding() for _ in x.dims])
    return padded if min(padded.dims) >= (not scope.theme.has_empties) and scope.fits(padded.dims) else None


@maker(3, "concatenate")
def concatenate(scope: Scope) -> Instruction | None:
    x = scope.pick(rank=1)
    axis = scope.random.randrange(x.shape.rank)
    sizes = [
        x.dims[axis] if scope.chance(0.4) else scope.size(x.dims[axis] + 2) for _ in range(scope.random.randint(1, 3))
    ]
    if not scope.fits([*x.dims[:axis], x.dims[axis] + sum(sizes), *x.dims[axis + 1 :]]):
        return None
    parts = [x, *(scope.like(x.dtype, (*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes)]
    scope.random.shuffle(parts)
    return ops.concatenate(parts, axis)


@maker(1, "slice", "pad")
def stencil(scope: Scope) -> Instruction:
    """Combine an array with shifted copies of itself."""
    x = total = scope.pick(NUMBERS, rank=1)
    padded = ops.pad(x, scope.constant(x.dtype), [Padding(1, 1)] * x.shape.rank)
    for _ in range(scope.random.randint(1, 3)):
        shifts = scope.random.choices(range(3), k=x.shape.rank)
        shifted = ops.slice_of(padded, [Range(shift, shift + n) for shift, n in zip(shifts, x.dims, strict=True)])
        total = ops.elementwise(scope.random.choice(["add", "subtract"]), total, shifted)
    return total


@maker(0.7, "iota")
def iota(scope: Scope) -> Instruction:
    dims = scope.pick(rank=1).dims
    return ops.iota(scope.dtype(NUMBERS), dims, scope.random.randrange(len(dims)))


@maker(0.4, "copy", "opt-barrier")
def identity(scope: Scope) -> Instruction:
    x = scope.pick() if scope.chance(0.7) else ops.make_tuple([scope.pick(), scope.pick()])
    return build(scope.random.choice(["copy", "opt-barrier"]), x.shape.without_layout(), x)


@maker(0.3, "bitcast")
def bitcast(scope: Scope) -> Instruction:
    """Copy into another layout, and read that memory as row-major."""
    x = scope.pick(rank=2)
    order = scope.shuffled(range(x.shape.rank))
    layout = None if list(order) == sorted(order) else Layout(order[::-1])
    dims = tuple(x.dims[d] for d in order) if scope.chance(0.5) else (x.size,)
    return build("bitcast", Shape(x.dtype, dims), build("copy", Shape(x.dtype, x.dims, layout), x))
