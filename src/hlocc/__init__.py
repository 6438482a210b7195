"""A compiler from XLA's HLO to native code."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from hlocc.errors import Error

if TYPE_CHECKING:
    from hlocc.compiler import compile
    from hlocc.distributed import on_ranks, on_threads
    from hlocc.jax.jit import jit
    from hlocc.libraries.loading import load
    from hlocc.reference.front import evaluate
    from hlocc.runtime.symbols import register_custom_call

__all__ = ["Error", "compile", "evaluate", "jit", "load", "on_ranks", "on_threads", "register_custom_call"]

# Imported on first use, as NumPy, LLVM and JAX are slow to load.
_HOMES = {
    "compile": "hlocc.compiler",
    "evaluate": "hlocc.reference.front",
    "jit": "hlocc.jax.jit",
    "load": "hlocc.libraries.loading",
    "on_ranks": "hlocc.distributed",
    "on_threads": "hlocc.distributed",
    "register_custom_call": "hlocc.runtime.symbols",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hlocc' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]
