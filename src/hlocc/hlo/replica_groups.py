"""The three spellings of `replica_groups`.

{{0,2},{1,3}}                                           lists of ids
[2,2]<=[2,2]T(1,0)                                      an iota, reshaped, transposed and cut into rows
mesh['x'=2,'y'=2], device_ids=(0,1,2,3) {'x'}           the ids that differ only along these axes of a mesh
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.options import MAX_DEVICES

Groups = tuple[tuple[int, ...], ...]

_IDS = r"\d+(?:,\d+)*"
_IOTA = rf"\[({_IDS})\](?:T\(({_IDS})\))?"
_AXIS = r"'([^']*)'(?::\((\d+)\)(\d+))?"  # 'x':(2)4 is the factor 4 of x that follows a more major factor 2
_LISTS = re.compile(rf"\{{(?:\{{{_IDS}\}},?)*\}}")
_ROWS = re.compile(rf"\[(\d+),(\d+)\]<={_IOTA}")
_MESH = re.compile(rf"mesh\[((?:'[^']*'=\d+,?)+)\](?:,device_ids=\((?:({_IDS})|{_IOTA})\))?\{{((?:{_AXIS},?)*)\}}")


@functools.lru_cache(maxsize=256)
def read_groups(text: str) -> Groups:
    """No groups at all stands for one group of everyone. Raises ValueError if the text is none of the spellings."""
    text = re.sub(r"('[^']*')|\s+", r"\1", text)
    if _LISTS.fullmatch(text):
        return tuple(tuple(_numbers(group)) for group in re.findall(_IDS, text))
    if rows := _ROWS.fullmatch(text):
        table = _iota(rows[3], rows[4]).reshape(_checked([int(rows[1]), int(rows[2])]))
    elif mesh := _MESH.fullmatch(text):
        sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh[1])}
        ids = np.arange(math.prod(_checked(list(sizes.values()))))
        if mesh[2] or mesh[3]:
            ids = (np.array(_numbers(mesh[2])) if mesh[2] else _iota(mesh[3], mesh[4])).reshape(ids.shape)
        table = _along_axes(ids, sizes, re.findall(_AXIS, mesh[5]))
    else:
        raise ValueError(text)
    return tuple(map(tuple, table.tolist()))


def _numbers(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def _checked(dims: list[int]) -> list[int]:
    if not 0 < math.prod(dims) <= MAX_DEVICES:
        raise ValueError(dims)
    return dims


def _iota(dims: str, order: str | None) -> Array:
    sizes = _checked(_numbers(dims))
    ids = np.arange(math.prod(sizes)).reshape(sizes)
    return ids.transpose(_numbers(order)) if order else ids


def _along_axes(ids: Array, sizes: dict[str, int], axes: Sequence[tuple[str, str, str]]) -> Array:
    """Each axis, or part of one, is a run of the factors of the mesh's size. Those that are named become minor."""
    majors = dict(zip(sizes, itertools.accumulate(sizes.values(), int.__mul__, initial=1), strict=False))
    runs = []
    for name, before, size in axes:
        if (
            name not in sizes
            or not int(before or 1) * int(size or 1)
            or sizes[name] % (int(before or 1) * int(size or 1))
        ):
            raise ValueError(name)
        start = majors[name] * int(before or 1)
        runs.append((start, start * int(size or sizes[name])))
    cuts = sorted({1, ids.size, *itertools.chain(*runs)})
    named = [factor for start, end in runs for factor in range(cuts.index(start), cuts.index(end))]
    others = [factor for factor in range(len(cuts) - 1) if factor not in named]
    factors = [end // start for start, end in itertools.pairwise(cuts)]
    return ids.reshape(factors).transpose(others + named).reshape(-1, math.prod(factors[k] for k in named))
