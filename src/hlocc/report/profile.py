"""Times each kernel where it runs, in the whole threaded program, and sets that against the machine's limits."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc import runtime
from hlocc.compiler import Compilation
from hlocc.cpu.driver import Driver
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.plan import Control
from hlocc.hlo.dtypes import S64
from hlocc.hlo.graph import Module
from hlocc.hlo.shapes import Shape
from hlocc.kernel.ir import I64, Function, Pointer
from hlocc.memory.assignment import Buffer, Home, Move
from hlocc.options import Options
from hlocc.report import work as pieces
from hlocc.report.limits import Limits
from hlocc.report.places import Places
from hlocc.report.work import Work

_MAX_SAMPLES = 2000
# The counters are pairs of ticks and calls. These come before the first piece's.
_CLOCK, _START, _TIMER_COST, _FIRST_PIECE = range(4)


class Row(NamedTuple):
    """One piece of a program. The amounts are for all its calls in one run."""

    name: str
    description: str
    places: list[str]
    tasks: int
    calls: int
    seconds: float
    operations: int
    bytes: int
    least_seconds: float  # that the machine's limits allow
    bound: str  # the limit that sets it


class _TimedDriver(Driver):
    """Reads the clock after each piece, and adds the ticks since the last reading to that piece's counter.

    The counters are one more argument, after the program's own.
    """

    def functions(self) -> Iterator[Function]:
        self.pieces: list[tuple[Work, str]] = []
        self._counters = Pointer(self._address(Buffer(Shape(S64), Home.ARGUMENT, len(self.plan.parameters))), I64)
        self._count(_START)
        self._count(_TIMER_COST)
        return super().functions()

    def after(self, work: Work, *functions: Function | None) -> None:
        self._count(_FIRST_PIECE + len(self.pieces))
        self.pieces.append((work, functions[0].name if functions and functions[0] else ""))

    def _count(self, slot: int) -> None:
        b, counters = self.b, self._counters
        now = b.call("llvm.readcyclecounter", returns=I64)
        b.store(counters, 2 * slot, b.load(counters, 2 * slot) + (now - b.load(counters, _CLOCK)))
        b.store(counters, 2 * slot + 1, b.load(counters, 2 * slot + 1) + 1)
        b.store(counters, _CLOCK, now)


class _TimedCompilation(Compilation):
    def driver(self) -> Driver:
        self.timed = _TimedDriver(self.plan, self.buffers, self.machine, self.is_plain)
        return self.timed


def profile(module: Module, options: Options, arguments: Sequence[Any], seconds: float, limits: Limits) -> list[Row]:
    """A row for each kernel, copy and custom call that ran, slowest first."""
    compilation = _TimedCompilation(module, options)
    image, driver = compilation.image(), compilation.timed
    counters = np.zeros((_FIRST_PIECE + len(driver.pieces), 2), np.int64)
    signature = dataclasses.replace(
        image.signature,
        parameter_names=(*image.signature.parameter_names, "counters"),
        parameters=(*image.signature.parameters, Shape(S64, counters.shape)),
    )
    timed_image = dataclasses.replace(image, signature=signature)
    executable = runtime.load(timed_image, compilation.machine, compilation, options.cache)

    samples, moments = [], []
    deadline = time.perf_counter() + seconds
    while len(samples) < 2 or (time.perf_counter() < deadline and len(samples) < _MAX_SAMPLES):
        counters[:] = 0
        executable(*arguments, counters)
        moments.append(time.perf_counter())
        samples.append(counters.copy())
    tick = (moments[-1] - moments[0]) / max(samples[-1][_CLOCK, 0] - samples[0][_CLOCK, 0], 1)
    # The quicker half of each piece's runs: others may have been interrupted, and a mean sees through a coarse clock.
    ticks, calls = np.sort(samples[1:], axis=0)[: len(samples) // 2].mean(axis=0).T
    times = np.maximum(ticks - calls * ticks[_TIMER_COST], 0) * tick

    rater = _Rater(compilation, limits, driver.arena_bytes)
    measured = zip(driver.pieces, calls[_FIRST_PIECE:], times[_FIRST_PIECE:], strict=True)
    rows = [rater.row(work, name, round(count), float(spent)) for (work, name), count, spent in measured if count]
    return sorted(rows, key=lambda row: -row.seconds)


class _Rater:
    def __init__(self, compilation: Compilation, limits: Limits, arena_bytes: int) -> None:
        self.limits, self.places = limits, Places(compilation.module)
        plan, buffers = compilation.plan, compilation.buffers
        self.entry_buffers = buffers.frames[plan].buffers
        lasting = sum(array.shape.bytes for array in [*plan.parameters, *plan.results])
        self.footprint = lasting + len(buffers.constants) + arena_bytes

    def row(self, work: Work, name: str, calls: int, seconds: float) -> Row:
        operations, moved = pieces.operations(work), self._bytes_by_level(work)
        computing = {peak: count / self.limits.flops[peak] for peak, count in operations.items()}
        moving = {level: count / self.limits.bandwidths[level] for level, count in moved.items()}
        slower = max(computing, moving, key=lambda times: sum(times.values()))
        return Row(
            name=name,
            description=pieces.describe(work),
            places=self.places.of(pieces.instructions_of(work)),
            tasks=work.tasks if isinstance(work, Kernel) else 0,
            calls=calls,
            seconds=seconds,
            operations=calls * operations.total(),
            bytes=calls * moved.total(),
            least_seconds=calls * sum(slower.values()),
            bound=max(slower, key=slower.__getitem__, default=""),
        )

    def _bytes_by_level(self, work: Work) -> Counter[str]:
        """At best, a temporary is in the nearest cache that holds all that this piece touches.

        What lasts from run to run is no nearer than the level that holds the whole program.
        """
        if isinstance(work, Move):
            moved = [(2 * work.target.bytes, False)]
        elif isinstance(work, Control):
            moved = [(array.shape.bytes, False) for array in [*work.inputs, *work.outputs]]
        else:
            buffers = ((self.entry_buffers.get(array), count) for array, count in pieces.traffic(work))
            lasting = Home.ARGUMENT, Home.RESULT, Home.CONSTANT
            moved = [(count, buffer is not None and buffer.final().home in lasting) for buffer, count in buffers]
        own = sum(count for count, _ in moved)
        levels: Counter[str] = Counter()
        for count, is_lasting in moved:
            levels[self.limits.level_holding(self.footprint if is_lasting else own)] += count
        return levels
