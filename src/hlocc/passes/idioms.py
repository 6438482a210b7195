"""Rules that spot what JAX means by a general instruction, and say it in a way that fuses or vectorises."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlocc.hlo import lapack_calls, ops
from hlocc.hlo.attributes import Range
from hlocc.hlo.dtypes import BF16, F16, F32, F64, PRED, S16, S64
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.lapack import problem_of
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import combining_opcode, splat_value
from hlocc.hlo.shapes import Shape
from hlocc.passes.arithmetic import known_value
from hlocc.passes.expand.layouts import physical_call
from hlocc.passes.rewrite import RuleSet

IDIOMS = RuleSet()

MAX_CHAINED_UPDATES = 8
FULL_BATCH, MAX_BATCHED_ORDER = 8, 1024  # of tridiagonal systems that fill vectors and stay in cache
MIN_KEYED_TERMS = 16  # to repay turning the extreme back into a float


def _map(computation: Computation, arrays: Sequence[Instruction]) -> Instruction:
    attributes = {"dimensions": tuple(range(arrays[0].shape.rank)), "to_apply": computation}
    return Instruction("map", Shape(computation.root.dtype, arrays[0].dims), arrays, attributes)


def window_dims(scatter: Instruction) -> list[int]:
    """The size of a scatter's window along each dimension of its operand."""
    dropped = (*scatter["inserted_window_dims"], *scatter["input_batching_dims"])
    sizes = (scatter.operands[-1].dims[d] for d in scatter["update_window_dims"])
    return [1 if d in dropped else next(sizes) for d in range(scatter.operands[0].shape.rank)]


@IDIOMS.on("scatter")
def scatter_one_known_window(scatter: Instruction) -> Instruction | None:
    """x.at[1:-1].add(y) is an update of a slice."""
    moved = scatter["scatter_dims_to_operand_dims"]
    if scatter.shape.is_tuple or scatter["input_batching_dims"] or scatter.operands[1].size != len(moved):
        return None
    (target, indices, updates), window = scatter.operands, window_dims(scatter)
    if (known := known_value(indices)) is None or math.prod(window) != updates.size:
        return None
    corner = dict(zip(moved, map(int, known.flat), strict=True))
    ranges = [Range(corner.get(d, 0), corner.get(d, 0) + size) for d, size in enumerate(window)]
    if any(r.start < 0 or r.limit > n for r, n in zip(ranges, target.dims, strict=True)):
        return target
    new = _map(scatter["to_apply"], [ops.slice_of(target, ranges), ops.reshape(updates, window)])
    return ops.dynamic_update_slice(target, new, [ops.full(S64, (), r.start) for r in ranges])


@IDIOMS.on("scatter")
def scatter_one_element_per_row(scatter: Instruction) -> Instruction | None:
    """The gradient of picking one element from each row is a select on the column, which fuses with its users."""
    moved, rows = scatter["scatter_dims_to_operand_dims"], scatter["input_batching_dims"]
    if scatter.shape.is_tuple or len(moved) != 1 or not rows:
        return None
    target, indices, updates = scatter.operands
    row_dims, paired = [target.dims[d] for d in rows], scatter["scatter_indices_batching_dims"]
    is_one_each = updates.size == indices.size == math.prod(row_dims) and len(rows) == target.shape.rank - 1
    if not is_one_each or splat_value(target) is None or list(paired) != sorted(paired):
        return None
    if target.dims[moved[0]] > indices.dtype.limits[1]:
        return None
    column, update = (ops.broadcast(ops.reshape(x, row_dims), target.dims, rows) for x in (indices, updates))
    is_hit = ops.compare("EQ", ops.iota(indices.dtype, target.dims, moved[0]), column)
    return ops.select(is_hit, _map(scatter["to_apply"], [target, update]), target)


def _history(x: Instruction) -> list[Instruction]:
    """The arrays that a chain of updates went through to make `x`, latest first."""
    earlier: list[Instruction] = []
    while x.opcode in ("dynamic-update-slice", "scatter") and len(earlier) < MAX_CHAINED_UPDATES:
        earlier.append(x := x.operands[0])
    return earlier


@IDIOMS.on("select")
def select_within_the_update(select: Instruction) -> Instruction | None:
    """select(p, update(x), x) -> update(x) with p applied to the part that changes. vmap of a loop writes this."""
    condition, new, old = select.operands
    if new in _history(old):
        return ops.select(ops.elementwise("not", condition), old, new)
    if set(_history(new)).isdisjoint([old, *_history(old)]):
        return None
    if new.operands[0] is not old:  # the earlier updates, and those of the other side, go first
        old = ops.select(condition, new.operands[0], old)
    if new.opcode == "dynamic-update-slice":
        _, update, *starts = new.operands
        is_new, before = (ops.dynamic_slice(x, starts, update.dims) for x in (condition, old))
        return new.with_operands([old, ops.select(is_new, update, before), *starts])
    _, indices, updates = new.operands
    paired = dict(zip(new["input_batching_dims"], new["scatter_indices_batching_dims"], strict=True))
    if condition.opcode != "broadcast" or not new["scatter_dims_to_operand_dims"] or not indices.dtype.is_signed:
        return None
    places = [paired.get(d, -1) for d in condition["dimensions"]]
    if -1 in places or places != sorted(places):
        return None
    # An update that is out of bounds is dropped.
    is_new = ops.broadcast(condition.operands[0], indices.dims, places)
    return new.with_operands([old, ops.select(is_new, indices, -1), updates]).with_attributes(
        indices_are_sorted=False, unique_indices=False
    )


def _spelling(instruction: Instruction) -> object:
    """A small expression as nested tuples."""
    if instruction.opcode == "parameter":
        return instruction["number"]
    name = instruction.attributes.get("type") == "TOTALORDER" or instruction.attributes.get(
        "direction", instruction.opcode
    )
    return name, *map(_spelling, instruction.operands)


def _extreme_sought(combiner: Computation) -> str | None:
    """If a combiner is that of argmax or argmin, the opcode for the value that it keeps."""
    if len(combiner.parameters) == 4 and len(combiner.instructions) <= 14:
        spelling = _spelling(combiner.root)
        for opcode, beats in (("maximum", "GT"), ("minimum", "LT")):
            with_nan = ("or", (beats, 0, 2), ("NE", 0, 0))
            for wins in [with_nan] if combiner.parameters[0].dtype.is_float else [with_nan, (beats, 0, 2)]:
                is_first = ("or", wins, ("and", ("EQ", 0, 2), ("LT", 1, 3)))
                if spelling == ("tuple", ("select", wins, 0, 2), ("select", is_first, 1, 3)):
                    return opcode
    return None


@IDIOMS.on("reduce")
def find_extreme_then_its_place(reduction: Instruction) -> Instruction | None:
    """argmax is a maximum, then the least index at which it occurs. Both vectorise, and the first NaN still wins."""
    if not (opcode := _extreme_sought(reduction["to_apply"])):
        return None
    values, places, initial, first = reduction.operands
    along, start = reduction["dimensions"], splat_value(initial)
    if places.opcode != "iota" or along != (places["iota_dimension"],) or splat_value(first) != 0 or start is None:
        return None
    limits = (-math.inf, math.inf) if values.dtype.is_float else values.dtype.limits
    if (
        start != limits[opcode == "minimum"]
        or not places.dtype.is_integer
        or values.dims[along[0]] > places.dtype.limits[1]
    ):
        return None
    kept = [d for d in range(values.shape.rank) if d not in along]
    is_best = ops.compare("EQ", values, ops.broadcast(ops.reduce(opcode, values, start, along), values.dims, kept))
    if values.dtype is not PRED:
        is_best = ops.elementwise("or", is_best, ops.compare("NE", values, values))
    nowhere = places.dtype.limits[1]
    place = ops.reduce("minimum", ops.select(is_best, places, nowhere), nowhere, along)
    # The value is seldom used. Where it is, the original has the sign of a zero and the payload of a NaN.
    original = reduction.with_operands([values, ops.elementwise("maximum", places, 0), initial, first])
    return ops.make_tuple([ops.element(original, 0), place])


@IDIOMS.on("reduce")
def compare_half_floats_as_integers(reduction: Instruction) -> Instruction | None:
    """The extreme of 16-bit floats in memory is that of their bits, put in order. A register holds twice as many."""
    x, opcode = reduction.operands[0], combining_opcode(reduction["to_apply"])
    if opcode not in ("maximum", "minimum") or x.dtype not in (BF16, F16) or x.opcode in ELEMENTWISE:
        return None
    sign = 1 if opcode == "maximum" else -1
    if splat_value(reduction.operands[1]) != -sign * math.inf or x.size < MIN_KEYED_TERMS * reduction.size:
        return None

    def reverse_negatives(bits: Instruction) -> Instruction:
        is_negative = ops.elementwise("shift-right-arithmetic", bits, 15)
        return ops.elementwise("xor", bits, ops.elementwise("and", is_negative, 0x7FFF))

    # NaNs lie at both ends of that order. Those at the losing end wrap round to the other.
    nans = sign * ((1 << x.dtype.float_info.nmant) - 1)
    keys = ops.elementwise("subtract", reverse_negatives(ops.bitcast_convert(x, S16)), nans)
    best = ops.reduce(opcode, keys, S16.limits[sign < 0], reduction["dimensions"])
    return ops.bitcast_convert(reverse_negatives(ops.elementwise("add", best, nans)), x.dtype)


@IDIOMS.on("custom-call")
def solve_columns_as_a_batch(call: Instruction) -> Instruction | None:
    """A tridiagonal system with many right-hand sides is as many systems, and those are solved in lanes."""
    problem = problem_of(call)
    if not problem or problem.family != "gtsv" or problem.dtype.is_complex or call.has_effect:
        return None
    n, batch = problem.s.n, (*problem.batch, problem.s.r)
    if not (0 < problem.count < FULL_BATCH <= problem.s.r and 0 < n <= MAX_BATCHED_ORDER):
        return None
    *bands, columns = call.operands  # by now each column lies together
    along = len(problem.batch)
    spread = [ops.broadcast(band, (*batch, n), (*range(along), along + 1)) for band in bands]
    operands = [*spread, ops.reshape(columns, (*batch, n, 1))]
    each = lapack_calls.make_call(call["custom_call_target"], operands, batch, {"n": n, "r": 1}, problem.operands)
    *factors, solved, info = ops.leaves(physical_call(each, each))
    *factors, info = (ops.slice_along(x, along, 0, 1) for x in (*factors, info))
    return ops.make_tuple(map(ops.reshape, (*factors, solved, info), (shape.dims for shape in call.shape.leaves())))


@IDIOMS.on("dot")
def multiply_before_flattening(dot: Instruction) -> Instruction | None:
    """vdot(x, y) flattens its arrays. In their own shape, the sum can share a loop with what makes them."""
    if dot.dims or dot.operands[0].shape.rank != 1 or any(x.dtype is not dot.dtype for x in dot.operands):
        return None
    shapes = {x.operands[0].dims for x in dot.operands if x.opcode == "reshape"}
    dims = shapes.pop() if len(shapes) == 1 else ()
    if dot.dtype not in (F32, F64) or sum(n > 1 for n in dims) < 2:
        return None
    products = ops.elementwise("multiply", *(ops.reshape(x, dims) for x in dot.operands))
    return ops.reduce("add", products, 0, range(len(dims)))
