"""Copies of whole buffers."""

from __future__ import annotations

from hlocc.cpu.routine import start_task
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I1, I8, Function, Pointer, Value
from hlocc.machine import Machine

TASK_BYTES = 1 << 17


def copy_bytes(b: Builder, target: Value, source: Value, size: Value) -> None:
    b.call("llvm.memcpy.p0.p0.i64", target, source, size, b.constant(I1, 0))


def copier(size: int, machine: Machine) -> Function:
    """A function for the thread pool, each of whose tasks copies TASK_BYTES from its second buffer to its first."""
    b, table, task, _ = start_task(f"copy.{size}", machine)
    start = task * TASK_BYTES
    target, source = (b.advance(Pointer(b.load(table, k), I8), start).address for k in range(2))
    copy_bytes(b, target, source, b.intrinsic("umin", size - start, TASK_BYTES))
    return b.function
