"""Ops over sliding windows. Padding, and the holes that dilating the base makes, hold no elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlocc.hlo.attributes import Array, Padding, WindowDimension
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims
from hlocc.reference.evaluator import evaluate_pointwise, meaning
from hlocc.reference.indexing import update_in_order
from hlocc.reference.movement import pad_axis
from hlocc.reference.numbers import widest
from hlocc.reference.reduction import Monoid, as_monoid, reducer_inputs, reduction_result
from hlocc.reference.values import Value


class Tap(NamedTuple):
    """One position in a window: the windows that have an element there, and those elements."""

    offset: Dims
    windows: tuple[slice, ...]
    elements: tuple[slice, ...]


def window_counts(dims: Sequence[int], window: Sequence[WindowDimension]) -> Dims:
    return tuple(_window_count(length, w) for length, w in zip(dims, window, strict=True))


def _window_count(length: int, w: WindowDimension) -> int:
    padded = w.low + length + max(length - 1, 0) * (w.base_dilation - 1) + w.high
    reach = (w.size - 1) * w.window_dilation + 1 if w.size else 0
    return max((padded - reach) // w.stride + 1, 0)


def taps(dims: Sequence[int], window: Sequence[WindowDimension]) -> Iterator[Tap]:
    """The positions in a window, in row-major order."""
    for parts in itertools.product(*(_taps_along(length, w) for length, w in zip(dims, window, strict=True))):
        yield Tap(tuple(p[0] for p in parts), tuple(p[1] for p in parts), tuple(p[2] for p in parts))


def _taps_along(length: int, w: WindowDimension) -> Iterator[tuple[int, slice, slice]]:
    firsts = np.arange(_window_count(length, w)) * w.stride - w.low
    for offset in range(w.size):
        elements, in_hole = np.divmod(firsts + offset * w.window_dilation, w.base_dilation)
        windows = np.flatnonzero((in_hole == 0) & (elements >= 0) & (elements < length))
        if len(windows):
            yield offset, _as_slice(windows), _as_slice(elements[windows])


def _as_slice(evenly_spaced: Array) -> slice:
    first, last = int(evenly_spaced[0]), int(evenly_spaced[-1])
    return slice(first, last + 1, int(evenly_spaced[1]) - first if last > first else 1)


@meaning("reduce-window")
def reduce_window(op: Instruction, *operands: Array) -> Value:
    arrays, inits = reducer_inputs(operands, op["to_apply"])
    if monoid := as_monoid(op["to_apply"]):
        total = widest(arrays[0])
        for axis, w in enumerate(op["window"]):
            total = _fold_windows_along(monoid, total, axis, w)
        return reduction_result(op, [monoid.combine(widest(inits[0]), total)])

    totals = [np.full(window_counts(arrays[0].shape, op["window"]), init) for init in inits]
    for tap in taps(arrays[0].shape, op["window"]):
        values = [total[tap.windows] for total in totals] + [x[tap.elements] for x in arrays]
        for total, combined in zip(totals, evaluate_pointwise(op["to_apply"], values), strict=True):
            total[tap.windows] = combined
    return reduction_result(op, totals)


def _fold_windows_along(monoid: Monoid, x: Array, axis: int, w: WindowDimension) -> Array:
    """A window is a few runs whose lengths are powers of two, and each run is two of half its length."""
    count = _window_count(x.shape[axis], w)
    runs = np.moveaxis(pad_axis(x, axis, Padding(w.low, w.high, w.base_dilation - 1), monoid.identity), axis, 0)
    total = np.broadcast_to(monoid.identity, (count, *runs.shape[1:]))
    covered = 0
    for level in range(w.size.bit_length() if count else 0):
        if level:
            half = w.window_dilation << level - 1
            runs = monoid.combine(runs[:-half], runs[half:])
        if w.size >> level & 1:
            total = monoid.combine(total, runs[covered :: w.stride][:count])
            covered += w.window_dilation << level
    return np.moveaxis(total, 0, axis)


@meaning("select-and-scatter")
def select_and_scatter(op: Instruction, x: Array, source: Array, init: Array) -> Array:
    """Each window keeps its choice while `select(choice, next)` holds, and sends its source element there."""
    positions = np.arange(math.prod(x.shape)).reshape(x.shape)
    chosen, choice = np.full(source.shape, -1), np.zeros(source.shape, x.dtype)
    for _, windows, elements in taps(x.shape, op["window"]):
        [is_kept] = evaluate_pointwise(op["select"], [choice[windows], x[elements]])
        is_kept = is_kept & (chosen[windows] >= 0)
        choice[windows] = np.where(is_kept, choice[windows], x[elements])
        chosen[windows] = np.where(is_kept, chosen[windows], positions[elements])
    has_choice = chosen >= 0
    return update_in_order(op["scatter"], [np.full(x.shape, init)], chosen[has_choice], [source[has_choice]])[0]
