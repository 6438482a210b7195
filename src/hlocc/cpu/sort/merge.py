"""The sort for any comparator: a bottom-up merge of positions.

The comparator only ever picks between two runs that both have something left. So whatever it answers, every access
is in bounds and the result is a permutation.
"""

from __future__ import annotations

from hlocc.cpu.sort.rows import Rows, batch_loops
from hlocc.cpu.tile import Tile
from hlocc.kernel.ir import I32, I64, Pointer, Value


def emit_merge_sort(tile: Tile) -> None:
    b, indices = tile.b, tile.indices
    with tile.loops(batch_loops(tile)) as point:
        row = Rows(tile, point)
        length, levels = row.length, (row.length - 1).bit_length()
        # Levels go back and forth between two halves.
        orders = tile.scratch(I32 if length < 1 << 31 else I64, 2 * length)
        for start, position, lanes in row.vectors(1 if tile.is_plain else b.machine.vector_bytes // 4):
            row.copy(row.sort.operands, start, position, lanes)
            b.store(indices.advance(orders, start), 0, b.resize(indices.value(position), orders.element, signed=False))

        with b.loop("level", 0, levels) as level:
            source, target = (b.advance(orders, (half & 1) * length) for half in (level, level + 1))
            run = b.constant(I64, 1) << level
            with b.loop("pair", 0, (b.constant(I64, length - 1) >> level + 1) + 1) as pair:
                first = pair * run * 2
                middle, end = (b.intrinsic("umin", first + run * count, length) for count in (1, 2))
                _merge(row, source, target, first, middle, end)

        with indices.loop("place", 0, row.wanted) as place:
            row.move(b.load(indices.advance(orders, place + levels % 2 * length)), place)


def _merge(row: Rows, source: Pointer, target: Pointer, first: Value, middle: Value, end: Value) -> None:
    b = row.b
    left, right = b.variable(first), b.variable(middle)
    with b.loop("place", first, end) as place:
        i, j = left.get(), right.get()
        has_right = b.compare("ult", j, end)
        takes_right = b.variable(has_right)
        with b.when(b.compare("ult", i, middle) & has_right):
            heads = b.load(source, j), b.load(source, i)
            arguments = [row.fetch(operand, head) for operand in row.sort.operands for head in heads]
            takes_right.set(row.tile.generator.apply(row.sort["to_apply"], arguments)[0])
        step = b.resize(takes_right.get(), I64, signed=False)
        b.store(target, place, b.load(source, i + ((j - i) & -step)))
        left.set(i + (step ^ 1))
        right.set(j + step)
