"""Short rows: a sorting network, with one row in each lane.

Each key ends in its position, so no two tie and the sort is stable. The network is a table, not code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from hlocc.cpu.sort.keys import Word, key_words, packed
from hlocc.cpu.sort.rows import Rows, batch_loops
from hlocc.cpu.tile import Tile
from hlocc.fusion.tiles import Point
from hlocc.hlo.attributes import Array
from hlocc.kernel.builder import Builder
from hlocc.kernel.indices import lane_of
from hlocc.kernel.ir import I32, I64, Value
from hlocc.passes.sorting import Key

MAX_LENGTH = 256  # beyond this, or this many for each lane in use, a radix sort does less work
MAX_LENGTH_PER_LANE = 32
_SIGN = 1 << 31


def suits_network(tile: Tile, length: int) -> bool:
    return length <= min(MAX_LENGTH, MAX_LENGTH_PER_LANE * _lanes(tile)[1])


def _lanes(tile: Tile) -> tuple[int | None, int]:
    """The innermost of the loops that fill most lanes, and how many those are."""
    most = tile.b.machine.vector_bytes // 4
    widths = {p: min(most, 1 << tile.spans[p].size.bit_length() - 1) for p in reversed(batch_loops(tile))}
    return max(widths.items(), key=lambda item: item[1], default=(None, 1))


def emit_network_sort(tile: Tile, keys: Sequence[Key]) -> None:
    across, lanes = _lanes(tile)
    with tile.loops([p for p in batch_loops(tile) if p != across]) as outer:
        for vector in _groups(tile, across, lanes):
            _sort(Rows(tile, outer | vector, lanes), keys)


def _groups(tile: Tile, across: int | None, lanes: int) -> Iterator[Point]:
    """No sort is in place, so the last group may overlap the one before and needs no code of its own."""
    if across is None:
        yield {}
        return
    start, size = tile.spans[across]
    with tile.indices.loop("group", 0, -(-size // lanes)) as group:
        first = start + (group * lanes).clamp(0, size - lanes)
        yield {tile.stage.variables[across]: first + lane_of(lanes).expr}


def _sort(rows: Rows, keys: Sequence[Key]) -> None:
    tile, b, indices, lanes = rows.tile, rows.b, rows.tile.indices, rows.width
    position_bits = (rows.length - 1).bit_length()
    with indices.loop("position", 0, rows.length) as position:
        rows.copy(rows.results.values(), position, position, lanes)
        own = b.splat(b.resize(indices.value(position), I32, signed=False), lanes)
        words = packed([*key_words(rows, keys, position, lanes), Word(own, position_bits)])
        stride = len(words) * lanes
        records = tile.scratch(I32, rows.length * stride)
        for k, word in enumerate(words):  # as signed numbers, which more machines can compare
            b.store(indices.advance(records, position * stride), k * lanes, word.value ^ _SIGN)

    network = exchanges(rows.length, rows.wanted)
    table = b.table((network * stride).astype(np.int32))
    with b.loop("exchange", 0, len(network)) as step:
        ends = [b.advance(records, b.resize(b.load(table, step * 2 + k), I64, signed=False)) for k in (0, 1)]
        x, y = ([b.load(end, k * lanes, lanes) for k in range(len(words))] for end in ends)
        for k, pair in enumerate(_in_order(b, x, y)):
            for end, value in zip(ends, pair, strict=True):
                b.store(end, k * lanes, value)

    with indices.loop("place", 0, rows.wanted) as place:
        last = b.load(indices.advance(records, (place + 1) * stride - lanes), lanes=lanes)
        rows.move(last & (1 << position_bits) - 1, place)


def _in_order(b: Builder, x: Sequence[Value], y: Sequence[Value]) -> list[tuple[Value, Value]]:
    """For each word, that of the lesser record and that of the greater."""
    *leading, (last_x, last_y) = pairs = list(zip(x, y, strict=True))
    swaps = b.compare("sgt", last_x, last_y)
    for u, v in reversed(leading):
        swaps = b.compare("sgt", u, v) | b.compare("eq", u, v) & swaps
    first = b.intrinsic("smin", x[0], y[0]), b.intrinsic("smax", x[0], y[0])
    return [first, *((b.select(swaps, v, u), b.select(swaps, u, v)) for u, v in pairs[1:])]


@lru_cache(maxsize=16)
def exchanges(length: int, wanted: int) -> Array:
    """Batcher's odd-even merge sort as pairs of positions, less the pairs that do not bear on the first `wanted`."""
    rounds, low = [], np.arange(length)
    for level in range((length - 1).bit_length()):
        run = 1 << level
        for gap in (run >> shift for shift in range(level + 1)):
            is_lower = ((low & gap) == 0) == (gap == run)
            chosen = low[is_lower & (low + gap < length) & (low // (2 * run) == (low + gap) // (2 * run))]
            rounds.append(np.stack([chosen, chosen + gap], axis=1))
    matters, kept = low < wanted, []
    for pairs in reversed(rounds):
        kept.append(pairs[matters[pairs].any(axis=1)])
        matters[kept[-1]] = True
    return np.concatenate(kept[::-1])
