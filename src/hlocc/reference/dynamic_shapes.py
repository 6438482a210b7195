"""Bounded dynamic shapes. A value is an array of its true size. What lies past that reads as zero."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.custom_calls import custom_call
from hlocc.reference.evaluator import meaning
from hlocc.reference.values import Value, resized


def _within_bounds(op: Instruction, sizes: Sequence[Array | int]) -> list[int]:
    return [max(min(int(size), bound), 0) for size, bound in zip(sizes, op.dims, strict=True)]


@meaning("get-dimension-size")
def get_dimension_size(op: Instruction, x: Array) -> Array:
    return np.array(x.shape[op["dimensions"][0]], op.dtype.numpy)


@meaning("set-dimension-size")
def set_dimension_size(op: Instruction, x: Array, size: Array) -> Array:
    return resized(x, _within_bounds(op, [size if d in op["dimensions"] else n for d, n in enumerate(x.shape)]))


@meaning("dynamic-reshape")
def dynamic_reshape(op: Instruction, x: Array, *sizes: Array) -> Array:
    dims = _within_bounds(op, sizes)
    return resized(x.ravel(), [int(np.prod(dims))]).reshape(dims)


@custom_call("PadToStatic")
def pad_to_static(op: Instruction, x: Array) -> Value:
    return (resized(x, op.shape.elements[0].dims), *(np.array(size, np.int32) for size in x.shape))


@custom_call("SliceToDynamic")
def slice_to_dynamic(op: Instruction, x: Array, *sizes: Array) -> Array:
    return resized(x, _within_bounds(op, sizes))
