"""PJRT's extension for layouts. Every buffer is row-major, so there is one layout for each rank."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_int32, c_int64, c_void_p

from hlocc.jax.lifetimes import array, lasting
from hlocc.jax.pjrt.api import arguments, text_fields
from hlocc.jax.pjrt.handles import Layout
from hlocc.llvm.template import structure

_EXTENSION_TYPE = 4
_MAX_RANK = 64  # NumPy's
_SLOTS = (
    "Layout_Destroy",
    "Layout_Serialize",
    "Client_GetDefaultLayout",
    "Buffer_MemoryLayout",
    "Client_GetDefaultLayout",  # for a topology
    "Executable_GetOutputLayouts",
    "Executable_GetParameterLayouts",
)
_Extension = structure("Extension", size=c_int64, type=c_int32, next=c_void_p, slots=c_void_p * len(_SLOTS))

OfShape = arguments("OfShape", client=c_void_p, type=c_int32, dims=c_void_p, rank=c_int64, layout=c_void_p)
OfBuffer = arguments("OfBuffer", buffer=c_void_p, layout=c_void_p)

STRUCTURES = (OfShape, OfBuffer)
ENTRIES = ("Client_GetDefaultLayout", "Buffer_MemoryLayout")

SOURCE = f"""
@row_major_layouts = external global %Layout

define internal ptr @row_major(ptr %rank_field) alwaysinline {{
  %rank = load i64, ptr %rank_field
  %known = call i64 @llvm.umin.i64(i64 %rank, i64 {_MAX_RANK})
  %layout = getelementptr %Layout, ptr @row_major_layouts, i64 %known
  ret ptr %layout
}}

define ptr @Client_GetDefaultLayout(ptr %args) {{
  %layout = call ptr @row_major(ptr OfShape(%args).rank)
  store ptr %layout, ptr OfShape(%args).layout
  ret ptr null
}}

define ptr @Buffer_MemoryLayout(ptr %args) {{
  %buffer = load ptr, ptr OfBuffer(%args).buffer
  %layout = call ptr @row_major(ptr Buffer(%buffer).rank)
  store ptr %layout, ptr OfBuffer(%args).layout
  ret ptr null
}}
"""


def row_major(rank: int) -> int:
    """A layout's address. That of rank 0 starts the table of them."""
    return _table() + min(rank, _MAX_RANK) * ctypes.sizeof(Layout)


def row_major_text(rank: int) -> str:
    return f"{{{','.join(map(str, reversed(range(rank))))}}}"


@functools.cache
def _table() -> int:
    return lasting(array(Layout, (Layout(**text_fields(text=row_major_text(n))) for n in range(_MAX_RANK + 1))))


def extension(entries: Mapping[str, int]) -> int:
    return lasting(_Extension(ctypes.sizeof(_Extension), _EXTENSION_TYPE, None, tuple(entries[n] for n in _SLOTS)))
