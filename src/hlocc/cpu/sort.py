"""Sort."""

from __future__ import annotations

from hlocc.cpu.tile import Tile
from hlocc.errors import UnsupportedError


def emit_sort(tile: Tile) -> None:
    raise UnsupportedError("sort is not supported yet", tile.stage.roots[0].instruction.span)
