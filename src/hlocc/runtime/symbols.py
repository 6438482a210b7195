"""The native functions that custom calls may name."""

from __future__ import annotations

from hlocc.errors import UnsupportedError
from hlocc.options import near_misses

_addresses: dict[str, int] = {}


def register(name: str, address: int) -> None:
    """The function must stay loaded for as long as any executable that calls it."""
    _addresses[name] = address


def address_of(name: str) -> int:
    if name not in _addresses:
        raise UnsupportedError(f"no native function is registered as {name}", hint=near_misses(name, _addresses))
    return _addresses[name]
