"""Calls of the runtime's exchanges."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.hlo.graph import Instruction
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I32, I64, Pointer, Value
from hlocc.passes.expand.collectives import Exchange


def emit_exchange(
    b: Builder, op: Instruction, call: Value, addresses: Sequence[Value], exchanges: dict[Exchange, int]
) -> None:
    """`exchanges` numbers them for the runtime. If one fails, the program returns."""
    if op["exchange"] is None:
        b.store(Pointer(addresses[0], I32), 0, b.call("hlocc_device_number", call, returns=I32))
        return
    number = exchanges.setdefault(op["exchange"], len(exchanges))
    status = b.call("hlocc_exchange", call, b.constant(I64, number), *addresses, returns=I32)
    with b.when(b.compare("ne", status, 0), is_rare=True):
        b.finish(status)
