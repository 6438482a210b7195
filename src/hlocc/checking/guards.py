"""Memory that lies against inaccessible pages, so that a stray read or write ends the process."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.shapes import Shape
from hlocc.runtime.arrays import address, strides_of

_NO_ACCESS = 0
_FILLER = 0xFF  # NaN or -1, so that whatever is read before it is written shows

_mprotect: Any = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _protect(start: int, length: int, access: int) -> None:
    if _mprotect(start, length, access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def guarded_bytes(count: int, at_end: bool) -> Array:
    """Bytes that end just before a guard page, or else start just after one."""
    page = mmap.PAGESIZE
    usable = -(-max(count, 1) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
    memory[page:-page] = _FILLER
    for guard in (0, page + usable):
        _protect(address(memory) + guard, page, _NO_ACCESS)
    start = page + usable - count if at_end else page
    return memory[start : start + count]


def guarded_array(shape: Shape, at_end: bool) -> Array:
    """An array in the order of the shape's layout."""
    return np.ndarray(shape.dims, shape.dtype.numpy, guarded_bytes(shape.bytes, at_end), strides=strides_of(shape))


def guarded_argument(array: Array, shape: Shape, at_end: bool) -> Array:
    """A copy that cannot be written to, even by native code."""
    copy = guarded_array(shape, at_end)
    copy[...] = array
    if copy.size:
        into_page = address(copy) % mmap.PAGESIZE
        _protect(address(copy) - into_page, into_page + copy.nbytes, mmap.PROT_READ)
    return copy
