"""Memory that JAX's native code points to."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def forever(thing: T) -> T:
    """Keep an object alive even while Python exits, when JAX may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def array(element: Any, values: Iterable[Any]) -> Any:
    items = list(values)
    return (element * len(items))(*items)


def lasting(thing: Any) -> int:
    """The address of a ctypes object, which is good for ever."""
    return ctypes.addressof(forever(thing))


def new_capsule(address: int, name: bytes | None = None) -> object:
    return _new_capsule(address, forever(name), None)


def read_array(element: Any, address: int | None, count: int) -> tuple[Any, ...]:
    return tuple((element * count).from_address(address)) if address else ()
