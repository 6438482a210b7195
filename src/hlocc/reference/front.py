"""`hlocc.evaluate`."""

from __future__ import annotations

import os
from typing import Any

from hlocc import hlo
from hlocc.reference.evaluator import evaluate_module
from hlocc.reference.values import Value


def evaluate(program: str | bytes | os.PathLike[str], *arrays: Any) -> Value:
    """Run HLO, given as text or as a path, with the reference evaluator."""
    module = hlo.parse(hlo.read(program))
    hlo.verify(module)
    return evaluate_module(module, arrays)
