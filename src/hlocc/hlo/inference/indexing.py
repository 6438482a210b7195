"""Rules for ops whose indices are values: dynamic slices, gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence

from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import (
    check_combiner,
    check_count,
    check_dimensions,
    check_same_dims,
    fault,
    one_or_tuple,
    rule,
    without,
)
from hlocc.hlo.shapes import Dims, Shape


def _check_starts(op: Instruction, starts: Sequence[Instruction], rank: int) -> None:
    check_count(op, "start indices", starts, rank)
    for start in starts:
        if start.dims or not start.dtype.is_integer:
            raise fault(op, f"a start index of {op.opcode} must be a scalar integer, not {start.shape}", start)


def _check_fits(op: Instruction, what: str, sizes: Dims, bounds: Dims) -> None:
    if len(sizes) != len(bounds) or not all(0 <= size <= bound for size, bound in zip(sizes, bounds, strict=True)):
        raise fault(op, f"{what} of {op.opcode}: {list(sizes)} does not fit within {list(bounds)}")


@rule("dynamic-slice")
def _dynamic_slice(op: Instruction) -> Shape:
    x, *starts = op.operands
    _check_starts(op, starts, len(x.dims))
    _check_fits(op, "dynamic_slice_sizes", op["dynamic_slice_sizes"], x.dims)
    return Shape(x.dtype, op["dynamic_slice_sizes"])


@rule("dynamic-update-slice")
def _dynamic_update_slice(op: Instruction) -> Shape:
    x, update, *starts = op.operands
    _check_starts(op, starts, len(x.dims))
    _check_fits(op, "the update", update.dims, x.dims)
    if update.dtype is not x.dtype:
        raise fault(op, f"cannot update {x.shape} with {update.shape}", update)
    return x.shape


def _batch_sizes(op: Instruction, x: Instruction, indices: Instruction, keys: tuple[str, str, str, str, str]) -> Dims:
    """Check the dimension numbers that gather and scatter share, under their own names.

    Returns the sizes of the dimensions of `indices` other than the index vector's.
    """
    window, dropped, index_map, x_batching, indices_batching = keys
    vector = op["index_vector_dim"]
    if not indices.dtype.is_integer:
        raise fault(op, f"the indices of {op.opcode} must be integers, not {indices.shape}", indices)
    if not 0 <= vector <= len(indices.dims):
        raise fault(op, f"index_vector_dim must be from 0 to {len(indices.dims)}, the rank of the indices")
    check_count(op, f"entries in {index_map}", op[index_map], (*indices.dims, 1)[vector])
    check_dimensions(op, f"{index_map} and {x_batching}", op[index_map] + op[x_batching], len(x.dims))
    check_dimensions(op, f"{dropped} and {x_batching}", op[dropped] + op[x_batching], len(x.dims))
    check_dimensions(op, indices_batching, op[indices_batching], len(indices.dims))
    check_count(op, f"entries in {window}", op[window], len(x.dims) - len(op[dropped]) - len(op[x_batching]))
    if vector in op[indices_batching]:
        raise fault(op, f"{indices_batching} cannot hold index_vector_dim")
    if [x.dims[d] for d in op[x_batching]] != [indices.dims[d] for d in op[indices_batching]]:
        raise fault(op, f"{x_batching} of {x.shape} and {indices_batching} of {indices.shape} differ in size")
    batch = without(indices.dims, [vector])
    check_dimensions(op, window, op[window], len(batch) + len(op[window]))
    for key in (window, dropped):
        if list(op[key]) != sorted(op[key]):
            raise fault(op, f"{key} must be in rising order")
    return batch


_GATHER_KEYS = (
    "offset_dims", "collapsed_slice_dims", "start_index_map", "operand_batching_dims", "start_indices_batching_dims"
)  # fmt: skip
_SCATTER_KEYS = (
    "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims", "input_batching_dims",
    "scatter_indices_batching_dims",
)  # fmt: skip


@rule("gather")
def _gather(op: Instruction) -> Shape:
    x, indices = op.operands
    dims = list(_batch_sizes(op, x, indices, _GATHER_KEYS))
    sizes = op["slice_sizes"]
    _check_fits(op, "slice_sizes", sizes, x.dims)
    dropped = op["collapsed_slice_dims"] + op["operand_batching_dims"]
    if any(sizes[d] > 1 for d in dropped):
        raise fault(op, "slice_sizes must be at most 1 in collapsed and batching dimensions")
    for d, size in zip(op["offset_dims"], without(sizes, dropped), strict=True):
        dims.insert(d, size)
    return Shape(x.dtype, tuple(dims))


@rule("scatter")
def _scatter(op: Instruction) -> Shape:
    count = len(op.operands) // 2
    if len(op.operands) % 2 == 0:
        raise fault(op, f"scatter takes arrays, indices and an update for each array, not {2 * count} operands")
    targets, indices, updates = op.operands[:count], op.operands[count], op.operands[count + 1 :]
    check_same_dims(op, targets)
    check_same_dims(op, updates)
    for target, update in zip(targets, updates, strict=True):
        if target.dtype is not update.dtype:
            raise fault(op, f"cannot update {target.shape} with {update.shape}", update)
    batch = _batch_sizes(op, targets[0], indices, _SCATTER_KEYS)
    window, update = op["update_window_dims"], updates[0]
    if len(update.dims) != len(batch) + len(window) or without(update.dims, window) != batch:
        message = f"outside update_window_dims, {update.shape} must have the sizes {list(batch)} of the indices"
        raise fault(op, message, update)
    bounds = without(targets[0].dims, op["inserted_window_dims"] + op["input_batching_dims"])
    _check_fits(op, "the update window", tuple(update.dims[d] for d in window), bounds)
    check_combiner(op, op["to_apply"], (target.dtype for target in targets))
    return one_or_tuple([target.shape for target in targets])
