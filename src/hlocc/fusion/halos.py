"""Stages whose readers look past the edges of their tile, as stencils and convolutions do.

Such a stage can still join its readers' kernel, if each tile computes all that it needs, margins included. The
margins are then computed twice, and the array never exists whole.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from hlocc.fusion import cost
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Kind, Stage
from hlocc.fusion.tiles import Span, spans_of
from hlocc.hlo.graph import Instruction
from hlocc.index.expr import ZERO, Expr, Variable
from hlocc.machine import Machine

MAX_SIZE = 600  # of a kernel's stages together
MIN_ROW = 64  # elements, where a margin cuts the last dimension


def spans_in(kernel: Kernel, cuts: Sequence[Span]) -> dict[Stage, list[Span]]:
    """The part of each stage's loops that one tile covers."""
    spans: dict[Stage, list[Span]] = {}
    for stage in reversed(kernel.stages):
        spans[stage] = _needed(stage, spans) if stage in kernel.recomputed else spans_of(stage, kernel.grid, cuts)
    return spans


def _needed(stage: Stage, readers: dict[Stage, list[Span]]) -> list[Span]:
    """The least box that holds all that the readers' tiles load."""
    written, spans = dict(stage.stores()), []
    loads = [(reader, at, written[array]) for reader in readers for array, at in reader.loads if array in written]
    for variable, n in zip(stage.variables, stage.dims, strict=True):
        reaches = [_reach(at[own.index(variable.expr)], reader, readers[reader]) for reader, at, own in loads]
        low, high = min(reach[1] for reach in reaches), max(reach[2] for reach in reaches)
        if len({reach[0] for reach in reaches}) > 1 or high - low + 1 >= n:
            spans.append(Span(ZERO, n))
        else:
            spans.append(Span((reaches[0][0] + low).clamp(0, n - (high - low + 1)), high - low + 1))
    return spans


def _reach(index: Expr, reader: Stage, spans: Sequence[Span]) -> tuple[Expr, int, int]:
    """The part of an index that moves with the tile, and how far below and above that it goes within one."""
    free = index.unclamped()
    if not all(isinstance(atom, Variable) for atom, _ in free.terms):
        return ZERO, index.low, index.high
    base, low, high = ZERO + free.offset, 0, 0
    for variable, (start, size) in zip(reader.variables, spans, strict=True):
        step = free.stride(variable) or 0
        base, low, high = base + start * step, low + min(0, step * (size - 1)), high + max(0, step * (size - 1))
    # A tile that lies wholly beyond a clamp still reads the element at the clamp.
    below, above = (max(0, moved - (high - low)) for moved in (free.high - index.high, index.low - free.low))
    return base - base.offset, base.offset + low - below, base.offset + high + above


def absorb_producers(kernels: Sequence[Kernel], needed_whole: Container[Instruction], machine: Machine) -> list[Kernel]:
    """Move lone elementwise stages into the one kernel that reads them, where that saves more than it repeats."""
    readers: dict[Instruction, set[Kernel]] = {}
    for kernel in kernels:
        for load in (load for stage in kernel.stages for load in stage.loads):
            readers.setdefault(load.array, set()).add(kernel)
    hosts: dict[Kernel, Kernel] = {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.stages[0].level):
        stage, *others = kernel.stages
        if others or stage.kind is not Kind.LOOP or stage.reduced or any(x in needed_whole for x in stage.outputs):
            continue
        users = {hosts.get(user, user) for output in stage.outputs for user in readers.get(output, ())}
        if len(users) == 1 and _pays(stage, kernel.work, host := users.pop(), machine):
            host.stages.insert(0, stage)
            host.recomputed.add(stage)
            host.work += kernel.work
            hosts[kernel] = host
    return [kernel for kernel in kernels if kernel not in hosts]


def _pays(stage: Stage, work: int, host: Kernel, machine: Machine) -> bool:
    size = sum(output.shape.bytes for output in stage.outputs)
    steps = {variable.expr for variable in stage.variables}
    is_plain = all(not array.shape.layout and steps <= set(at) for array, at in stage.stores())
    is_open = all(each.kind in (Kind.LOOP, Kind.CONTRACTION) for each in host.stages)
    if not (host.grid and is_plain and is_open and machine.l2_bytes < size):
        return False
    if stage.size + sum(each.size for each in host.stages) > MAX_SIZE:
        return False
    cuts = [Span(Variable("tile", 0, axis.tiles - 1).expr * axis.tile, axis.tile) for axis in host.grid]
    spans = _needed(stage, spans_in(host, cuts))
    share = math.prod(span.size for span in spans) / stage.points
    is_short = spans[-1].size < min(MIN_ROW, stage.dims[-1])
    saved = 2 * size / cost.BYTES_PER_CYCLE + host.work / 25  # the latter for the memory's sake
    return not is_short and share * size <= machine.l2_bytes / 2 and (share * host.tiles - 1) * work <= saved
