"""Where a layout puts each element of an array."""

from __future__ import annotations

import math

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.shapes import Dims, Shape
from hlocc.index import flat
from hlocc.index.expr import Expr, Index


def _physical_dims(shape: Shape) -> list[int]:
    """From major to minor. A tile splits the last dimensions into blocks, and pads them to whole blocks."""
    if not shape.layout:
        return list(shape.dims)
    dims = [shape.dims[d] for d in reversed(shape.layout.minor_to_major)]
    for tile in shape.layout.tiles:
        dims[-len(tile) :] = [*(-(-n // size) for n, size in zip(dims[-len(tile) :], tile, strict=True)), *tile]
    return dims


def panel_width(shape: Shape) -> int:
    """How many columns lie together in a packed array; 0 for any other."""
    tile = shape.layout.tiles[0] if shape.layout and shape.layout.tiles else ()
    return tile[-1] if len(tile) > 1 else 0


def part_of(shape: Shape, dims: Dims) -> Shape:
    """The shape of a box within an array, whose panels are no deeper than the box is."""
    if not (layout := shape.layout) or not layout.tiles:
        return shape._replace(dims=dims)
    *depths, width = layout.tiles[0]
    if not depths:  # staggered rows
        minor = layout.minor_to_major[0]
        return shape._replace(dims=dims, layout=layout._replace(tiles=((width - shape.dims[minor] + dims[minor],),)))
    outer = [dims[d] for d in reversed(layout.minor_to_major[1 : len(depths) + 1])]
    return shape._replace(dims=dims, layout=layout._replace(tiles=((*map(min, depths, outer), width),)))


def allocated_size(shape: Shape) -> int:
    return math.prod(_physical_dims(shape))


def laid_out(array: Array, shape: Shape) -> bytes:
    """An array's memory, with zeros where tiles pad it."""
    if shape.layout:
        array = array.transpose(shape.layout.minor_to_major[::-1])
        for tile in shape.layout.tiles:
            outer, count = array.ndim - len(tile), len(tile)
            array = np.pad(
                array, [(0, 0)] * outer + [(0, -n % size) for n, size in zip(array.shape[outer:], tile, strict=True)]
            )
            blocks = [part for n, size in zip(array.shape[outer:], tile, strict=True) for part in (n // size, size)]
            order = [*range(outer), *range(outer, outer + 2 * count, 2), *range(outer + 1, outer + 2 * count, 2)]
            array = array.reshape(*array.shape[:outer], *blocks).transpose(order)
    return array.tobytes()


def position_in(shape: Shape, index: Index) -> Expr:
    if not shape.layout:
        return flat.flatten(index, shape.dims)
    at = [index[d] for d in reversed(shape.layout.minor_to_major)]
    for tile in shape.layout.tiles:
        pairs = list(zip(at[-len(tile) :], tile, strict=True))
        at[-len(tile) :] = [*(i // size for i, size in pairs), *(i % size for i, size in pairs)]
    return flat.flatten(at, _physical_dims(shape))
