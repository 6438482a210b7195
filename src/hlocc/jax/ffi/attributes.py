"""A custom call's attributes, from MLIR's text to the structures that a handler reads."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_void_p
from typing import Any

import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from hlocc.errors import UnsupportedError
from hlocc.hlo.dtypes import DTYPES, DType
from hlocc.jax.ffi import frames
from hlocc.jax.lifetimes import array, lasting

_DENSE_ARRAYS = {
    ir.DenseBoolArrayAttr: "pred",
    ir.DenseI8ArrayAttr: "s8",
    ir.DenseI16ArrayAttr: "s16",
    ir.DenseI32ArrayAttr: "s32",
    ir.DenseI64ArrayAttr: "s64",
    ir.DenseF32ArrayAttr: "f32",
    ir.DenseF64ArrayAttr: "f64",
}


def parse(text: str) -> Any:
    with mlir.make_ir_context():
        return _dictionary(ir.Attribute.parse(text or "{}"))


def _dictionary(dictionary: Any) -> Any:
    """Handlers expect the order of names, which is MLIR's too."""
    named = [dictionary[number] for number in range(len(dictionary))]
    values = [_attribute(each.name, each.attr) for each in named]
    return frames.Attributes(
        struct_size=ctypes.sizeof(frames.Attributes),
        count=len(named),
        kinds=lasting(array(c_int32, (kind for kind, _ in values))),
        names=lasting(array(c_void_p, (lasting(_text(each.name.encode())) for each in named))),
        items=lasting(array(c_void_p, (lasting(value) for _, value in values))),
    )


def _attribute(name: str, value: Any) -> tuple[int, Any]:
    if isinstance(value, ir.DictAttr):
        return frames.DICTIONARY, _dictionary(value)
    if isinstance(value, ir.StringAttr):
        return frames.STRING, _text(value.value_bytes)
    if isinstance(value, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr):
        dtype = _dtype(value.type)
        return frames.SCALAR, frames.Scalar(frames.TYPE_CODES[dtype], _data(value.value, dtype))
    if isinstance(value, ir.DenseElementsAttr):
        dtype, elements = _dtype(ir.ShapedType(value.type).element_type), np.asarray(value).ravel()
    elif type(value) in _DENSE_ARRAYS:
        dtype, elements = DTYPES[_DENSE_ARRAYS[type(value)]], np.array(list(value))
    else:
        raise UnsupportedError(f"a handler cannot be given the attribute {name} = {value}")
    return frames.ARRAY, frames.Array(frames.TYPE_CODES[dtype], len(elements), _data(elements, dtype))


def _dtype(mlir_type: Any) -> DType:
    name = str(mlir_type).lower()
    return DTYPES["pred" if name == "i1" else name.replace("ui", "u").replace("si", "s").replace("i", "s")]


def _text(data: bytes) -> Any:
    return frames.Text(data, len(data))


def _data(values: Any, dtype: DType) -> int:
    return lasting(ctypes.create_string_buffer(np.asarray(values).astype(dtype.numpy).tobytes()))
