"""Makers of ops that move elements to places that other arrays name."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from hlocc.checking.graphs.reductions import random_combiner
from hlocc.checking.graphs.scope import Scope, build, maker
from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims, Shape, tuple_shape


def _window_sizes(scope: Scope, dims: Dims) -> Dims:
    return tuple(n if scope.chance(0.45) else min(scope.size(n), n) for n in dims)


def _starts(scope: Scope, dims: Dims, sizes: Dims) -> list[Instruction]:
    dtype = scope.index_type()
    zero = ops.full(dtype, (), 0)
    return [
        zero if n == size and scope.chance(0.8) else scope.indices(dtype, (), n - size)
        for n, size in zip(dims, sizes, strict=True)
    ]


@maker(2, "dynamic-slice")
def dynamic_slice(scope: Scope) -> Instruction:
    x = scope.pick(rank=1)
    sizes = _window_sizes(scope, x.dims)
    return ops.dynamic_slice(x, _starts(scope, x.dims, sizes), sizes)


@maker(2.5, "dynamic-update-slice")
def dynamic_update_slice(scope: Scope) -> Instruction:
    """The update may come from elsewhere in the same array, which an update in place must not trip over."""
    x = scope.pick(rank=1)
    sizes = _window_sizes(scope, x.dims)
    update = ops.dynamic_slice(x, _starts(scope, x.dims, sizes), sizes) if scope.chance(0.3) else None
    return ops.dynamic_update_slice(x, update or scope.like(x.dtype, sizes), _starts(scope, x.dims, sizes))


class _Windows(NamedTuple):
    """What a gather and a scatter have in common."""

    indices: Instruction
    vector_dim: int
    indexed: Dims
    collapsed: Dims
    operand_batching: Dims
    indices_batching: Dims
    sizes: Dims
    window_places: Dims
    dims: Dims  # of the gathered or scattered array


def _random_windows(scope: Scope, x: Instruction) -> _Windows | None:
    axes = range(x.shape.rank)
    batching = scope.subset(axes[:-1], 0.12)
    indexed = scope.shuffled(scope.subset([d for d in axes if d not in batching], 0.4) or [axes[-1 if batching else 0]])
    collapsed = tuple(sorted(scope.subset(indexed, 0.75)))
    sizes = tuple(1 if d in collapsed + batching else n for d, n in enumerate(_window_sizes(scope, x.dims)))
    if any(size > n for size, n in zip(sizes, x.dims, strict=True)):
        return None
    window = [sizes[d] for d in axes if d not in collapsed + batching]
    room = scope.theme.elements // max(math.prod(window) * math.prod(x.dims[d] for d in batching), 1)
    # The evaluator takes a step for each update to one place.
    batch = list(scope.dims(scope.random.choice([0, 1, 1, 1, 2]), min(room, 100 * x.dims[indexed[0]])))
    first_batching = scope.random.randint(0, len(batch))
    batch[first_batching:first_batching] = [x.dims[d] for d in batching]
    rank = len(batch) + len(window)
    if rank > 6:
        return None

    vector_dim = len(batch) if scope.chance(0.75) else scope.random.randint(0, len(batch))
    limits = np.array([x.dims[d] - sizes[d] for d in indexed]).reshape(-1, *[1] * (len(batch) - vector_dim))
    if len(indexed) == 1 and vector_dim == len(batch) and scope.chance(0.3):
        indices = scope.indices(scope.index_type(), tuple(batch), limits.item())
    else:
        indices = scope.indices(scope.index_type(), (*batch[:vector_dim], len(indexed), *batch[vector_dim:]), limits)
    paired = tuple(d + (d >= vector_dim) for d in range(first_batching, first_batching + len(batching)))
    places = range(len(batch), rank) if scope.chance(0.7) else sorted(scope.random.sample(range(rank), len(window)))
    window_sizes, batch_sizes = iter(window), iter(batch)
    dims = tuple(next(window_sizes if d in places else batch_sizes) for d in range(rank))
    return _Windows(indices, vector_dim, indexed, collapsed, batching, paired, sizes, tuple(places), dims)


@maker(2.2, "gather")
def gather(scope: Scope) -> Instruction | None:
    x = scope.pick(rank=1)
    if not (windows := _random_windows(scope, x)):
        return None
    return build(
        "gather",
        Shape(x.dtype, windows.dims),
        x,
        windows.indices,
        offset_dims=windows.window_places,
        collapsed_slice_dims=windows.collapsed,
        start_index_map=windows.indexed,
        operand_batching_dims=windows.operand_batching,
        start_indices_batching_dims=windows.indices_batching,
        index_vector_dim=windows.vector_dim,
        slice_sizes=windows.sizes,
    )


@maker(2.2, "scatter")
def scatter(scope: Scope) -> Instruction | None:
    targets = [scope.pick(rank=1)]
    if not (windows := _random_windows(scope, targets[0])):
        return None
    if scope.chance(0.1):
        targets.append(scope.like(scope.dtype(), targets[0].dims))
    combiner, _ = random_combiner(scope, [x.dtype for x in targets])
    if scope.chance(0.3):
        shapes = [parameter.shape for parameter in combiner.parameters]
        combiner = ops.computation("overwrite", shapes, lambda *xs: ops.nest(combiner.root.shape, xs[len(targets) :]))
    results = [x.shape.without_layout() for x in targets]
    return build(
        "scatter",
        tuple_shape(results) if len(results) > 1 else results[0],
        *targets,
        windows.indices,
        *(scope.like(x.dtype, windows.dims) for x in targets),
        update_window_dims=windows.window_places,
        inserted_window_dims=windows.collapsed,
        scatter_dims_to_operand_dims=windows.indexed,
        input_batching_dims=windows.operand_batching,
        scatter_indices_batching_dims=windows.indices_batching,
        index_vector_dim=windows.vector_dim,
        to_apply=combiner,
    )
