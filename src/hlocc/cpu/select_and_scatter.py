"""Select-and-scatter, the gradient of pooling: each window picks one element, which receives the source's value."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hlocc.cpu.tile import Tile
from hlocc.fusion.tiles import Point, at_point
from hlocc.index.expr import Expr
from hlocc.kernel.selection import Window


def emit_select_and_scatter(tile: Tile) -> None:
    """Vectors lie along the last dimension that no window slides over."""
    stage, root = tile.stage, tile.stage.roots[0]
    still = [p for p in range(len(stage.dims)) if p not in stage.whole]
    vector = still.pop() if still else None
    lanes = 2 * tile.width
    outside = [p for p in still if p < min(stage.whole, default=0)]
    with tile.loops(outside) as outer:
        initial = tile.generator.element(root.instruction.operands[2], ())
        last = len(stage.dims) - 1 if len(outside) < len(stage.dims) else None
        with tile.loops([p for p in range(last or 0) if p not in outside]) as inner:
            for here, _ in tile.vectors(last, lanes):
                tile.memory.store(tile.views[root.instruction], at_point(root.at, outer | inner | here), initial)
        with tile.loops([p for p in still if p not in outside]) as inner, _windows(tile) as window:
            for here, width in tile.vectors(vector, lanes):
                _scatter(tile, outer | inner | here, window, width)


@contextmanager
def _windows(tile: Tile) -> Iterator[dict[int, Expr]]:
    """Loops over the source, along the dimensions that windows slide over."""
    instruction = tile.stage.roots[0].instruction
    with ExitStack() as stack:
        yield {
            d: stack.enter_context(tile.indices.loop("window", 0, instruction.operands[1].dims[d]))
            for d, window in enumerate(instruction["window"])
            if window[:4] != (1, 1, 0, 0)
        }


def _scatter(tile: Tile, point: Point, sliding: dict[int, Expr], width: int) -> None:
    b, generator, root = tile.b, tile.generator, tile.stage.roots[0]
    instruction, view = root.instruction, tile.views[root.instruction]
    source = tuple(sliding[d] if d in sliding else i.substitute(point) for d, i in enumerate(root.at))
    window = Window(generator, instruction, source)
    winner, update = window.winner(width), generator.element(instruction.operands[1], source)
    for number, index in window.candidates():
        old = tile.memory.load(view, index)
        (new,) = generator.apply(instruction["scatter"], [old, update])
        tile.memory.store(view, index, b.select(b.compare("eq", winner, number), new, old))
