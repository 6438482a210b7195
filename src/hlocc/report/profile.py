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
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import S64
from hlocc.hlo.shapes import Shape
from hlocc.kernel.ir import I64, Function, Pointer
from hlocc.memory.assignment import Buffer, Home, Move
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
    work: Work | None = None  # if it is one piece, and not a total


class RecordingDriver(Driver):
    """Lists the pieces of a program, each with the functions that it calls."""

    groups_kernels = False  # each kernel is shown by itself

    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation.plan, compilation.buffers, compilation.machine, compilation.is_plain)
        self.pieces: list[tuple[Work, list[Function]]] = []

    def after(self, work: Work, *functions: Function | None) -> None:
        self.pieces.append((work, [function for function in functions if function]))


class _TimedDriver(RecordingDriver):
    """Reads the clock after each piece, and adds the ticks since the last reading to that piece's counter.

    The counters are one more argument, after the program's own. A loop whose trips run side by side is one piece.
    """

    def functions(self) -> Iterator[Function]:
        self._counters = Pointer(
            self.routine.address(Buffer(Shape(S64), Home.ARGUMENT, len(self.plan.parameters))), I64
        )
        self._count(_START)
        self._count(_TIMER_COST)
        return super().functions()

    def after(self, work: Work, *functions: Function | None) -> None:
        if not self.routine.is_task:
            self._count(_FIRST_PIECE + len(self.pieces))
            super().after(work, *functions)

    def _count(self, slot: int) -> None:
        b, counters = self.routine.b, self._counters
        now = b.call("llvm.readcyclecounter", returns=I64)
        b.store(counters, 2 * slot, b.load(counters, 2 * slot) + (now - b.load(counters, _CLOCK)))
        b.store(counters, 2 * slot + 1, b.load(counters, 2 * slot + 1) + 1)
        b.store(counters, _CLOCK, now)


def profile(compilation: Compilation, arguments: Sequence[Any], seconds: float, limits: Limits) -> list[Row]:
    """A row for each kernel, copy and custom call that ran, slowest first."""
    driver = _TimedDriver(compilation)
    image = compilation.image(driver)
    counters = np.zeros((_FIRST_PIECE + len(driver.pieces), 2), np.int64)
    signature = dataclasses.replace(
        image.signature,
        parameter_names=(*image.signature.parameter_names, "counters"),
        parameters=(*image.signature.parameters, Shape(S64, counters.shape)),
    )
    timed_image = dataclasses.replace(image, signature=signature)
    executable = runtime.load(timed_image, compilation.machine, compilation, compilation.options.cache)

    samples: list[Array] = []
    moments = []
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
    rows = [rater.row(*piece, round(count), float(spent)) for piece, count, spent in measured if count]
    return sorted(rows, key=lambda row: -row.seconds)


class _Rater:
    def __init__(self, compilation: Compilation, limits: Limits, arena_bytes: int) -> None:
        self.limits, self.places = limits, Places(compilation.module)
        plan, buffers = compilation.plan, compilation.buffers
        self.entry_buffers = buffers.frames[plan].buffers
        lasting = sum(array.shape.bytes for array in [*plan.parameters, *plan.results])
        self.footprint = lasting + len(buffers.constants) + arena_bytes

    def row(self, work: Work, functions: Sequence[Function], calls: int, seconds: float) -> Row:
        operations: Counter[str] = Counter()
        moved: Counter[str] = Counter()
        for part in pieces.parts_of(work):
            operations += pieces.operations(part)
            moved += self._bytes_by_level(part)
        tasks = pieces.trips_of(work) or (work.tasks if isinstance(work, Kernel) else 0)
        repeats = calls * (pieces.trips_of(work) or 1)
        computing = {peak: count / self.limits.flops[peak] for peak, count in operations.items()}
        moving = {level: count / self.limits.bandwidths[level] for level, count in moved.items()}
        slower = max(computing, moving, key=lambda times: sum(times.values()))
        return Row(
            name=functions[0].name if functions else "",
            description=pieces.describe(work),
            places=self.places.of(pieces.instructions_of(work)),
            tasks=tasks,
            calls=calls,
            seconds=seconds,
            operations=repeats * operations.total(),
            bytes=repeats * moved.total(),
            least_seconds=repeats * sum(slower.values()),
            bound=max(slower, key=slower.__getitem__, default=""),
            work=work,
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
