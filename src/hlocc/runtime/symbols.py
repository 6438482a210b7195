"""`hlocc.register_custom_call`, and the addresses of the native functions that a program imports."""

from __future__ import annotations

import ctypes
from _ctypes import CFuncPtr
from collections.abc import Sequence
from typing import Any

from hlocc import natives
from hlocc.errors import ArgumentError
from hlocc.hlo import lapack
from hlocc.passes.expand.layouts import BUILT_IN_TARGETS

_kept: list[object] = []  # an executable may still call a function whose name has since been given to another


def register_custom_call(name: str, function: object) -> None:
    """Have custom calls to the target `name` run `function`, in programs that are compiled or evaluated from now on.

    It is an address, a ctypes function, a numba `cfunc` or a PyCapsule, of the C type

        int32_t function(void *const *operands, void *const *results, const char *config, size_t config_size)

    and returns 0 unless it failed. docs/custom-calls.md has the rest.
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a custom call target is a string that is not empty, not {name!r}")
    if name in BUILT_IN_TARGETS or name in lapack.TARGETS:
        raise ArgumentError(f"the custom call target {name!r} is built in")
    address = _address(function)
    if type(address) is not int or not 0 < address < 1 << 64:
        raise ArgumentError(
            f"the function for {name!r} must be an address, a ctypes function, a numba cfunc or a PyCapsule, "
            f"and not null: got {function!r}"
        )
    _kept.append(function)
    natives.TARGETS[name] = address


def _address(function: Any) -> object:
    if isinstance(function, CFuncPtr | ctypes.c_void_p):
        return ctypes.cast(function, ctypes.c_void_p).value
    if type(function).__name__ == "PyCapsule":
        return natives.capsule_address(function)
    return getattr(function, "address", function)


def address_of(symbol: str) -> int:
    if symbol.startswith(natives.LAPACK_PREFIX):
        return natives.lapack_address(symbol.removeprefix(natives.LAPACK_PREFIX))
    return natives.target_address(natives.target_of(symbol))


def failure(imports: Sequence[str], code: int) -> str:
    """What a program's nonzero return value means."""
    return natives.failure(natives.target_of(imports[code >> natives.STATUS_BITS]), ctypes.c_int16(code).value)
