"""Which elements of its operands one element of an instruction reads. Fusion and the generators share this."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlocc.hlo.graph import Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import REARRANGEMENTS, free_dimensions, scan_of, splat_value
from hlocc.hlo.shapes import Dims
from hlocc.index import flat
from hlocc.index.expr import ZERO, Expr, Index, Lookup, constant

PIECEWISE = frozenset({"pad", "concatenate", "dynamic-update-slice"})
REDUCTIONS = frozenset({"reduce", "reduce-window", "dot", "convolution"})
SAME_INDEX = ELEMENTWISE | {"copy"}


class Read(NamedTuple):
    array: Instruction
    at: Index


class Case(NamedTuple):
    """One source of a piecewise instruction. It applies if no earlier case does and no condition is negative."""

    conditions: tuple[Expr, ...]
    read: Read


def reads(instruction: Instruction, index: Index) -> list[Read]:
    """The elements that `instruction[index]` needs. Arrays of indices come before the arrays that they index."""
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in SAME_INDEX:
        return [Read(operand, index) for operand in operands]
    if not operands:
        return []
    if opcode in PIECEWISE:
        return [case.read for case in cases(instruction, index)]
    if opcode in REDUCTIONS:
        terms = [read for position in points(reduced_dims(instruction)) for read in term(instruction, index, position)]
        return [*initial_values(instruction), *terms]
    source = operands[0]
    match opcode:
        case "broadcast":
            index = tuple([index[d] for d in instruction["dimensions"]])
        case "reshape":
            index = flat.reshape(index, instruction.dims, source.dims)
        case "transpose":
            index = tuple([index[instruction["dimensions"].index(d)] for d in range(len(index))])
        case "reverse":
            flipped = instruction["dimensions"]
            index = tuple([source.dims[d] - 1 - i if d in flipped else i for d, i in enumerate(index)])
        case "slice":
            index = tuple([i * r.stride + r.start for i, r in zip(index, instruction["slice"], strict=True)])
        case "dynamic-slice":
            starts = [Read(start, ()) for start in operands[1:]]
            return [*starts, Read(source, shifted(index, starts, source.dims, instruction.dims))]
        case "gather":
            return _gather_reads(instruction, index)
        case _:
            raise AssertionError(f"{opcode} has no generator")
    return [Read(source, index)]


def source_of(read: Read) -> Read:
    """The element that is read, looking through rearrangements."""
    while read.array.opcode in REARRANGEMENTS:
        (read,) = reads(*read)
    return read


def points(dims: Dims) -> Iterator[Index]:
    return itertools.product(*([constant(i) for i in range(n)] for n in dims))


def _start(read: Read, high: int) -> Expr:
    """A start index from an array, clamped as HLO says."""
    known = splat_value(read.array)
    return Lookup(read.array, read.at, 0, high).expr if known is None else constant(min(max(int(known), 0), high))


def shifted(index: Index, starts: Sequence[Read], dims: Dims, window: Dims) -> Index:
    """Where an element of a window lies in the array around it."""
    return tuple(i + _start(start, n - size) for i, start, n, size in zip(index, starts, dims, window, strict=True))


def index_vector(indices: Instruction, batch: Sequence[Expr], vector_dim: int, length: int) -> list[Read]:
    """The components of one start index of a gather or scatter."""
    if vector_dim == indices.shape.rank:
        return [Read(indices, tuple(batch))]
    return [Read(indices, (*batch[:vector_dim], constant(k), *batch[vector_dim:])) for k in range(length)]


def window_offsets(
    index: Index, window_dims: Dims, dropped: Dims, batching: dict[int, int], vector_dim: int, rank: int
) -> tuple[list[Expr], list[Expr]]:
    """Split an index into a gather's result or a scatter's updates.

    Gives the position among the start indices, and the position in the operand before the start is added.
    `batching` maps dimensions of the operand to those of the indices.
    """
    batch = [i for d, i in enumerate(index) if d not in window_dims]
    inside = (index[d] for d in window_dims)
    return batch, [
        batch[batching[d] - (batching[d] > vector_dim)] if d in batching else ZERO if d in dropped else next(inside)
        for d in range(rank)
    ]


def _gather_reads(gather: Instruction, index: Index) -> list[Read]:
    source, indices = gather.operands
    vector_dim, moved = gather["index_vector_dim"], gather["start_index_map"]
    batching = dict(zip(gather["operand_batching_dims"], gather["start_indices_batching_dims"], strict=True))
    batch, at = window_offsets(
        index, gather["offset_dims"], gather["collapsed_slice_dims"], batching, vector_dim, source.shape.rank
    )
    starts = index_vector(indices, batch, vector_dim, len(moved))
    for d, start in zip(moved, starts, strict=True):
        at[d] += _start(start, source.dims[d] - gather["slice_sizes"][d])
    return [*starts, Read(source, tuple(at))]


def scatter_reads(scatter: Instruction, index: Index) -> tuple[list[Read], list[Expr]]:
    """For an element of the updates: its start index, and its position in the operand before that is added."""
    target, indices = scatter.operands[0], scatter.operands[len(scatter.operands) // 2]
    vector_dim = scatter["index_vector_dim"]
    batching = dict(zip(scatter["input_batching_dims"], scatter["scatter_indices_batching_dims"], strict=True))
    batch, at = window_offsets(
        index, scatter["update_window_dims"], scatter["inserted_window_dims"], batching, vector_dim, target.shape.rank
    )
    return index_vector(indices, batch, vector_dim, len(scatter["scatter_dims_to_operand_dims"])), at


def window_count(scatter: Instruction) -> int:
    return math.prod(n for d, n in enumerate(scatter.operands[-1].dims) if d not in scatter["update_window_dims"])


# Piecewise instructions


def cases(instruction: Instruction, index: Index) -> list[Case]:
    """The cases that the ranges in `index` leave possible. Indices are clamped, so any of them is safe to read."""
    possible = []
    for conditions, array, at in _all_cases(instruction, index):
        if all(condition.high >= 0 for condition in conditions):
            undecided = tuple(condition for condition in conditions if condition.low < 0)
            inside = tuple(i.clamp(0, n - 1) for i, n in zip(at, array.dims, strict=True))
            possible.append(Case(undecided, Read(array, inside)))
            if not undecided:
                break
    return possible


def _all_cases(instruction: Instruction, index: Index) -> Iterator[tuple[list[Expr], Instruction, Index]]:
    operands = instruction.operands
    if instruction.opcode == "concatenate":
        (d,) = instruction["dimensions"]
        start = 0
        for part in operands:
            stop = start + part.dims[d]
            if stop > index[d].low or part is operands[-1]:
                last = stop == instruction.dims[d]
                yield [] if last else [stop - 1 - index[d]], part, (*index[:d], index[d] - start, *index[d + 1 :])
            start = stop
    elif instruction.opcode == "pad":
        conditions, at = [], []
        for i, n, padding in zip(index, operands[0].dims, instruction["padding"], strict=True):
            step, moved = padding.interior + 1, i - padding.low
            conditions += [moved, (n - 1) * step - moved, *([moved % step * -1] if step > 1 else [])]
            at.append(moved // step if step > 1 else moved)
        yield conditions, operands[0], tuple(at)
        yield [], operands[1], ()
    else:
        target, update, *starts = operands
        corner = shifted((ZERO,) * len(index), [Read(start, ()) for start in starts], target.dims, update.dims)
        inner = tuple(i - start for i, start in zip(index, corner, strict=True))
        yield [*inner, *(n - 1 - i for i, n in zip(inner, update.dims, strict=True))], update, inner
        yield [], target, index


# Reductions: an element combines one term for each position in some further dimensions


def reduced_dims(instruction: Instruction) -> Dims:
    """The sizes of the dimensions that are summed over, in the order that they have in the first operand."""
    first = instruction.operands[0]
    match instruction.opcode:
        case "reduce":
            return tuple(first.dims[d] for d in sorted(instruction["dimensions"]))
        case "reduce-window":
            return tuple(window.size for window in instruction["window"])
        case "dot":
            return tuple(first.dims[d] for d in sorted(instruction["lhs_contracting_dims"]))
    return tuple(instruction.operands[1].dims[d] for _, d in _convolved_pairs(instruction))


def term_count(instruction: Instruction) -> int:
    return math.prod(reduced_dims(instruction))


def is_reduction(instruction: Instruction) -> bool:
    return instruction.opcode in REDUCTIONS and not scan_of(instruction)


def initial_values(instruction: Instruction) -> list[Read]:
    if instruction.opcode in ("dot", "convolution"):
        return []
    return [Read(initial, ()) for initial in instruction.operands[len(instruction.operands) // 2 :]]


def term(instruction: Instruction, index: Index, position: Index) -> list[Read]:
    """One term: an element of each reduced array, or the two factors of a product. Windows have no padding."""
    operands = instruction.operands
    match instruction.opcode:
        case "reduce":
            kept, summed = iter(index), iter(position)
            at = tuple(next(summed if d in instruction["dimensions"] else kept) for d in range(operands[0].shape.rank))
        case "reduce-window":
            windows = zip(index, position, instruction["window"], strict=True)
            at = tuple(i * window.stride + k * window.window_dilation for i, k, window in windows)
        case "dot":
            return _dot_factors(instruction, index, position)
        case _:
            return _convolution_factors(instruction, index, position)
    return [Read(operand, at) for operand in operands[: len(operands) // 2]]


def _read(array: Instruction, positions: dict[int, Expr]) -> Read:
    return Read(array, tuple(positions[d] for d in range(array.shape.rank)))


def _dot_factors(dot: Instruction, index: Index, position: Index) -> list[Read]:
    summed = dot["lhs_contracting_dims"]
    position = tuple(position[sorted(summed).index(d)] for d in summed)
    free = iter(index[len(dot["lhs_batch_dims"]) :])
    factors = []
    for side, operand in zip(("lhs", "rhs"), dot.operands, strict=True):
        at = {d: next(free) for d in free_dimensions(dot, side)}
        at.update(zip(dot[f"{side}_batch_dims"], index, strict=False))
        at.update(zip(dot[f"{side}_contracting_dims"], position, strict=True))
        factors.append(_read(operand, at))
    return factors


def _convolved_pairs(convolution: Instruction) -> list[tuple[int, int]]:
    """The dimensions of the input and of the kernel that slide together."""
    labels = convolution["dim_labels"]
    spatial = zip(labels.input_spatial, labels.kernel_spatial, strict=True)
    return sorted([*spatial, (labels.input_feature, labels.kernel_input_feature)])


def _convolution_factors(convolution: Instruction, index: Index, position: Index) -> list[Read]:
    image, kernel = convolution.operands
    labels = convolution["dim_labels"]
    feature = index[labels.output_feature]
    tap = {d: k for (_, d), k in zip(_convolved_pairs(convolution), position, strict=True)}
    group = feature // (convolution.dims[labels.output_feature] // convolution["feature_group_count"])
    at = {
        labels.input_batch: index[labels.output_batch],
        labels.input_feature: group * kernel.dims[labels.kernel_input_feature] + tap[labels.kernel_input_feature],
    }
    for k, window in enumerate(convolution["window"]):
        step = tap[labels.kernel_spatial[k]] * window.window_dilation
        at[labels.input_spatial[k]] = index[labels.output_spatial[k]] * window.stride + step
    return [_read(image, at), _read(kernel, {**tap, labels.kernel_output_feature: feature})]
