"""Makers of reductions, windows and sorts. Reducers are associative and commutative, and start from an identity."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlocc.checking.graphs.scope import Scope, build, maker
from hlocc.hlo import ops
from hlocc.hlo.attributes import WindowDimension
from hlocc.hlo.dtypes import S32, DType
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import FLOATS, REALS
from hlocc.hlo.shapes import Dims, Shape, tuple_shape
from hlocc.reference.numbers import convert, widest
from hlocc.reference.reduction import as_monoid
from hlocc.reference.windows import window_counts

# The evaluator takes a step for each element that meets a reducer which it does not know.
_LONGEST_UNKNOWN_REDUCTION = 300


def _combining_opcodes(dtype: DType) -> list[str]:
    if dtype.is_complex:
        return ["add"]
    if dtype.kind == "pred":
        return ["and", "or", "xor", "maximum"]
    if dtype.is_float and dtype.bits < 16:  # Sums this short overflow at once, and one of these types has no zero.
        return ["maximum", "minimum"]
    return [*["add"] * 7, "maximum", "maximum", "minimum", "multiply", *(["and", "or", "xor"] * dtype.is_integer)]


def _identity(opcode: str, dtype: DType) -> Instruction:
    monoid = as_monoid(ops.combiner(opcode, dtype))
    assert monoid
    identity = convert(monoid.identity, dtype)
    if dtype.is_float and math.isnan(widest(identity)):  # The type has no infinity.
        every = widest(np.arange(256, dtype=np.uint8).view(dtype.numpy))
        identity = convert(np.asarray(np.nanmin(every) if opcode == "maximum" else np.nanmax(every)), dtype)
    return ops.full(dtype, (), 0) if opcode == "add" else ops.constant(identity)


def random_combiner(scope: Scope, dtypes: Sequence[DType]) -> tuple[Computation, list[Instruction]]:
    """A reducer that treats each of its arrays apart, and identities for it."""
    opcodes = [scope.random.choice(_combining_opcodes(dtype)) for dtype in dtypes]

    def body(*scalars: Instruction) -> Instruction:
        pairs = [scope.random.sample(scalars[k :: len(dtypes)], 2) for k in range(len(dtypes))]
        results = [ops.elementwise(opcode, *pair) for opcode, pair in zip(opcodes, pairs, strict=True)]
        return ops.make_tuple(results) if len(results) > 1 else results[0]

    combiner = ops.computation("_".join(opcodes), [Shape(dtype) for dtype in dtypes] * 2, body)
    return combiner, [_identity(opcode, dtype) for opcode, dtype in zip(opcodes, dtypes, strict=True)]


def _results(arrays: Sequence[Instruction], dims: Dims) -> Shape:
    shapes = [Shape(x.dtype, dims) for x in arrays]
    return tuple_shape(shapes) if len(shapes) > 1 else shapes[0]


def _without(dims: Dims, axes: Sequence[int]) -> Dims:
    return tuple(n for d, n in enumerate(dims) if d not in axes)


def _reduce(scope: Scope, arrays: Sequence[Instruction], axes: Dims) -> Instruction:
    combiner, inits = random_combiner(scope, [x.dtype for x in arrays])
    if combiner.root.opcode in ("maximum", "minimum", "and", "or") and scope.chance(0.2):
        inits = [scope.like(arrays[0].dtype, ())]  # These do not care how often they meet a value.
    shape = _results(arrays, _without(arrays[0].dims, axes))
    return build("reduce", shape, *arrays, *inits, dimensions=axes, to_apply=combiner)


def _random_axes(scope: Scope, rank: int) -> Dims:
    return scope.random.choice([(rank - 1,), (rank - 1,), (0,), scope.subset(range(rank)), tuple(range(rank))])


@maker(7, "reduce")
def reduce(scope: Scope) -> Instruction:
    x = scope.pick(rank=1)
    axes = _random_axes(scope, x.shape.rank)
    is_variadic = scope.chance(0.08) and math.prod(x.dims[d] for d in axes) <= _LONGEST_UNKNOWN_REDUCTION
    return _reduce(scope, [x, scope.like(scope.dtype(), x.dims)] if is_variadic else [x], axes)


@maker(4, "reduce")
def normalise(scope: Scope) -> Instruction:
    """Reduce, broadcast back and combine, once or twice over the same axes, as softmax and layer norm do."""
    x = scope.pick(REALS, rank=1)
    axes = _random_axes(scope, x.shape.rank)
    for _ in range(scope.random.randint(1, 2)):
        total = _reduce(scope, [x], axes)
        scope.values.append(total)
        spread = ops.broadcast(total, x.dims, _without(tuple(range(x.shape.rank)), axes))
        x = ops.elementwise(scope.random.choice(["subtract", "subtract", "multiply", "maximum", "divide"]), x, spread)
        if x.dtype.is_float and total["to_apply"].root.opcode == "maximum" and scope.chance(0.5):
            x = ops.elementwise("exponential", x)
    return x


@maker(0.8, "reduce")
def arg_extreme(scope: Scope) -> Instruction | None:
    """Argmax or argmin. NaN wins, and the lower index wins a tie."""
    x = scope.pick(REALS, rank=1, exact=True)
    axis, direction = scope.random.randrange(x.shape.rank), scope.random.choice(["GT", "LT"])
    if x.dims[axis] > _LONGEST_UNKNOWN_REDUCTION:
        return None

    def body(a: Instruction, i: Instruction, b: Instruction, j: Instruction) -> Instruction:
        a_is_nan, b_is_nan = ops.compare("NE", a, a), ops.compare("NE", b, b)
        is_tie = ops.elementwise("or", ops.compare("EQ", a, b), ops.elementwise("and", a_is_nan, b_is_nan))
        wins = ops.select(
            is_tie, ops.compare("LT", i, j), ops.elementwise("or", ops.compare(direction, a, b), a_is_nan)
        )
        return ops.make_tuple([ops.select(wins, a, b), ops.select(wins, i, j)])

    arrays = [x, ops.iota(S32, x.dims, axis)]
    inits = [_identity("maximum" if direction == "GT" else "minimum", x.dtype), _identity("minimum", S32)]
    reducer = ops.computation("arg_extreme", [Shape(x.dtype), Shape(S32)] * 2, body)
    shape = _results(arrays, _without(x.dims, [axis]))
    return build("reduce", shape, *arrays, *inits, dimensions=(axis,), to_apply=reducer)


def random_window(scope: Scope, length: int, dilates: bool = True) -> WindowDimension:
    """One that fits into the padded length at least once."""
    choice = scope.random.choice
    base, dilation = (choice([1] * 8 + [2, 3]) if dilates else 1 for _ in range(2))
    size = choice([1, 2, 2, 3, 3, 3, 4, 5])
    reach = (size - 1) * dilation + 1
    low, high = choice([(0, 0), ((reach - 1) // 2, reach // 2), (choice([0, 1, 3, -1]), choice([0, 1, 2, -1]))])
    if not dilates:
        low, high = max(low, 0), max(high, 0)
    high = max(high, reach - low - max((length - 1) * base + 1, 0))
    return WindowDimension(size, choice([1, 1, 1, 2, 2, 3]), low, high, base, dilation)


def _pooling_window(scope: Scope, dims: Dims, dilates: bool) -> tuple[WindowDimension, ...]:
    pooled = scope.shuffled(range(len(dims)))[: scope.random.randint(1, 2)]
    return tuple(random_window(scope, n, dilates) if d in pooled else WindowDimension(1) for d, n in enumerate(dims))


def _reduce_window(scope: Scope, arrays: Sequence[Instruction], window: tuple[WindowDimension, ...]) -> Instruction:
    combiner, inits = random_combiner(scope, [x.dtype for x in arrays])
    shape = _results(arrays, window_counts(arrays[0].dims, window))
    return build("reduce-window", shape, *arrays, *inits, window=window, to_apply=combiner)


@maker(1.8, "reduce-window")
def pool(scope: Scope) -> Instruction | None:
    x = scope.pick(rank=1)
    window = _pooling_window(scope, x.dims, dilates=True)
    if not scope.fits(window_counts(x.dims, window)):
        return None
    return _reduce_window(scope, [x, scope.like(scope.dtype(), x.dims)] if scope.chance(0.08) else [x], window)


@maker(1.5, "reduce-window")
def cumulate(scope: Scope) -> Instruction | None:
    x = scope.pick(rank=1)
    axis = scope.random.randrange(x.shape.rank)
    length = x.dims[axis]
    if length == 0 or x.size * length > 200_000_000:  # Scalar loop nests may take every window afresh.
        return None
    low, high = scope.shuffled([length - 1, 0])
    running = WindowDimension(length, 1, low, high)
    return _reduce_window(scope, [x], tuple(running if d == axis else WindowDimension(1) for d in range(x.shape.rank)))


@maker(0.8, "select-and-scatter")
def select_and_scatter(scope: Scope) -> Instruction | None:
    x = scope.pick(REALS, rank=1, exact=True)
    if x.dtype.is_float and x.dtype.bits < 16:
        return None
    window, direction = _pooling_window(scope, x.dims, dilates=False), scope.random.choice(["GE", "GE", "LE"])
    return build(
        "select-and-scatter",
        Shape(x.dtype, x.dims),
        x,
        scope.like(x.dtype, window_counts(x.dims, window)),
        _identity("add", x.dtype),
        window=window,
        select=ops.computation("keeps", [Shape(x.dtype)] * 2, lambda a, b: ops.compare(direction, a, b)),
        scatter=ops.combiner("add", x.dtype),
    )


@maker(1.6, "sort")
def sort(scope: Scope) -> Instruction | None:
    x = scope.pick(REALS, rank=1, exact=True)
    if x.size > 150_000:
        return None
    axis = x.shape.rank - 1 if scope.chance(0.6) else scope.random.randrange(x.shape.rank)
    arrays = [x]
    while len(arrays) < 3 and scope.chance(0.45):
        arrays.append(
            ops.iota(S32, x.dims, axis) if scope.chance(0.5) else scope.like(scope.dtype(REALS), x.dims, True)
        )
    direction, has_two_keys = scope.random.choice(["LT", "LT", "GT"]), len(arrays) > 1 and scope.chance(0.25)
    style = scope.random.choice(["plain", "total", "canonical"])

    def key(a: Instruction) -> Instruction:
        """JAX makes all zeros alike, and all NaNs."""
        if style != "canonical" or not a.dtype.is_float or a.dtype.bits < 16:
            return a
        unsigned_zero = ops.select(ops.compare("EQ", a, 0), ops.full_like(a, 0), a)
        return ops.select(ops.compare("NE", a, a), ops.full_like(a, math.nan), unsigned_zero)

    def compare(direction: str, a: Instruction, b: Instruction) -> Instruction:
        return ops.compare(direction, a, b, total_order=a.dtype.is_float and style != "plain")

    def body(*scalars: Instruction) -> Instruction:
        a, b = map(key, scalars[:2])
        if not has_two_keys:
            return compare(direction, a, b)
        by_second = ops.elementwise("and", compare("EQ", a, b), compare("LT", *map(key, scalars[2:4])))
        return ops.elementwise("or", compare(direction, a, b), by_second)

    comparator = ops.computation("precedes", [Shape(y.dtype) for y in arrays for _ in range(2)], body)
    ties_look_alike = len(arrays) == 1 and (x.dtype.is_integer or style == "total")
    is_stable = not ties_look_alike or scope.chance(0.5)
    return build(
        "sort", _results(arrays, x.dims), *arrays, dimensions=(axis,), is_stable=is_stable, to_apply=comparator
    )


@maker(0.5, "topk")
def top_k(scope: Scope) -> Instruction:
    x = scope.pick(FLOATS if scope.chance(0.7) else REALS, rank=1, exact=True)
    dims = (*x.dims[:-1], min(scope.size(x.dims[-1]), x.dims[-1]))
    shape = tuple_shape([Shape(x.dtype, dims), Shape(S32, dims)])
    return build("topk", shape, x, k=dims[-1], largest=scope.chance(0.7))
