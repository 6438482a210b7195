"""The copies and views that are too rare to be native."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

from hlocc.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import TOKEN
from hlocc.hlo.shapes import Layout, Shape
from hlocc.jax.lifetimes import read_array
from hlocc.jax.pjrt import api, buffers, handles
from hlocc.jax.pjrt.native import native
from hlocc.runtime import arrays

# PJRT_Buffer_MemoryLayout. jaxlib only passes its form with an order of dimensions.
_Layout = api.arguments("Layout", header=c_int64 * 2, minor_to_major=c_void_p, rank=c_int64)
_DELETED = "this array has been deleted or donated"


def _shape(type_code: int, dims: int | None, rank: int, layout: int | None = None) -> Shape:
    if type_code not in handles.ELEMENT_TYPES:
        raise UnsupportedError(f"hlocc does not have the element type that PJRT numbers {type_code}")
    dtype = handles.ELEMENT_TYPES[type_code]
    if dtype is TOKEN:
        return Shape(dtype, (0,))
    order = layout and _Layout.from_address(layout)
    minor_to_major = order and read_array(c_int64, order.minor_to_major, order.rank)
    return Shape(dtype, read_array(c_int64, dims, rank), Layout(minor_to_major) if minor_to_major else None)


def _memory(args: Any) -> int:
    return int(args.memory or handles.Device.from_address(args.device).default_memory)


def _copied(array: Array, like: Any, memory: int) -> int:
    """A new buffer with the array's values, and the type and dimensions that the structure `like` has."""
    data = native().take_block(array.nbytes)
    if not data:
        raise OutOfMemoryError(f"out of memory: an array takes {array.nbytes:,} bytes")
    arrays.view(data, _shape(like.type, like.dims, like.rank))[...] = array
    return int(native().new_buffer(data, like.type, like.rank, like.dims, array.nbytes, memory))


@contextmanager
def _held(address: int) -> Iterator[tuple[Any, Array]]:
    if not native().hold(address):
        raise ArgumentError(_DELETED)
    try:
        buffer: Any = handles.Buffer.from_address(address)
        yield buffer, arrays.view(buffer.data, _shape(buffer.type, buffer.dims, buffer.rank))
    finally:
        native().let_go(address)


@api.entry("refuse_deleted_buffer")
def _refuse_deleted(args: Any) -> None:
    raise ArgumentError(_DELETED)


@api.entry("copy_from_host", buffers.FromHost)
def _copy_from_host(args: Any) -> None:
    strides = read_array(c_int64, args.strides, args.stride_count)
    host = arrays.view(args.data, _shape(args.type, args.dims, args.rank), strides)
    args.buffer, args.done = _copied(host, args, _memory(args)), native().ready_event


@api.entry(
    "Client_CreateViewOfDeviceBuffer",
    client=c_void_p,
    data=c_void_p,
    dims=c_void_p,
    rank=c_int64,
    type=c_int32,
    layout=c_void_p,
    device=c_void_p,
    give_back=c_void_p,
    context=c_void_p,
    stream=c_void_p,
    buffer=c_void_p,
    memory=c_void_p,
)
def _view(args: Any) -> None:
    """DLPack's way in. What programs cannot read where it lies is copied."""
    array = arrays.view(args.data, _shape(args.type, args.dims, args.rank, args.layout))
    if array.flags.c_contiguous and array.flags.aligned:
        args.buffer = native().new_buffer(args.data, args.type, args.rank, args.dims, array.nbytes, _memory(args))
        buffer: Any = handles.Buffer.from_address(args.buffer)
        buffer.is_borrowed, buffer.give_back = True, args.give_back
        buffer.give_back_first, buffer.give_back_second = args.data, args.context
    else:
        args.buffer = _copied(array, args, _memory(args))
        if args.give_back:
            ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(args.give_back)(args.data, args.context)


@api.entry("Buffer_ToHostBuffer", buffer=c_void_p, layout=c_void_p, host=c_void_p, size=c_int64, event=c_void_p)
def _copy_to_host(args: Any) -> None:
    with _held(args.buffer) as (buffer, array):
        if not args.host:  # JAX asks how much room it needs
            args.size = array.nbytes
        elif args.size < array.nbytes:
            raise ArgumentError(f"an array of {array.nbytes} bytes does not fit in {args.size}")
        else:
            arrays.view(args.host, _shape(buffer.type, buffer.dims, buffer.rank, args.layout))[...] = array
        args.event = native().ready_event


@api.entry("Buffer_CopyToMemory", buffer=c_void_p, memory=c_void_p, copy=c_void_p)
def _copy_to_memory(args: Any) -> None:
    with _held(args.buffer) as (buffer, array):
        args.copy = _copied(array, buffer, args.memory)
