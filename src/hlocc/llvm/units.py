"""Deals a program's functions into LLVM modules that can be compiled side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlocc.kernel.ir import Function
from hlocc.llvm.lower import lower
from hlocc.machine import Machine
from hlocc.options import Options

UNIT_SIZE = 150  # instructions; smaller functions share a module, which has a cost of its own


def units_of(functions: Iterable[Function], machine: Machine, options: Options) -> Iterator[str]:
    """On the CPU the modules are linked, so what several kernels call is compiled once."""
    linked: set[Function] = set()
    batch: list[Function] = []
    for function in functions:
        is_linked = not machine.is_gpu and options.schedule == "tuned" and options.opt_level is None
        for each in [*(_new_callees(function, linked) if is_linked else ()), function]:
            batch.append(each)
            if sum(member.size for member in batch) >= UNIT_SIZE:
                yield lower(batch, machine, options, linked)
                batch = []
    if batch:
        yield lower(batch, machine, options, linked)


def _new_callees(function: Function, linked: set[Function]) -> Iterator[Function]:
    for callee in function.callees:
        if callee not in linked:
            yield from _new_callees(callee, linked)
            if not callee.is_inlined:
                linked.add(callee)
                yield callee
