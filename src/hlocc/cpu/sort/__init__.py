"""Sort. Every schedule is stable, whether or not that was asked for, so results repeat."""

from __future__ import annotations

from hlocc.cpu.sort.merge import emit_merge_sort
from hlocc.cpu.tile import Tile


def emit_sort(tile: Tile) -> None:
    emit_merge_sort(tile)
