"""Turns a kernel into a function: the walk over its tiles, its scratch, and a schedule for each stage."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlocc.cpu import prefetch, streaming
from hlocc.cpu.microkernel import emit_contraction
from hlocc.cpu.nest import emit_nest
from hlocc.cpu.partials import Partials
from hlocc.cpu.scan import emit_scan
from hlocc.cpu.scatter import emit_scatter
from hlocc.cpu.select_and_scatter import emit_select_and_scatter
from hlocc.cpu.sort import emit_sort
from hlocc.cpu.tile import Tile
from hlocc.fusion.halos import spans_in
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.placement import allocated_size, part_of
from hlocc.fusion.stage import Kind, Stage
from hlocc.fusion.tiles import Span, part_written
from hlocc.hlo.dtypes import F32
from hlocc.hlo.graph import Instruction
from hlocc.index import flat
from hlocc.index.expr import ZERO, Expr, constant
from hlocc.kernel import formats
from hlocc.kernel.access import Memory, View
from hlocc.kernel.builder import Builder
from hlocc.kernel.generator import Generator
from hlocc.kernel.indices import Indices
from hlocc.kernel.ir import I8, I64, POINTER, Aliasing, Function, Pointer, Type
from hlocc.machine import Machine
from hlocc.memory import arena

MAX_LOCAL_BYTES = 512  # scratch this small goes on the stack, from where LLVM lifts it into registers

SCHEDULES: dict[Kind, Callable[[Tile], None]] = {
    Kind.LOOP: emit_nest,
    Kind.CONTRACTION: emit_contraction,
    Kind.UPDATE: emit_nest,
    Kind.SCAN: emit_scan,
    Kind.SCATTER: emit_scatter,
    Kind.SELECT_AND_SCATTER: emit_select_and_scatter,
    Kind.SORT: emit_sort,
}


class Site(NamedTuple):
    """What is known where a kernel is called."""

    aliasing: tuple[Aliasing, ...]  # of its inputs, its outputs, then its workspace if it has one
    is_in_place: bool
    is_in_loop: bool


class Compiled(NamedTuple):
    """With one task, `function` takes the buffers and then scratch. With more, it is a kernel for the thread pool."""

    function: Function
    finish: Function | None  # takes the buffers, and combines the tasks' partial results
    scratch_bytes: int


def emit_kernel(name: str, kernel: Kernel, site: Site, machine: Machine, is_plain: bool) -> Compiled:
    body = _Emitter(name, kernel, site, machine, is_plain, is_task=kernel.tasks > 1)
    body.emit_tiles()
    if body.far_outputs:
        body.b.drain_stores()
    body.b.function.subject = ", ".join(f"{output.name}: {output.shape}" for output in kernel.outputs)
    if not body.partials.offsets:
        return Compiled(body.b.function, None, body.scratch_bytes)
    finish = _Emitter(f"{name}.finish", kernel, site, machine, is_plain, is_task=False)
    finish.partials.finish(finish.views)
    return Compiled(body.b.function, finish.b.function, body.scratch_bytes)


class _Emitter:
    def __init__(self, name: str, kernel: Kernel, site: Site, machine: Machine, is_plain: bool, is_task: bool) -> None:
        self.kernel, self.site, self.is_plain = kernel, site, is_plain
        self.b = b = Builder(name, machine)
        self.indices = Indices(b)
        self.memory = Memory(self.indices)
        b.function.scopes = frozenset(each.scope for each in site.aliasing if each.scope is not None)
        if is_task:
            table = Pointer(b.parameter("buffers", POINTER), POINTER)
            self.task = self.indices.symbol("task", b.parameter("task", I64), 0, kernel.tasks - 1)
            addresses = [b.load(table, k) for k in range(len(site.aliasing))]
        else:
            self.task, addresses = ZERO, [b.parameter("buffer", POINTER) for _ in site.aliasing]
        self.scratch = Pointer(b.parameter("scratch", POINTER), I8)
        self.scratch_bytes = self._scratch_base = self._scratch_top = 0

        self.views: dict[Instruction, View] = {}
        for array, address, aliasing in zip([*kernel.inputs, *kernel.outputs], addresses, site.aliasing, strict=False):
            pointer = Pointer(address, formats.memory_type(array.dtype), aliasing)
            self.views[array] = View(b.settle(pointer) if array in kernel.inputs else pointer, array.shape)
        self.ahead = prefetch.distances(kernel, machine)
        self.far_outputs = set() if site.is_in_place or is_plain else streaming.far_outputs(kernel, machine)
        has_workspace = len(addresses) > len(self.views)
        workspace = Pointer(addresses[-1], I8, site.aliasing[-1]) if has_workspace else self.scratch
        self.partials = Partials(kernel, self.memory, workspace)

    def emit_tiles(self) -> None:
        kernel, partials = self.kernel, self.partials
        partials.start(own := partials.of_task(self.task))
        if not kernel.grid:
            self._emit_stages([], self.views)
            return
        first, last = ((self.task + end) * kernel.tiles // kernel.tasks for end in (0, 1))
        count = math.ceil(kernel.tiles / kernel.tasks)
        if (length := partials.tiles_together(count)) >= count:
            self._walk(first, last, self.views | own)
            return

        recent = {x: view._replace(pointer=self._more_scratch(view.pointer.element, x.size)) for x, view in own.items()}
        self._scratch_base = self._scratch_top
        with self.indices.loop("run", 0, math.ceil(count / length)) as run:
            start = first + run * length
            stop = self.b.intrinsic("smin", self.indices.value(start + length), self.indices.value(last))
            partials.start(recent)
            self._walk(start, self.indices.symbol("stop", stop, 0, kernel.tiles), self.views | recent)
            partials.add(own, recent)

    def _walk(self, first: Expr, last: Expr, views: dict[Instruction, View]) -> None:
        grid = self.kernel.grid
        with self.indices.loop("tile", first, last) as tile:
            *outer, innermost = grid
            *numbers, number = (self.indices.value(i) for i in flat.unflatten(tile, [axis.tiles for axis in grid]))
            spans = [
                Span(self.indices.symbol("tile", value, 0, axis.tiles - 1) * axis.tile, axis.tile)
                for axis, value in zip(outer, numbers, strict=True)
            ]
            whole, rest = divmod(innermost.extent, innermost.tile)
            full = Span(self.indices.symbol("tile", number, 0, whole - 1) * innermost.tile, innermost.tile)
            if not rest:
                self._emit_stages([*spans, full], views)
                return
            with self.b.when(self.b.compare("ult", number, whole)):
                self._emit_stages([*spans, full], views)
            with self.b.otherwise():
                self._emit_stages([*spans, Span(constant(whole * innermost.tile), rest)], views)

    def _emit_stages(self, cuts: Sequence[Span], outer_views: dict[Instruction, View]) -> None:
        kernel = self.kernel
        spans = spans_in(kernel, cuts)
        views, top = self._scratch_views(spans, outer_views)
        for stage in kernel.stages:
            self._scratch_top = top
            far = {x: views[x]._replace(ahead=distance) for x, distance in self.ahead.get(stage, {}).items()}
            generator = Generator(self.memory, stage.members, views | far if far else views)
            tile = Tile(
                stage,
                spans[stage],
                generator,
                self._more_scratch,
                self.task,
                1 if kernel.grid else kernel.tasks,
                self.is_plain,
                self.site.is_in_place,
                self.site.is_in_loop,
                kernel.accumulates(stage),
                self.far_outputs,
            )
            self.indices.look_up = generator.look_up
            SCHEDULES[stage.kind](tile)
            for output in stage.outputs:
                views[output] = views[output]._replace(pointer=self.b.settle(views[output].pointer))

    def _scratch_views(
        self, spans: dict[Stage, list[Span]], outer: dict[Instruction, View]
    ) -> tuple[dict[Instruction, View], int]:
        """Add the arrays that never leave the kernel, each the size of one tile. Gives the scratch that they take."""
        stages, views = self.kernel.stages, dict(outer)
        last_read = {load.array: number for number, stage in enumerate(stages) for load in stage.loads}
        large: list[tuple[Instruction, arena.Lifetime]] = []
        for number, stage in enumerate(stages):
            for root in stage.roots:
                for array in (output for output in root.outputs if output not in outer):
                    part = part_written(stage, root, array, spans[stage])
                    dtype = F32 if formats.is_narrow_float(array.dtype) else array.dtype  # as registers hold it
                    shape = part_of(array.shape._replace(dtype=dtype), tuple(span.size for span in part))
                    element, size = formats.memory_type(dtype), allocated_size(shape)
                    is_small = size * dtype.bytes <= MAX_LOCAL_BYTES
                    pointer = self.b.local(element, size) if is_small else self.scratch._replace(element=element)
                    views[array] = View(pointer, shape, tuple(span.start for span in part))
                    if not is_small:
                        large.append((array, arena.Lifetime(number, last_read.get(array, number), size * dtype.bytes)))
        offsets, top = arena.pack([lifetime for _, lifetime in large])
        top += self._scratch_base
        for (array, _), offset in zip(large, offsets, strict=True):
            pointer = self._scratch_at(self._scratch_base + offset, views[array].pointer.element)
            views[array] = views[array]._replace(pointer=pointer)
        self.scratch_bytes = max(self.scratch_bytes, top)
        return views, top

    def _scratch_at(self, offset: int, element: Type) -> Pointer:
        return self.b.advance(self.scratch, offset)._replace(element=element)

    def _more_scratch(self, element: Type, count: int) -> Pointer:
        start = self._scratch_top
        self._scratch_top += arena.aligned(count * element.bits // 8)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_top)
        return self._scratch_at(start, element)
