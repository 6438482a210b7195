"""Running reductions: a warp for each row, or a thread for each column. Long ones are cut into segments first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

from hlocc.fusion.kernel import Kernel
from hlocc.fusion.stage import Stage
from hlocc.fusion.tiles import at_point
from hlocc.gpu import coalescing
from hlocc.gpu.block import PROCESSORS, WARP, Block, Phase, Team, ceil_div, power_above, shuffle, whole_spans
from hlocc.gpu.launches import THREADS
from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding, WindowDimension
from hlocc.hlo.graph import Instruction
from hlocc.hlo.patterns import scan_of
from hlocc.kernel.generator import reducing_opcode
from hlocc.kernel.indices import lane_of
from hlocc.kernel.ir import Value

LONG_SCAN = 128  # steps; a float sum's error grows with their number
SHORT_SCAN = 16  # steps, for when there are too few rows to occupy the GPU


def in_segments(scan: Instruction, dimension: int, is_backwards: bool) -> Instruction:
    """Scan each segment, scan their totals, and combine the two."""
    (x, neutral), dims = scan.operands, scan.dims
    length, is_row = dims[dimension], math.prod(dims[dimension + 1 :]) == 1
    threads, step = (WARP, WARP * coalescing.MAX_LANES) if is_row else (1, 1)
    segment = step * (LONG_SCAN if scan.size // length * threads >= PROCESSORS * THREADS else SHORT_SCAN)
    if length <= 2 * segment or not (opcode := reducing_opcode(scan)):
        return scan

    def padded(array: Instruction, low: int, high: int) -> Instruction:
        return ops.pad(
            array, neutral, (Padding(low, high) if d == dimension else Padding(0, 0) for d in range(len(dims)))
        )

    def scanned(array: Instruction, along: int) -> Instruction:
        window = tuple(
            WindowDimension(n, low=n - 1) if d == along else WindowDimension(1) for d, n in enumerate(array.dims)
        )
        return Instruction("reduce-window", array.shape, (array, neutral), {**scan.attributes, "window": window})

    before, after, count = dims[:dimension], dims[dimension + 1 :], ceil_div(length, segment)
    x = padded(ops.reverse(x, [dimension]) if is_backwards else x, 0, count * segment - length)
    inner = scanned(ops.reshape(x, (*before, count, segment, *after)), dimension + 1)
    totals = ops.reshape(ops.slice_along(inner, dimension + 1, segment - 1, segment), (*before, count, *after))
    earlier = padded(in_segments(scanned(totals, dimension), dimension, False), 1, -1)
    spread = ops.broadcast(earlier, inner.dims, (d for d in range(len(dims) + 1) if d != dimension + 1))
    whole = ops.reshape(ops.elementwise(opcode, spread, inner), x.dims)
    result = ops.slice_along(whole, dimension, 0, length)
    return ops.reverse(result, [dimension]) if is_backwards else result


def scan_phases(kernel: Kernel) -> Iterator[Phase]:
    (stage,) = kernel.stages
    (along,) = stage.whole
    is_row, length = along == len(stage.dims) - 1, stage.dims[along]
    lanes = coalescing.lanes_along(stage, along) if is_row else 1
    width = min(WARP, power_above(length // lanes)) if is_row else 1
    blocks = ceil_div(stage.points // length * width, THREADS)
    yield Phase("scan", blocks, kernel.inputs, kernel.outputs, partial(_emit, stage, width, lanes))


def _emit(stage: Stage, width: int, lanes: int, block: Block) -> None:
    """`width` threads take `lanes` elements each at every step."""
    b, generator, root, (along,) = block.b, block.generator(stage), stage.roots[0], stage.whole
    scan, length, everyone = root.instruction, stage.dims[along], block.all_threads
    neutral, member = generator.start(scan)[0], block.thread % width
    rank, (_, is_backwards) = block.indices.value(member), scan_of(scan) or (0, False)

    def combine(x: Value, y: Value) -> Value:
        """`x` is from the elements met first."""
        return generator.combine(scan, *([[y], [x]] if is_backwards else [[x], [y]]))[0]

    rows = whole_spans(stage, [p for p in range(len(stage.dims)) if p != along])
    with block.tile_steps(stage, rows, Team(everyone.member // width, everyone.size // width)) as (row, limits):
        carry = b.variable(neutral)
        with block.steps([length // lanes], Team(member, width)) as ((step,), inside):
            position = step * lanes + lane_of(lanes).expr
            position = length - 1 - position if is_backwards else position
            index = at_point(root.at, row | {stage.variables[along]: position})
            terms = b.variable(b.splat(neutral, lanes))
            with block.only([*limits, *inside]):
                terms.set(generator.element(scan.operands[0], index))
            own = list(itertools.accumulate((b.extract(terms.get(), lane) for lane in range(lanes)), combine))
            through_me, before_me = own[-1], carry.get()
            if width > 1:
                for level in range(width.bit_length() - 1):
                    other = shuffle(b, "up", through_me, 1 << level)
                    through_me = b.select(b.compare("uge", rank, 1 << level), combine(other, through_me), through_me)
                earlier = combine(before_me, shuffle(b, "up", through_me, 1))
                before_me = b.select(b.compare("ne", rank, 0), earlier, before_me)
                through_me = shuffle(b, "idx", through_me, block.indices.value(block.thread % WARP) | width - 1)
            carry.set(combine(carry.get(), through_me))
            with block.only([*limits, *inside]):
                block.memory.store(block.views[scan], index, b.assemble([combine(before_me, x) for x in own]))
