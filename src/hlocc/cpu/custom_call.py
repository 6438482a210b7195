"""Calls of native functions."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.errors import UnsupportedError
from hlocc.hlo.graph import Instruction
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value


def emit_custom_call(
    b: Builder, call: Instruction, operands: Sequence[Value], results: Sequence[Value]
) -> tuple[Value, list[str]]:
    """Gives the call's status, and the symbols that it needs."""
    raise UnsupportedError(f"unknown custom call target {call['custom_call_target']!r}", call.span)
