"""Dots and convolutions. Products are summed in f64, or in wrapping 64-bit integers, and rounded once."""

from __future__ import annotations

import math

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import C128, F64, S64, DType
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims
from hlocc.reference.evaluator import meaning
from hlocc.reference.numbers import convert
from hlocc.reference.windows import taps, window_counts


def _accumulator(op: Instruction) -> DType:
    dtypes = [op.dtype, *(operand.dtype for operand in op.operands)]
    return C128 if any(t.is_complex for t in dtypes) else F64 if any(t.is_float for t in dtypes) else S64


@meaning("dot")
def dot(op: Instruction, lhs: Array, rhs: Array) -> Array:
    accumulator = _accumulator(op)
    left, batch, rows = _as_matrices(convert(lhs, accumulator), op["lhs_batch_dims"], op["lhs_contracting_dims"])
    right, _, columns = _as_matrices(convert(rhs, accumulator), op["rhs_batch_dims"], op["rhs_contracting_dims"])
    return convert((left @ right.swapaxes(1, 2)).reshape(batch + rows + columns), op.dtype)


@meaning("ragged-dot")
def ragged_dot(op: Instruction, lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    """One dimension of `lhs` is cut into groups. What lies past the last group counts as zero.

    Groups of rows each meet their own part of `rhs`, and groups of contracted terms each give their own result.
    """
    [ragged], batch, contracting = op["lhs_ragged_dims"], op["lhs_batch_dims"], op["lhs_contracting_dims"]
    if ragged in batch:
        return dot(op, lhs, rhs)
    free = tuple(d for d in range(lhs.ndim) if d not in batch + contracting)
    order = batch + (contracting + free if ragged in contracting else free + contracting)
    # The sizes may vary along the dimensions that come before the ragged one in `order`.
    ends = np.cumsum(convert(group_sizes, S64), axis=-1)
    group_of = (np.arange(lhs.shape[ragged])[:, np.newaxis] >= ends[..., np.newaxis, :]).sum(axis=-1)
    group_of = group_of.reshape(group_of.shape + (1,) * (lhs.ndim - 1 - order.index(ragged)))
    group_of = np.moveaxis(np.broadcast_to(group_of, [lhs.shape[d] for d in order]), range(lhs.ndim), order)

    result = np.zeros(op.dims, op.dtype.numpy)
    for group in range(ends.shape[-1]):
        if ragged in contracting:
            result[group] = dot(op, np.where(group_of == group, lhs, np.zeros_like(lhs)), rhs)
        else:
            products = dot(op, lhs, rhs.take([group], op["rhs_group_dims"][0])).reshape(op.dims)
            rows = (group_of == group).any(axis=contracting).transpose(np.argsort(np.argsort(batch + free)))
            result[rows] = products[rows]
    return result


def _as_matrices(x: Array, batch: Dims, contracting: Dims) -> tuple[Array, Dims, Dims]:
    """`x` as [batch, free, contracting], with the sizes of its batch and free dimensions."""
    free = tuple(d for d in range(x.ndim) if d not in batch + contracting)
    sizes = [tuple(x.shape[d] for d in group) for group in (batch, free, contracting)]
    return x.transpose(batch + free + contracting).reshape([math.prod(group) for group in sizes]), sizes[0], sizes[1]


@meaning("convolution")
def convolution(op: Instruction, lhs: Array, rhs: Array) -> Array:
    """One matrix product for each position in the window and each group."""
    labels, window, accumulator = op["dim_labels"], op["window"], _accumulator(op)
    x = convert(lhs, accumulator).transpose(labels.input_batch, *labels.input_spatial, labels.input_feature)
    kernel = convert(rhs, accumulator)
    kernel = kernel.transpose(*labels.kernel_spatial, labels.kernel_input_feature, labels.kernel_output_feature)
    kernel = np.flip(kernel, tuple(d for d, w in enumerate(window) if w.reversed))

    # Split into groups: x becomes [group, batch, *spatial, input], and the kernel [*spatial, group, input, output].
    if op["batch_group_count"] > 1:
        x = np.stack(np.split(x, op["batch_group_count"], axis=0))
    else:
        x = np.stack(np.split(x, op["feature_group_count"], axis=-1))
    groups, batch, *spatial, inputs = x.shape
    by_offset = np.stack(np.split(kernel, groups, axis=-1), axis=-3)
    outputs = by_offset.shape[-1]

    total = np.zeros((groups, batch, *window_counts(spatial, window), outputs), x.dtype)
    for offset, windows, elements in taps(spatial, window):
        patch, weights = x[:, :, *elements], by_offset[offset]
        products = patch.reshape(groups, math.prod(patch.shape[1:-1]), inputs) @ weights
        total[:, :, *windows] += products.reshape(*patch.shape[:-1], outputs)
    places = (labels.output_batch, *labels.output_spatial, labels.output_feature)
    return convert(np.moveaxis(np.concatenate(total, axis=-1), range(len(places)), places), op.dtype)
