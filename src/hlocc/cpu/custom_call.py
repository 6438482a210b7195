"""Calls of the functions that users register."""

from __future__ import annotations

import numpy as np

from hlocc import natives
from hlocc.hlo import lapack
from hlocc.hlo.graph import Instruction
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I32, I64, Pointer
from hlocc.passes.expand.layouts import BUILT_IN_TARGETS


def emit_custom_call(b: Builder, call: Instruction, table: Pointer, imports: dict[str, None]) -> None:
    """`table` holds the addresses of the operands, then of the results. If the call fails, the program returns."""
    target = call["custom_call_target"]
    if target not in natives.BOUND_WHEN_LOADED:
        natives.target_address(target, call.span, [*lapack.TARGETS, *BUILT_IN_TARGETS])
    symbol = natives.symbol_of(target)
    imports[symbol] = None
    config = call["backend_config"].encode(errors="surrogateescape")
    arguments = (
        table.address,
        b.advance(table, len(call.operands)).address,
        b.table(np.frombuffer(config + b"\0", np.uint8)).address,
        b.constant(I64, len(config)),
    )
    status = b.call(symbol, *arguments, returns=I32)
    with b.when(b.compare("ne", status, 0), is_rare=True):
        status = b.intrinsic("smax", b.intrinsic("smin", status, natives.MAX_STATUS), -natives.MAX_STATUS)
        b.finish(status & (1 << natives.STATUS_BITS) - 1 | list(imports).index(symbol) << natives.STATUS_BITS)
