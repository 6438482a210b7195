"""How loops that do little but move memory walk it.

A core reads several streams faster than one. And a store normally fetches its cache line first, which is wasted on
an array too large to be still in the cache when it is next read.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.cpu.space import Access, Axis, Space
from hlocc.cpu.tile import Tile
from hlocc.fusion import cost
from hlocc.fusion.kernel import Kernel
from hlocc.hlo.graph import Instruction
from hlocc.machine import Machine

STREAMS = 8  # that the prefetcher can follow at once
LIGHT_OPERATIONS = 12
LARGE = 4  # sizes of L2, for the arrays of a stage together
MAX_ARRAYS = 4  # with more, there are streams enough
MIN_STREAM = 4096  # bytes, for the prefetcher to get ahead in
MIN_TURN, MAX_TURN = 128, 2048  # bytes that one stream takes while the others wait

CACHE_PER_THREAD = 4 << 20  # many cores have several last-level caches
BUSY_CYCLES = 0.5  # for each byte; a kernel that takes more does not wait for memory
MIN_SHARE = 0.1  # of a kernel's traffic; a lesser output has nothing to gain
MIN_BYPASSING_RUN = 2048  # bytes; a line at either end is written in parts, which is slow
MAX_BYPASSING = 4  # streams; each holds one of a few buffers until its line is full


def deal_into_streams(tile: Tile, space: Space) -> None:
    """Have a light nest take turns on parts of its arrays that lie far apart. Its last axis is the vector axis."""
    *outer, vector = space.axes
    rows = outer[-1] if outer and not (outer[-1].is_reduced or outer[-1].window or outer[-1].cuts) else None
    walks = [access for access in space.accesses if access.view.shape.size >= tile.stage.points // 2]
    arrays = {access.view.pointer.address: access.view.shape for access in walks}.values()
    if (
        sum(shape.bytes for shape in arrays) < LARGE * tile.b.machine.l2_bytes
        or len(arrays) > MAX_ARRAYS
        or (space.terms > 1 and not vector.is_reduced)  # each term is a stream already
        or cost.operations(tile.stage) > LIGHT_OPERATIONS
        or any(access.view.origin for access in space.accesses)  # the kernel's other stages set the pace
        or any(access.position.stride(vector.variable) not in (-1, 0, 1) for access in space.accesses)
    ):
        return
    streams = 4 if len(arrays) <= 2 else 2
    row = vector.extent * max(shape.dtype.bytes for shape in arrays)
    if row >= streams * MIN_STREAM * (4 if rows else 1):
        vector.streams = streams
    elif rows and MIN_TURN <= row <= MAX_TURN and rows.extent * row >= streams * MIN_STREAM:
        rows.streams = streams
    elif rows and row >= MIN_STREAM and vector.is_reduced and rows.extent >= streams:
        rows.jam, vector.lanes = streams, min(vector.lanes, 2 * tile.width)


def far_outputs(kernel: Kernel, machine: Machine) -> set[Instruction]:
    """Of a kernel that waits for memory, those that will have left the cache before anything reads them."""
    cache = max(machine.l3_bytes, CACHE_PER_THREAD * machine.threads)
    large = [output for output in kernel.outputs if output.shape.bytes >= cache // 4]
    if not (large and machine.has_bypassing_stores) or kernel.overwrites:
        return set()
    read = {array: min(array.size, stage.points) for stage in kernel.stages for array, _ in stage.loads}
    traffic = sum(read.get(x, 0) * x.dtype.bytes for x in kernel.inputs) + sum(x.shape.bytes for x in kernel.outputs)
    if traffic <= cache * 1.25 or kernel.work >= traffic * BUSY_CYCLES:
        return set()
    return {output for output in large if output not in read and output.shape.bytes >= traffic * MIN_SHARE}


def bypassing_stores(tile: Tile, space: Space, loops: Sequence[Axis]) -> dict[Instruction, Access]:
    """The stores of a nest to far outputs, if they come in long runs, so that whole lines can go straight to memory."""
    vector = next((axis for axis in loops if axis.lanes > 1), None)
    if not (tile.far_outputs and vector) or tile.stage.reduced or any(axis.transposed for axis in loops):
        return {}
    found, streams = {}, 0
    for output in (output for output in tile.stage.outputs if output in tile.far_outputs):
        (store,) = (access for access in space.accesses if access.is_store and access.view is tile.views[output])
        run, copies = _run_of(store, loops, vector, tile.width)
        if run * output.dtype.bytes >= MIN_BYPASSING_RUN:
            found[output], streams = store, streams + copies
    return found if streams <= MAX_BYPASSING else {}


def _run_of(store: Access, loops: Sequence[Axis], vector: Axis, width: int) -> tuple[int, int]:
    """How many neighbouring elements are written one after another, and how many such runs take turns."""
    run = copies = 1
    for axis in reversed(loops):
        if abs(store.position.stride(axis.variable) or 0) == run:
            run, copies = run * axis.extent, copies * axis.streams
            if axis is vector and (axis.extent % width or axis.cuts):
                break  # narrow stores lie between its rows
        elif loops.index(axis) > loops.index(vector):
            copies *= axis.extent
        else:
            break
    return run, copies
