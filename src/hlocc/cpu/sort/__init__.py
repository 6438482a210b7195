"""Sort. Every schedule is stable, whether or not that was asked for, so results repeat."""

from __future__ import annotations

from hlocc.cpu.sort.merge import emit_merge_sort
from hlocc.cpu.sort.network import emit_network_sort, suits_network
from hlocc.cpu.sort.radix import emit_radix_sort
from hlocc.cpu.tile import Tile
from hlocc.passes.sorting import keys_of


def emit_sort(tile: Tile) -> None:
    keys = keys_of(tile.stage.roots[0].instruction["to_apply"])
    length = max((tile.stage.dims[position] for position in tile.stage.whole), default=1)
    if tile.is_plain or not keys or not 1 < length < 1 << 31:
        emit_merge_sort(tile)
    elif suits_network(tile, length):
        emit_network_sort(tile, keys)
    else:
        emit_radix_sort(tile, keys)
