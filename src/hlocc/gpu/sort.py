"""Sort: a bitonic network over positions and the operands that the comparator reads. The rest move once, at the end.

Ties go by position, so the sort is stable. A network gives a permutation whatever the comparator answers. Every
exchange puts the lesser element first, so rows need no padding: a pair that reaches past the end is left out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hlocc.fusion.kernel import Kernel
from hlocc.gpu.block import SCRATCH_BYTES, Block, Limit, Phase, barrier, ceil_div, power_above, power_below
from hlocc.gpu.launches import THREADS
from hlocc.hlo import ops
from hlocc.hlo.dtypes import S32, S64
from hlocc.hlo.shapes import Shape
from hlocc.index import flat
from hlocc.index.expr import Expr, Index
from hlocc.kernel import formats
from hlocc.kernel.access import View
from hlocc.kernel.ir import Value

MAX_TILE = 2048


def sort_phases(kernel: Kernel) -> Iterator[Phase]:
    return _Sort(kernel).phases()


class _Sort:
    """Each row has a power of two of slots. A block keeps a tile of slots in shared memory."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.stage = kernel, kernel.stages[0]
        self.sort = sort = self.stage.roots[0].instruction
        (self.dimension,), self.dims = sort["dimensions"], sort.operands[0].dims
        self.length = self.dims[self.dimension]
        self.row_slots = power_above(self.length)
        self.slots = self.stage.points // self.length * self.row_slots

        comparator = sort["to_apply"]
        used = {comparator.root, *(x for instruction in comparator.instructions for x in instruction.operands)}
        pairs = zip(sort.operands, comparator.parameters[::2], comparator.parameters[1::2], strict=True)
        self.keys = list({operand: None for operand, *parameters in pairs if used.intersection(parameters)})
        self.types = [S32 if self.length < 1 << 31 else S64, *(key.dtype for key in self.keys)]
        room = power_below(SCRATCH_BYTES * 7 // 8 // sum(dtype.bytes for dtype in self.types))
        self.tile = min(MAX_TILE, room, max(self.row_slots, 2 * THREADS))
        self.work = [ops.parameter(0, Shape(dtype, (self.slots,))) for dtype in self.types]

    def phases(self) -> Iterator[Phase]:
        inputs, outputs, work = self.kernel.inputs, self.kernel.outputs, self.work
        tiles, is_long = ceil_div(self.slots, self.tile), self.row_slots > self.tile
        yield Phase("sort", tiles, inputs, work if is_long else outputs, partial(self._sort_tiles, is_long))
        for level in range(self.tile.bit_length() - 1, self.row_slots.bit_length() - 1):
            distance, partner = 1 << level, (2 << level) - 1
            while distance >= self.tile:
                yield Phase("far", ceil_div(self.slots, 2 * THREADS), (), work, self._far_pairs, (distance, partner))
                distance = partner = distance // 2
            yield Phase("near", tiles, (), work, self._near_pairs)
        if is_long:
            yield Phase("move", tiles, [*inputs, work[0]], outputs, self._move_from_work)

    def _sort_tiles(self, is_long: bool, block: Block) -> None:
        b, generator, tile = block.b, block.generator(self.stage), self._new_tile(block)
        with self._tile_slots(block) as slot:
            position = slot % self.row_slots
            place = b.resize(block.indices.value(position), formats.register_type(self.types[0]), signed=False)
            keys = [generator.element(key, self._index(block, slot, position)) for key in self.keys]
            for view, value in zip(tile, [place, *keys], strict=True):
                block.memory.store(view, (slot,), value)
        barrier(b)
        with b.loop("level", 0, min(self.tile, self.row_slots).bit_length() - 1) as level:
            self._merge(block, tile, level, starts_mirrored=True)
        if is_long:
            self._copy(block, tile, self._work(block))
        else:
            self._move(block, tile[0])

    def _far_pairs(self, block: Block) -> None:
        distance, partner = (block.b.resize(x, block.b.index_type, signed=False) for x in block.numbers)
        self._exchange(block, self._work(block), block.indices.value(block.all_threads.member), distance, partner)

    def _near_pairs(self, block: Block) -> None:
        tile = self._new_tile(block)
        self._copy(block, self._work(block), tile)
        barrier(block.b)
        self._merge(block, tile, block.b.constant(block.b.index_type, self.tile.bit_length() - 2), False)
        self._copy(block, tile, self._work(block))

    def _move_from_work(self, block: Block) -> None:
        self._move(block, block.views[self.work[0]])

    def _work(self, block: Block) -> list[View]:
        return [block.views[array] for array in self.work]

    def _new_tile(self, block: Block) -> list[View]:
        origin = (block.number * self.tile,)
        return [block.scratch(Shape(dtype, (self.tile,)))._replace(origin=origin) for dtype in self.types]

    def _limits(self, slot: Expr) -> list[Limit]:
        return [(slot, self.slots), (slot % self.row_slots, self.length)]

    @contextmanager
    def _tile_slots(self, block: Block) -> Iterator[Expr]:
        with block.steps([self.tile], block.threads) as ((local,), limits):
            slot = block.number * self.tile + local
            with block.only([*limits, *self._limits(slot)]):
                yield slot

    def _index(self, block: Block, slot: Expr, position: Expr) -> Index:
        d, number = self.dimension, block.within(slot // self.row_slots, self.slots // self.row_slots)
        row = flat.unflatten(number, self.dims[:d] + self.dims[d + 1 :])
        return (*row[:d], block.within(position, self.length), *row[d:])

    def _copy(self, block: Block, sources: Sequence[View], targets: Sequence[View]) -> None:
        with self._tile_slots(block) as slot:
            for source, target in zip(sources, targets, strict=True):
                block.memory.store(target, (slot,), block.memory.load(source, (slot,)))

    def _move(self, block: Block, positions: View) -> None:
        generator = block.generator(self.stage)
        with self._tile_slots(block) as slot:
            place = block.b.resize(block.memory.load(positions, (slot,)), block.b.index_type, signed=False)
            source = self._index(block, slot, block.indices.symbol("source", place, 0, self.length - 1))
            for operand, output in zip(self.sort.operands, self.stage.outputs, strict=True):
                if view := block.views.get(output):
                    value = generator.element(operand, source)
                    block.memory.store(view, self._index(block, slot, slot % self.row_slots), value)

    def _merge(self, block: Block, tile: Sequence[View], level: Value, starts_mirrored: bool) -> None:
        """Exchange at distances from 2 ** level down to 1."""
        b = block.b
        with b.loop("halving", 0, level + 1) as halving:
            partner = distance = b.constant(b.index_type, 1) << level - halving
            if starts_mirrored:
                partner = b.select(b.compare("eq", halving, 0), distance * 2 - 1, distance)
            with block.steps([self.tile // 2], block.threads) as ((local,), limits), block.only(limits):
                pair = block.indices.value(block.number * (self.tile // 2) + local)
                self._exchange(block, tile, pair, distance, partner)
            barrier(b)

    def _exchange(self, block: Block, views: Sequence[View], pair: Value, distance: Value, partner: Value) -> None:
        """Order one pair. Its first slot has the bit `distance` clear, and its second differs by the bits `partner`."""
        b, generator = block.b, block.generator(self.stage)
        first = pair + (pair & -distance)
        last = ceil_div(self.slots, MAX_TILE) * MAX_TILE - 1
        low, high = (block.indices.symbol("slot", slot, 0, last) for slot in (first, first ^ partner))
        with block.only(self._limits(high)):
            x, y = ([block.memory.load(view, (slot,)) for view in views] for slot in (low, high))

            def precedes(*both: list[Value]) -> Value:
                columns = (self.keys.index(each) + 1 if each in self.keys else 0 for each in self.sort.operands)
                return generator.apply(self.sort["to_apply"], [side[k] for k in columns for side in both])[0]

            is_after = precedes(y, x)
            with b.when(b.select(is_after ^ precedes(x, y), is_after, b.compare("slt", y[0], x[0]))):
                for view, at_low, at_high in zip(views, x, y, strict=True):
                    block.memory.store(view, (low,), at_high)
                    block.memory.store(view, (high,), at_low)
