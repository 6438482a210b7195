"""The rarer kinds of dot and convolution."""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.attributes import WindowDimension
from hlocc.hlo.dtypes import F32, F64
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import build, move_dimension, remade
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term


@EXPANSIONS.on("dot", "convolution")
def narrow_after_summing(op: Instruction) -> Instruction | None:
    """A result that cannot hold its float operands is rounded once, from a sum in a type that can."""
    floats = [x.dtype for x in op.operands if x.dtype.is_float and x.dtype is not op.dtype]
    if op.dtype.is_complex or all(op.dtype.is_float and dtype.bits < op.dtype.bits for dtype in floats):
        return None
    return ops.convert(remade(op, Shape(F64 if F64 in floats else F32, op.dims)), op.dtype)


@EXPANSIONS.on("convolution")
def reverse_kernel(convolution: Instruction) -> Instruction | None:
    window, (x, kernel) = convolution["window"], convolution.operands
    flipped = [d for d, w in zip(convolution["dim_labels"].kernel_spatial, window, strict=True) if w.reversed]
    if not flipped:
        return None
    forward = tuple(w._replace(reversed=False) for w in window)
    return convolution.with_operands([x, ops.reverse(kernel, flipped)]).with_attributes(window=forward)


@EXPANSIONS.on("convolution")
def batch_groups_to_feature_groups(convolution: Instruction) -> Instruction | None:
    """Group g of the batch becomes group g of the input features; the kernel is grouped alike either way."""
    groups, labels, (x, kernel) = convolution["batch_group_count"], convolution["dim_labels"], convolution.operands
    if groups == 1:
        return None
    if x.dims[labels.input_batch] == groups and x.size and len(convolution["window"]) <= 3:
        return _as_depthwise(convolution)
    batch, dims = labels.input_batch, list(x.dims)
    dims[batch] //= groups
    split = ops.reshape(x, (*dims[:batch], groups, *dims[batch:]))
    order = [d for d in range(len(split.dims)) if d != batch]
    order.insert(labels.input_feature, batch)
    dims[labels.input_feature] *= groups
    regrouped = convolution.with_operands([ops.reshape(ops.transpose(split, order), dims), kernel])
    return regrouped.with_attributes(batch_group_count=1, feature_group_count=groups)


def _as_depthwise(convolution: Instruction) -> Instruction:
    """With groups of one, the batch serves as the features, and a window spans the old ones. No element moves."""
    old, (x, kernel) = convolution["dim_labels"], convolution.operands
    added = len(x.dims)  # each array gets a last dimension of one element
    labels = old._replace(
        input_batch=added,
        input_feature=old.input_batch,
        input_spatial=(old.input_feature, *old.input_spatial),
        kernel_input_feature=added,
        kernel_spatial=(old.kernel_input_feature, *old.kernel_spatial),
        output_spatial=(added, *old.output_spatial),
    )
    operands = [ops.reshape(each, (*each.dims, 1)) for each in (x, kernel)]
    depthwise = remade(convolution, Shape(convolution.dtype, (*convolution.dims, 1)), operands).with_attributes(
        dim_labels=labels,
        window=(WindowDimension(x.dims[old.input_feature]), *convolution["window"]),
        feature_group_count=convolution["batch_group_count"],
        batch_group_count=1,
    )
    return ops.reshape(depthwise, convolution.dims)


@EXPANSIONS.on("ragged-dot")
def expand_ragged_dot(ragged: Instruction) -> Instruction:
    """A dense dot of one copy of the left operand for each group, zero outside that group."""
    lhs, rhs, sizes = ragged.operands
    (dimension,), batch, contracting = (
        ragged["lhs_ragged_dims"],
        ragged["lhs_batch_dims"],
        ragged["lhs_contracting_dims"],
    )
    numbers = {
        name: value for name, value in ragged.attributes.items() if not name.endswith(("ragged_dims", "group_dims"))
    }
    if dimension in batch:
        return build("dot", ragged.shape, [lhs, rhs], **numbers)

    # Group sizes may differ along the batch, and along the dimensions of the ragged one's kind that precede it.
    rank, groups = len(lhs.dims), sizes.dims[-1]
    kin = contracting if dimension in contracting else [d for d in range(rank) if d not in batch + contracting]
    leading = (*batch, *kin[: kin.index(dimension)])[: len(sizes.dims) - 1]
    dims = (*lhs.dims, groups)
    ends, counts = (Term(_spread(x, dims, (*leading, rank))) for x in (_running_total(sizes), sizes))
    position = Term(ops.iota(sizes.dtype, dims, dimension))
    copies = Term(ops.broadcast(lhs, dims, range(rank))).unless((position >= ends) | (position < ends - counts), 0).node

    if dimension not in contracting:
        numbers["lhs_contracting_dims"] += (rank,)
        numbers["rhs_contracting_dims"] += ragged["rhs_group_dims"]
        return build("dot", ragged.shape, [copies, rhs], **numbers)
    place, others = rank - len(contracting), list(ragged.dims[1:])
    product = build("dot", Shape(ragged.dtype, (*others[:place], groups, *others[place:])), [copies, rhs], **numbers)
    return move_dimension(product, place, 0)


def _spread(x: Instruction, dims: tuple[int, ...], targets: tuple[int, ...]) -> Instruction:
    order = sorted(range(len(targets)), key=targets.__getitem__)
    return ops.broadcast(ops.transpose(x, order), dims, sorted(targets))


def _running_total(x: Instruction) -> Instruction:
    window = (*[WindowDimension(1)] * (len(x.dims) - 1), WindowDimension(x.dims[-1], low=x.dims[-1] - 1))
    operands = [x, ops.full(x.dtype, (), 0)]
    return build("reduce-window", x.shape, operands, window=window, to_apply=ops.combiner("add", x.dtype))
