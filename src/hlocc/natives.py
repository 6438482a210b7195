"""The native functions that programs call: the user's custom call targets, and SciPy's LAPACK and BLAS.

Compiled code knows each by a symbol alone, and gets its address when it is loaded, so it may be cached.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from urllib.parse import unquote_to_bytes

from hlocc.errors import Span, UnsupportedError
from hlocc.options import near_misses

TARGET_PREFIX = "hlocc_target_"
LAPACK_PREFIX = "hlocc_lapack_"

# A program that a target stops returns the target's place among its imports, above that target's status.
STATUS_BITS = 16
MAX_STATUS = (1 << STATUS_BITS - 1) - 1

TARGETS: dict[str, int] = {}  # addresses, by name
BOUND_WHEN_LOADED: set[str] = set()  # targets for which each program is given a function of its own

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_address(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def lapack_address(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # slow to load, and most programs never need it

    return capsule_address(cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name])


def target_address(target: str, at: Span | None = None, built_in: Iterable[str] = ()) -> int:
    """`built_in` has the other names that a misspelt one may have meant."""
    if target not in TARGETS:
        hint = near_misses(target, [*TARGETS, *built_in]) or "give it a function with hlocc.register_custom_call"
        raise UnsupportedError(f"unknown custom call target {target!r}", at, hint)
    return TARGETS[target]


def symbol_of(target: str) -> str:
    """A target's name is any text. In its symbol, each byte that C would not take in a name is spelt `$XX`."""
    spelt = re.sub(rb"\W", lambda byte: b"$%02X" % byte[0][0], target.encode(errors="surrogateescape"))
    return TARGET_PREFIX + spelt.decode()


def target_of(symbol: str) -> str:
    return unquote_to_bytes(symbol.removeprefix(TARGET_PREFIX).replace("$", "%")).decode(errors="surrogateescape")


def failure(target: str, status: int) -> str:
    beyond = " or beyond" if abs(status) >= MAX_STATUS else ""
    return f"custom call {target!r} failed with status {max(-MAX_STATUS, min(status, MAX_STATUS))}{beyond}"
