"""DLPack capsules of device memory."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import numpy as np

from hlocc.hlo.dtypes import DTYPES, DType
from hlocc.hlo.shapes import Shape
from hlocc.index.flat import strides_of
from hlocc.llvm.template import structure

CUDA, CUDA_MANAGED = 2, 13

Tensor = structure(
    "Tensor",
    data=c_uint64,
    device_type=c_int32,
    device=c_int32,
    rank=c_int32,
    code=c_uint8,
    bits=c_uint8,
    lanes=c_uint16,
    dims=POINTER(c_int64),
    strides=POINTER(c_int64),
    offset=c_uint64,
)

_NAMES_BY_CODE = (
    *("s8 s16 s32 s64", "u8 u16 u32 u64", "f16 f32 f64", "", "bf16", "c64 c128", "pred"),
    *("f8e3m4", "f8e4m3", "f8e4m3b11fnuz", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "f8e8m0fnu"),
)
_CODES: dict[DType, int] = {DTYPES[name]: code for code, names in enumerate(_NAMES_BY_CODE) for name in names.split()}
_TYPES = {(code, 8 * dtype.bytes, 1): dtype for dtype, code in _CODES.items()}
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def tensor_in(capsule: object) -> Any:
    return Tensor.from_address(_pointer_in(capsule, b"dltensor"))


def read(capsule: object) -> tuple[int, Shape, list[int]]:
    """The address, shape and strides in bytes. The capsule is not used up, so it keeps the memory alive."""
    tensor = tensor_in(capsule)
    if not (dtype := _TYPES.get((tensor.code, tensor.bits, tensor.lanes))):
        raise BufferError(f"DLPack's type {tensor.code} of {tensor.bits} bits is not one of HLO's")
    dims = tuple(tensor.dims[d] for d in range(tensor.rank))
    strides = tensor.strides[: tensor.rank] if tensor.strides else strides_of(dims)
    return tensor.data + tensor.offset, Shape(dtype, dims), [stride * dtype.bytes for stride in strides]


def write(address: int, shape: Shape, strides: Sequence[int], owner: object) -> object:
    """NumPy makes the capsule, so that its deleter is native and safe on any thread. It never reads the data."""
    if shape.dtype not in _CODES:
        raise BufferError(f"DLPack has no type for {shape.dtype} as hlocc stores it")
    stand_in = "<c16" if shape.dtype.bytes == 16 else f"<u{shape.dtype.bytes}"
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape.dims,
        "strides": (*strides,),
        "typestr": stand_in,
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.code = CUDA, _CODES[shape.dtype]
    return capsule
