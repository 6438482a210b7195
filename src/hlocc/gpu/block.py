"""What a GPU schedule works with: the threads of one block, their shared memory, barriers and shuffles."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import NamedTuple

from hlocc.fusion.stage import Stage
from hlocc.fusion.tiles import Point, Span
from hlocc.gpu.launches import THREADS
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.index import flat
from hlocc.index.expr import ZERO, Expr, Index
from hlocc.kernel import formats
from hlocc.kernel.access import Memory, View
from hlocc.kernel.builder import Builder
from hlocc.kernel.generator import Generator
from hlocc.kernel.indices import Indices, lane_of
from hlocc.kernel.ir import I8, I32, I64, KERNEL_ALIGNMENT, POINTER, VOID, Pointer, Value

# Schedules plan for a V100. Later GPUs are larger in every respect.
WARP = 32
PROCESSORS = 80
RESIDENT_BLOCKS = PROCESSORS * 2048 // THREADS
MAX_BLOCKS = (1 << 31) - 1
# Of a block's 48 KiB of shared memory. Reductions use up to 4 KiB more, and a persistent kernel has the rest.
SCRATCH_BYTES = 32 * 1024

Limit = tuple[Expr, int]  # a position, and the extent that it has to be below


class Team(NamedTuple):
    """Threads or blocks that share some work, and which of them this one is."""

    member: Expr
    size: int


ALONE = Team(ZERO, 1)


class Phase(NamedTuple):
    """Work for some blocks that need nothing from each other. Alone it is a kernel."""

    role: Hashable  # tells its code apart from that of the other phases of one fusion
    blocks: int
    reads: Sequence[Instruction]
    writes: Sequence[Instruction]
    emit: Callable[[Block], None]
    numbers: tuple[int, ...] = ()  # passed at run time, so that phases which differ only in these share code


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def power_above(count: int) -> int:
    """The least power of two that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def power_below(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1


def register(b: Builder, name: str) -> Value:
    """A special register, such as `tid.x`."""
    return b.resize(b.pure("intrinsic", I32, (), f"nvvm.read.ptx.sreg.{name}"), b.index_type, signed=False)


def barrier(b: Builder) -> None:
    b.effect("intrinsic", VOID, (b.constant(I32, 0),), "nvvm.barrier.cta.sync.aligned.all")


def shared_memory(b: Builder, start: int, size: int) -> tuple[Pointer, int]:
    """Some bytes of shared memory, and where the next may start."""
    end = start + ceil_div(size, KERNEL_ALIGNMENT) * KERNEL_ALIGNMENT
    b.function.shared_bytes = max(b.function.shared_bytes, end)
    return b.advance(Pointer(b.pure("shared", POINTER, ()), I8), start), end


def shuffle(b: Builder, mode: str, x: Value, operand: Value | int) -> Value:
    """`x` as another thread of the warp has it. `mode` is PTX's: `bfly`, `up` or `idx`. The whole warp must call."""
    if x.type.lanes > 1:
        return b.assemble([shuffle(b, mode, b.extract(x, lane), operand) for lane in range(x.type.lanes)])
    bits = b.bitcast(x, x.type.as_integer)
    if x.type.bits == 64:
        low, high = (shuffle(b, mode, b.resize(half, I32, signed=False), operand) for half in (bits, bits >> 32))
        return b.bitcast(b.resize(high, I64, signed=False) << 32 | b.resize(low, I64, signed=False), x.type)
    which = b.constant(I32, operand) if isinstance(operand, int) else b.resize(operand, I32, signed=False)
    everyone, last = b.constant(I32, -1), b.constant(I32, 0 if mode == "up" else WARP - 1)
    operands = everyone, b.resize(bits, I32, signed=False), which, last
    moved = b.effect("intrinsic", I32, operands, f"nvvm.shfl.sync.{mode}.i32")
    return b.bitcast(b.resize(moved, bits.type, signed=False), x.type)


class Block:
    """One block of a phase. Barriers and shuffles may stand only where all of its threads go."""

    def __init__(self, b: Builder, number: Value, count: int, shared_top: int) -> None:
        self.b, self.indices, self.shared_top = b, Indices(b), shared_top
        self.memory = Memory(self.indices)
        self.number = self.indices.symbol("block", number, 0, count - 1)
        self.thread = self.indices.symbol("thread", register(b, "tid.x"), 0, THREADS - 1)
        self.threads = Team(self.thread, THREADS)
        self.all_threads = Team(self.number * THREADS + self.thread, count * THREADS)
        self.views: dict[Instruction, View] = {}
        self.numbers: Sequence[Value] = ()

    def generator(self, stage: Stage) -> Generator:
        generator = Generator(self.memory, stage.members, self.views)
        self.indices.look_up = generator.look_up
        return generator

    def scratch(self, shape: Shape) -> View:
        pointer, self.shared_top = shared_memory(self.b, self.shared_top, shape.bytes)
        return View(pointer._replace(element=formats.memory_type(shape.dtype)), shape)

    @contextmanager
    def only(self, limits: Sequence[Limit]) -> Iterator[None]:
        """For the threads whose positions are all within their limits. A negative position is not."""
        tests = [self.b.compare("ult", self.indices.value(at), n) for at, n in limits if at.high >= n or at.low < 0]
        with ExitStack() as stack:
            if tests:
                stack.enter_context(self.b.when(reduce(Value.__and__, tests)))
            yield

    def within(self, at: Expr, extent: int) -> Expr:
        """`at`, for use where `only` has checked it. Generators must not be shown the range of the idle threads."""
        return at if at.high < extent else self.indices.symbol("at", self.indices.value(at), 0, extent - 1)

    @contextmanager
    def steps(self, dims: Sequence[int], team: Team) -> Iterator[tuple[Index, list[Limit]]]:
        """Deal out `dims` to a team, neighbours to neighbours. Every member takes every step, with work or without."""
        # Outer dimensions get loops of their own, which need no division, if the inner ones keep the team busy.
        inner = len(dims)
        while inner and (size := math.prod(dims[inner:])) % team.size and size < 8 * team.size:
            inner -= 1
        size = math.prod(dims[inner:])
        with ExitStack() as stack:
            outer = [stack.enter_context(self.indices.loop("outer", 0, n)) for n in dims[:inner]]
            step = stack.enter_context(self.indices.loop("step", 0, ceil_div(size, team.size)))
            position = step * team.size + team.member
            yield (*outer, *flat.unflatten(self.within(position, size), dims[inner:])), [(position, size)]

    @contextmanager
    def tile_steps(
        self, stage: Stage, spans: dict[int, Span], team: Team, lanes: int = 1
    ) -> Iterator[tuple[Point, list[Limit]]]:
        """`steps` through some of a stage's loops, by position. Vectors lie along the last of them."""
        widths = [lanes if k == len(spans) - 1 else 1 for k in range(len(spans))]
        dims = [span.size // width for span, width in zip(spans.values(), widths, strict=True)]
        with self.steps(dims, team) as (index, limits):
            point = {}
            for (position, span), i, width in zip(spans.items(), index, widths, strict=True):
                at, extent = span.start // width + i, stage.dims[position] // width
                limits.append((at, extent))
                point[stage.variables[position]] = self.within(at, extent) * width + lane_of(width).expr
            yield point, limits

    @contextmanager
    def points(self, stage: Stage, spans: dict[int, Span], team: Team, lanes: int = 1) -> Iterator[Point]:
        with self.tile_steps(stage, spans, team, lanes) as (point, limits), self.only(limits):
            yield point


def whole_spans(stage: Stage, positions: Sequence[int] | None = None) -> dict[int, Span]:
    return {p: Span(ZERO, stage.dims[p]) for p in (range(len(stage.dims)) if positions is None else positions)}
