"""Ops that make arrays from nothing, or move elements to places known in advance."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.hlo.attributes import Array, Padding
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import meaning
from hlocc.reference.numbers import convert


def elided_constant_error(op: Instruction) -> UnsupportedError:
    hint = "dump the module with XLA_FLAGS=--xla_dump_large_constants=true"
    return UnsupportedError(f"the text leaves out the values of constant {op.name}", op.span, hint)


@meaning("constant", pointwise=True)
def constant(op: Instruction) -> Array:
    if op["literal"] is None:
        raise elided_constant_error(op)
    return np.asarray(op["literal"].array)


@meaning("iota")
def iota(op: Instruction) -> Array:
    dimension = op["iota_dimension"]
    return _spread(convert(np.arange(op.dims[dimension]), op.dtype), op.dims, [dimension])


@meaning("broadcast")
def broadcast(op: Instruction, x: Array) -> Array:
    if x.ndim == 0:  # The same as below, several times sooner.
        return np.ndarray(op.dims, x.dtype, x.copy(), strides=(0,) * len(op.dims))
    dims = list(op.dims)
    for size, dimension in zip(x.shape, op["dimensions"], strict=True):
        if dimension in op.shape.dynamic:
            dims[dimension] = size
    return _spread(x, dims, op["dimensions"])


def _spread(x: Array, dims: Sequence[int], dimensions: Sequence[int]) -> Array:
    """Dimension k of `x` becomes `dimensions[k]` of an array of `dims`."""
    in_order = x.transpose(sorted(range(x.ndim), key=dimensions.__getitem__))
    return np.broadcast_to(in_order[(*(slice(None) if d in dimensions else None for d in range(len(dims))), ...)], dims)


@meaning("reshape")
def reshape(op: Instruction, x: Array) -> Array:
    dims = list(op.dims)
    if x.size != op.size:
        # The dynamic dimensions that the reshape neither splits nor merges keep their sizes; one takes up the rest.
        source = op.operands[0].shape
        for before, after in zip(source.dynamic, op.shape.dynamic, strict=False):
            dims[after] = x.shape[before] if source.dims[before] == op.dims[after] else -1
    return x.reshape(dims)


@meaning("transpose")
def transpose(op: Instruction, x: Array) -> Array:
    return x.transpose(op["dimensions"])


@meaning("reverse")
def reverse(op: Instruction, x: Array) -> Array:
    return np.flip(x, op["dimensions"])


@meaning("slice")
def slice_array(op: Instruction, x: Array) -> Array:
    return x[tuple(slice(*bounds) for bounds in op["slice"])]


@meaning("concatenate")
def concatenate(op: Instruction, *parts: Array) -> Array:
    return np.concatenate(parts, op["dimensions"][0])


@meaning("pad")
def pad(op: Instruction, x: Array, value: Array) -> Array:
    for axis in sorted(range(x.ndim), key=lambda axis: op.dims[axis] > x.shape[axis]):  # shrink before growing
        x = pad_axis(x, axis, op["padding"][axis], value)
    return x


def pad_axis(x: Array, axis: int, padding: Padding, value: Array) -> Array:
    if not any(padding):
        return x
    length = x.shape[axis]
    padded_length = max(padding.low + length + max(length - 1, 0) * padding.interior + padding.high, 0)
    places = padding.low + np.arange(length) * (padding.interior + 1)
    kept = (places >= 0) & (places < padded_length)
    result = np.full((*x.shape[:axis], padded_length, *x.shape[axis + 1 :]), value, x.dtype)
    result[(slice(None),) * axis + (places[kept],)] = x.compress(kept, axis)
    return result
