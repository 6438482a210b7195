"""Dots with a matrix that is mostly zeros, in known places: a constant band, as `jax.image.resize` and finite
differences make, or rows that are one-hot. They become gathers and scatters.

Zero times an infinity or a NaN is NaN, so one of those still spoils every result that would have skipped it.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from hlocc.hlo import ops
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import S32, S64
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import REARRANGEMENTS
from hlocc.hlo.shapes import Shape
from hlocc.passes.arithmetic import known_value
from hlocc.passes.control import edited, with_bodies
from hlocc.passes.expand.building import build
from hlocc.passes.expand.terms import Term
from hlocc.reference.evaluator import evaluate_computation

MIN_TERMS = 32
MIN_PRODUCTS = 1 << 16
MAX_ELEMENTS, MAX_INSTRUCTIONS = 1 << 22, 200  # of what is evaluated while compiling
LONG_ROW = 8  # elements that lie together and meet the same weight
TERM_COSTS = {True: 3, False: 12}  # in terms of a dense dot, where rows are long and where they are not
SCATTERED_TERMS = 4  # what updating a row costs
_FOLDED = ELEMENTWISE | REARRANGEMENTS | {"constant", "iota", "reduce", "pad", "concatenate"}
_MAKE_ZEROS = {"compare", "maximum", "clamp", "pad"}


class _Band(NamedTuple):
    starts: Array  # for each result, the first term that it needs
    weights: Array  # and the weights from there on


def skip_known_zeros(computation: Computation) -> Computation:
    if not any(each.opcode in ("dot", "while", "conditional") for each in computation.instructions):
        return computation
    band_of = cache(_band_of)

    def edit(_: Instruction, new: Instruction) -> Instruction:
        if new.opcode != "dot" or not new.dtype.is_float or new["lhs_batch_dims"]:
            return with_bodies(new, skip_known_zeros)
        summed = new["lhs_contracting_dims"], new["rhs_contracting_dims"]
        if len(summed[0]) != 1 or new.size * new.operands[0].dims[summed[0][0]] < MIN_PRODUCTS:
            return new
        for side in range(2):
            (matrix, x), ((along,), (d,)) = new.operands[:: 1 - 2 * side], summed[:: 1 - 2 * side]
            budget = matrix.size // TERM_COSTS[math.prod(x.dims[d + 1 :]) >= LONG_ROW] - x.dims[d]
            if result := _with_one_hot(matrix, along, x, d, budget) or _with_band(band_of(matrix, along), x, d, budget):
                own = range(d, d + matrix.shape.rank - 1)
                others = [k for k in range(result.shape.rank) if k not in own]
                return ops.transpose(result, (*others, *own) if side else (*own, *others))
        return new

    return edited(computation, edit)


# Each of these leaves its results where the terms were, at dimension `d` of `x`. It takes at most `budget` terms.


def _with_band(band: _Band | None, x: Instruction, d: int, budget: int) -> Instruction | None:
    if not band or band.weights.size > budget:
        return None
    starts, width = ops.constant(band.starts), band.weights.shape[1]
    windows = _gathered(x, d, starts, width)
    weights = ops.broadcast(ops.constant(band.weights), windows.dims, (d, d + 1))
    sums = ops.reduce("add", ops.elementwise("multiply", windows, weights), 0, [d + 1])
    return _spoilt(sums, x, d, ops.iota(S32, x.dims, d), starts, width)


def _with_one_hot(matrix: Instruction, along: int, x: Instruction, d: int, budget: int) -> Instruction | None:
    if matrix.opcode == "transpose" and matrix.shape.rank == 2:
        matrix, along = matrix.operands[0], matrix["dimensions"][along]
    if not (found := _hot_places(matrix)):
        return None
    hot, indices = found
    if along == hot and indices.size <= budget:
        rows = ops.reshape(_gathered(x, d, indices, 1), (*x.dims[:d], *indices.dims, *x.dims[d + 1 :]))
        index = Term(ops.broadcast(indices, rows.dims, range(d, d + indices.shape.rank)))
        sums = (Term(rows) + 0.0).unless((index < 0) | (index >= x.dims[d]), 0)
        return _spoilt(sums.node, x, d, ops.iota(indices.dtype, x.dims, d), indices, 1)
    if along == hot or matrix.shape.rank != 2 or SCATTERED_TERMS * indices.size > budget:
        return None
    zeros = ops.full(x.dtype, (*x.dims[:d], matrix.dims[hot], *x.dims[d + 1 :]), 0)
    scatter = build(
        "scatter",
        zeros.shape,
        [zeros, indices, x],
        update_window_dims=tuple(k for k in range(x.shape.rank) if k != d),
        inserted_window_dims=(d,),
        scatter_dims_to_operand_dims=(d,),
        index_vector_dim=1,
        to_apply=ops.combiner("add", x.dtype),
    )
    return _spoilt(scatter, x, d, ops.broadcast(indices, x.dims, [d]), ops.iota(indices.dtype, [zeros.dims[d]], 0), 1)


def _gathered(x: Instruction, d: int, starts: Instruction, width: int) -> Instruction:
    """Dimension `d` gives way to those of `starts`, and one of `width`."""
    before, after, rank = x.dims[:d], x.dims[d + 1 :], starts.shape.rank
    return build(
        "gather",
        Shape(x.dtype, (*before, *starts.dims, width, *after)),
        [x, starts],
        offset_dims=(*range(d), *range(d + rank, x.shape.rank + rank)),
        collapsed_slice_dims=(),
        start_index_map=(d,),
        index_vector_dim=rank,
        slice_sizes=(*before, width, *after),
    )


def _spoilt(
    sums: Instruction, x: Instruction, d: int, places: Instruction, starts: Instruction, width: int
) -> Instruction:
    """A result takes the elements of `x` whose place is among `width` from its start. NaN if another is not finite."""
    own, (least, greatest) = range(d, d + starts.shape.rank), places.dtype.limits
    others = [k for k in range(sums.shape.rank) if k not in own]

    def outermost(opcode: str, none: int) -> Term:
        found = ops.reduce(opcode, Term(places).unless(Term(x).is_finite(), none).node, none, [d])
        return Term(ops.broadcast(found, sums.dims, others))

    start = Term(ops.broadcast(starts, sums.dims, own))
    is_spoilt = (outermost("minimum", greatest) < start) | (outermost("maximum", least) > start + (width - 1))
    return Term(sums).unless(is_spoilt, math.nan).node


# Recognising such matrices


def _hot_places(matrix: Instruction) -> tuple[int, Instruction] | None:
    """Of convert(indices == iota): the dimension that is counted along, and the indices."""
    while matrix.opcode == "convert" and not matrix.dtype.is_unsigned_float and matrix.dtype.bits >= 8:
        matrix = matrix.operands[0]  # 0 and 1 pass through unchanged
    if matrix.opcode != "compare" or matrix["direction"] != "EQ" or matrix.operands[0].dtype not in (S32, S64):
        return None
    for spread, counter in (matrix.operands, matrix.operands[::-1]):
        hot = _counted_dimension(counter)
        if hot is not None and spread.opcode == "broadcast" and hot not in spread["dimensions"]:
            placed = [k - (k > hot) for k in spread["dimensions"]]
            return hot, ops.broadcast(spread.operands[0], matrix.dims[:hot] + matrix.dims[hot + 1 :], placed)
    return None


def _counted_dimension(x: Instruction) -> int | None:
    if x.opcode == "iota":
        return int(x["iota_dimension"])
    values = known_value(x.operands[0]) if x.opcode == "broadcast" and len(x["dimensions"]) == 1 else None
    return x["dimensions"][0] if values is not None and np.array_equal(values, np.arange(len(values))) else None


def _band_of(matrix: Instruction, along: int) -> _Band | None:
    if matrix.shape.rank != 2 or matrix.dims[along] < MIN_TERMS or not _may_hold_known_zeros(matrix):
        return None
    values = np.moveaxis(np.asarray(evaluate_computation(Computation("weights", (), matrix), [])), along, 1)
    is_needed, terms = values != 0, values.shape[1]
    starts, stops = is_needed.argmax(1), terms - is_needed[:, ::-1].argmax(1)
    width = int((stops - starts).max(where=is_needed.any(1), initial=1))
    starts = np.minimum(starts, terms - width).astype(np.int32)
    return _Band(starts, np.take_along_axis(values, starts[:, None] + np.arange(width), 1))


def _may_hold_known_zeros(matrix: Instruction) -> bool:
    seen, pending = {matrix}, [matrix]
    while pending:
        x = pending.pop()
        is_elided = x.opcode == "constant" and not x["literal"]
        if x.opcode not in _FOLDED or is_elided or x.size > MAX_ELEMENTS or len(seen) > MAX_INSTRUCTIONS:
            return False
        pending += set(x.operands) - seen
        seen.update(x.operands)
    return any(x.opcode in _MAKE_ZEROS or (x.opcode == "constant" and x.size == matrix.size) for x in seen)
