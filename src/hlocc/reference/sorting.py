"""Sorts and top-k. Ties keep their order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Computation, Instruction
from hlocc.reference.evaluator import evaluate_pointwise, meaning
from hlocc.reference.numbers import total_order_key
from hlocc.reference.values import Value, nest


@meaning("sort")
def sort(op: Instruction, *operands: Array) -> Value:
    """A merge sort of all rows at once, since the comparator can be anything."""
    [axis] = op["dimensions"]
    dims = np.moveaxis(operands[0], axis, -1).shape
    arrays = [np.moveaxis(x, axis, -1).reshape(math.prod(dims[:-1]), dims[-1]) for x in operands]
    run = 1
    while run < dims[-1]:
        arrays = _merge_runs(op["to_apply"], arrays, run)
        run *= 2
    return nest(op.shape, (np.moveaxis(x.reshape(dims), -1, axis) for x in arrays))


def _merge_runs(precedes: Computation, arrays: Sequence[Array], run: int) -> list[Array]:
    """Merge each pair of neighbouring sorted runs, in every row."""
    rows, length = arrays[0].shape
    is_left = np.arange(length) // run % 2 == 0
    left = np.flatnonzero(is_left)
    row_starts = np.arange(rows)[:, np.newaxis] * length
    right_start = row_starts + (left // run + 1) * run
    right_end = np.minimum(right_start + run, row_starts + length)
    left_values = [x[:, left] for x in arrays]

    # For each element of a left run, a binary search finds the first in the right run that does not precede it.
    found = right_start
    for step in (run >> level for level in range(run.bit_length())):
        probe = found + (step - 1)
        pairs = [(x.take(probe, mode="clip"), values) for x, values in zip(arrays, left_values, strict=True)]
        [is_before] = evaluate_pointwise(precedes, [value for pair in pairs for value in pair])
        found = found + (is_before & (probe < right_end)) * step
    # A comparator that is not a strict weak order can give counts that fall. The result must still be a permutation.
    places = row_starts + left + np.maximum.accumulate(found, axis=1) - right_start

    is_free = np.ones(rows * length, np.bool_)
    is_free[places] = False
    merged = [np.empty(rows * length, x.dtype) for x in arrays]
    for result, x, values in zip(merged, arrays, left_values, strict=True):
        result[places], result[is_free] = values, x[:, ~is_left].ravel()
    return [result.reshape(rows, length) for result in merged]


@meaning("topk")
def top_k(op: Instruction, x: Array) -> Value:
    return first_in_total_order(x, op["k"], op["largest"])


def first_in_total_order(x: Array, count: int, largest: bool) -> tuple[Array, Array]:
    """The largest or smallest elements along the last dimension, and their indices."""
    keys = total_order_key(x)
    indices = np.argsort(~keys if largest else keys, kind="stable")[..., :count]
    return np.take_along_axis(x, indices, -1), indices.astype(np.int32)
