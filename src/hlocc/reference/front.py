"""`hlocc.evaluate`."""

from __future__ import annotations

import os
from typing import Any

from hlocc import hlo
from hlocc.errors import UnsupportedError
from hlocc.hlo import devices
from hlocc.reference.evaluator import evaluate_module
from hlocc.reference.values import Value


def evaluate(program: str | bytes | os.PathLike[str], *arrays: Any) -> Value:
    """Run HLO, given as text or as a path, with the reference evaluator."""
    module = hlo.parse(hlo.read(program))
    hlo.verify(module)
    if devices.needs_several(module):
        hint = "hlocc run --check evaluates it on them all"
        raise UnsupportedError(f"{module.name} is for {devices.grid_of(module)}", hint=hint)
    return evaluate_module(module, arrays)
