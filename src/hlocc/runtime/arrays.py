"""NumPy arrays as compiled code needs them to lie in memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.shapes import Dims, Shape
from hlocc.runtime.blocks import ALIGNMENT


def major_to_minor(shape: Shape) -> Dims:
    return shape.layout.minor_to_major[::-1] if shape.layout else tuple(range(shape.rank))


def strides_of(shape: Shape) -> list[int]:
    strides, step = [0] * shape.rank, shape.dtype.bytes
    for axis in reversed(major_to_minor(shape)):
        strides[axis] = step
        step *= max(shape.dims[axis], 1)
    return strides


def views_of(values: Iterable[Any]) -> list[Array] | None:
    """The values as NumPy arrays, if all can be."""
    try:
        return list(map(np.asarray, values))
    except (TypeError, ValueError, BufferError, RuntimeError):
        return None


def is_dense(array: Array) -> bool:
    """Whether the elements lie side by side, in any order of dimensions."""
    return bool(array.transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous)


def laid_out(array: Array, shape: Shape) -> Array:
    """`array` if it is dense, aligned and in the order of the shape's layout, or else a copy that is."""
    flags = (array.transpose(major_to_minor(shape)) if shape.layout else array).flags
    return array if flags.c_contiguous and flags.aligned else copy_of(array, shape)


def copy_of(array: Array, shape: Shape) -> Array:
    order = major_to_minor(shape)
    copy = array.transpose(order).copy()
    return copy.transpose(np.argsort(order)) if shape.layout else copy


def aligned_bytes(count: int) -> Array:
    padded = np.empty(count + ALIGNMENT, np.uint8)
    start = -address(padded) % ALIGNMENT
    return padded[start : start + count]


def address(array: Array) -> int:
    return array.ctypes.data


def pointers(buffers: Sequence[Array]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(buffers))(*map(address, buffers))


def view(data: int | None, shape: Shape, strides: Sequence[int] = ()) -> Array:
    """Native memory as an array, which does not keep it alive. Without `strides`, the shape's layout gives them."""
    if not shape.size:
        return np.empty(shape.dims, shape.dtype.numpy)
    interface = {
        "version": 3,
        "data": (data, False),
        "shape": shape.dims,
        "strides": tuple(strides or strides_of(shape)),
        "typestr": f"|V{shape.dtype.bytes}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(shape.dtype.numpy)


def nest(shape: Shape, leaves: Iterator[Any]) -> Any:
    """The next leaves, in tuples as `shape` has them."""
    return tuple([nest(element, leaves) for element in shape.elements]) if shape.is_tuple else next(leaves)
