"""Scatter and select-and-scatter. Each element takes its updates in their order, so results repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from hlocc.fusion import indexing
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Stage, hero_stage
from hlocc.fusion.tiles import at_point
from hlocc.gpu.block import ALONE, Block, Phase, ceil_div, whole_spans
from hlocc.gpu.launches import THREADS
from hlocc.hlo import ops
from hlocc.hlo.dtypes import S32, S64
from hlocc.hlo.graph import Instruction
from hlocc.hlo.patterns import combining_opcode
from hlocc.hlo.shapes import Shape, tuple_shape
from hlocc.index import flat
from hlocc.index.expr import variables_of
from hlocc.kernel.ir import I32, Value
from hlocc.kernel.scatter import Windows
from hlocc.kernel.selection import Window
from hlocc.passes.expand.building import build, take

FEW_WINDOWS = 64  # that a thread applies one after another sooner than they could be sorted


def _atomic_operation(scatter: Instruction) -> str | None:
    """LLVM's name for the combiner, if the hardware has it and its order makes no difference."""
    opcode, dtype = combining_opcode(scatter["to_apply"]), scatter.dtype
    if not opcode or opcode == "multiply" or not dtype.is_integer or dtype.bits < 32:
        return None
    return ("" if dtype.is_signed else "u") + opcode[:3] if opcode in ("minimum", "maximum") else opcode


def _independent_loops(stage: Stage) -> tuple[list[int], bool]:
    """The loops along which no two updates can meet, and whether windows with different starts may overlap."""
    scatter = stage.roots[0].instruction
    offsets, dims = indexing.scatter_reads(scatter, stage.roots[0].at)[1], scatter.operands[0].dims
    sliding = [d for d in scatter["scatter_dims_to_operand_dims"] if offsets[d].high + 1 < dims[d]]
    fixed = variables_of(offset for d, offset in enumerate(offsets) if d not in sliding)
    loops = [position for position, variable in enumerate(stage.variables) if variable in fixed]
    return loops, any(offsets[d].high for d in sliding)


def with_sorted_windows(scatter: Instruction) -> Instruction:
    """Sort the windows by their starts, where that pays. Then one thread can take each run of equal starts."""
    half, vector_dim = len(scatter.operands) // 2, scatter["index_vector_dim"]
    targets, indices, updates = scatter.operands[:half], scatter.operands[half], scatter.operands[half + 1 :]
    inside, length = scatter["update_window_dims"], len(scatter["scatter_dims_to_operand_dims"])
    outside = [d for d in range(updates[0].shape.rank) if d not in inside]
    count = math.prod(updates[0].dims[d] for d in outside)
    if count <= FEW_WINDOWS or not length or scatter["input_batching_dims"] or scatter["unique_indices"]:
        return scatter
    if _atomic_operation(scatter) or _independent_loops(hero_stage(scatter, targets)[0])[1]:
        return scatter

    if vector_dim < indices.shape.rank:
        indices = ops.transpose(indices, [*(d for d in range(indices.shape.rank) if d != vector_dim), vector_dim])
    indices = ops.reshape(indices, (count, length))
    columns = [ops.slice_along(indices, 1, k, k + 1) for k in range(length)]
    columns.append(ops.iota(S32 if count < 1 << 31 else S64, (count, 1), 0))

    def precedes(*pairs: Instruction) -> Instruction:
        verdict = ops.compare("LT", pairs[0], pairs[1])
        for x, y in zip(pairs[2:-2:2], pairs[3:-2:2], strict=True):
            verdict = ops.select(ops.compare("EQ", x, y), verdict, ops.compare("LT", x, y))
        return verdict

    comparator = ops.computation("precedes", [Shape(x.dtype) for x in columns for _ in range(2)], precedes)
    shape = tuple_shape(x.shape for x in columns)
    *starts, order = ops.leaves(build("sort", shape, columns, dimensions=(0,), is_stable=True, to_apply=comparator))
    window = [updates[0].dims[d] for d in inside]
    rows = (ops.reshape(ops.transpose(x, [*outside, *inside]), (count, *window)) for x in updates)
    moved = [take(x, 0, ops.reshape(order, [count])) for x in rows]
    return scatter.with_operands([*targets, ops.concatenate(starts, 1), *moved]).with_attributes(
        update_window_dims=tuple(range(1, len(window) + 1)), index_vector_dim=1, is_in_runs=True
    )


def scatter_phases(kernel: Kernel) -> Iterator[Phase]:
    (stage,) = kernel.stages
    scatter, (parallel, may_overlap) = stage.roots[0].instruction, _independent_loops(stage)
    is_in_runs = "is_in_runs" in scatter.attributes
    if is_in_runs or _atomic_operation(scatter) or (scatter["unique_indices"] and not may_overlap):
        parallel = list(range(len(stage.dims)))
    emit = partial(_emit_runs, stage) if is_in_runs else partial(_emit_in_order, stage, parallel)
    blocks = ceil_div(math.prod(stage.dims[p] for p in parallel), THREADS)
    yield Phase("scatter", blocks, kernel.inputs, kernel.outputs, emit)


def _emit_in_order(stage: Stage, parallel: list[int], block: Block) -> None:
    b, windows = block.b, Windows(stage, block.generator(stage))
    inside = variables_of(windows.root.at[d] for d in windows.scatter["update_window_dims"])
    serial = sorted(set(range(len(stage.dims))) - set(parallel), key=lambda p: (stage.variables[p] in inside, p))
    with (
        block.points(stage, whole_spans(stage, parallel), block.all_threads) as mine,
        block.points(stage, whole_spans(stage, serial), ALONE) as each,
        b.when(windows.fits(point := mine | each)),
    ):
        target = windows.target(point)
        if operation := _atomic_operation(windows.scatter):
            (view,), (update,) = windows.views, windows.updates(point)
            pointer = block.indices.advance(view.pointer, view.position(at_point(target, point)))
            b.effect("atomic", update.type, (pointer.address, update), operation)
        else:
            windows.update(target, point)


def _emit_runs(stage: Stage, block: Block) -> None:
    """The threads of a run's first window apply the whole run."""
    b, indices, windows = block.b, block.indices, Windows(stage, block.generator(stage))
    along, count = stage.variables[0], stage.dims[0]
    with block.points(stage, whole_spans(stage), block.all_threads) as point:
        starts, first = windows.start_values(point), indices.value(point[along])

        def is_in_run(number: Value) -> Value:
            same = b.compare("ult", number, count)
            window = indices.symbol("window", number, -1, count).clamp(0, count - 1)
            for start, other in zip(starts, windows.start_values(point | {along: window}), strict=True):
                same &= b.compare("eq", start, other)
            return same

        with b.when(windows.fits(point) & ~is_in_run(first - 1)):
            at = at_point(windows.target(point), point)
            totals, number = [b.variable(value) for value in windows.load(at)], b.variable(first)
            with b.while_loop(lambda: is_in_run(number.get())):
                updates = windows.updates(point | {along: indices.symbol("window", number.get(), 0, count - 1)})
                for total, value in zip(totals, windows.combine([x.get() for x in totals], updates), strict=True):
                    total.set(value)
                number.set(number.get() + 1)
            windows.store(at, [total.get() for total in totals])


def select_and_scatter_phases(kernel: Kernel) -> Iterator[Phase]:
    (stage,) = kernel.stages
    yield Phase("select", ceil_div(stage.points, THREADS), kernel.inputs, kernel.outputs, partial(_emit_picks, stage))


def _emit_picks(stage: Stage, block: Block) -> None:
    """Each element asks every window that covers it whether it is the one picked."""
    b, generator, root = block.b, block.generator(stage), stage.roots[0]
    instruction, windows = root.instruction, root.instruction["window"]
    _, source, initial = instruction.operands
    counts, sizes = [ceil_div(w.size, w.stride) for w in windows], [w.size for w in windows]
    with block.points(stage, whole_spans(stage), block.all_threads) as point:
        index, total = at_point(root.at, point), b.variable(generator.element(initial, ()))
        with block.steps(counts, ALONE) as (turns, _):
            rows = list(zip(index, windows, counts, turns, strict=True))
            at = [(i + w.low) // w.stride - (count - 1 - turn) for i, w, count, turn in rows]
            tap = [(i + w.low) % w.stride + (count - 1 - turn) * w.stride for i, w, count, turn in rows]
            with block.only([*zip(at, source.dims, strict=True), *zip(tap, sizes, strict=True)]):
                mine = b.resize(block.indices.value(flat.flatten(tap, sizes)), I32, signed=False)
                with b.when(b.compare("eq", Window(generator, instruction, tuple(at)).winner(), mine)):
                    update = generator.element(source, tuple(at))
                    total.set(generator.apply(instruction["scatter"], [total.get(), update])[0])
        block.memory.store(block.views[instruction], index, total.get())
