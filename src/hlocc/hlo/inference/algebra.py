"""Rules for contractions, transforms, linear algebra and batch normalisation."""

from __future__ import annotations

from hlocc.hlo.dtypes import C64, C128, F32, F64, DType
from hlocc.hlo.graph import Instruction
from hlocc.hlo.inference.rules import (
    check_count,
    check_dimensions,
    check_operand,
    fault,
    rule,
    stated_array,
    window_positions,
    without,
)
from hlocc.hlo.shapes import Dims, Shape, tuple_shape


def _product_type(op: Instruction) -> DType:
    """A contraction may give another type than its operands', and they may differ too."""
    dtype = stated_array(op).dtype
    for operand in op.operands[:2]:
        if operand.dtype.is_complex and not dtype.is_complex:
            raise fault(op, f"{op.opcode} of {operand.dtype} cannot give {dtype}", operand)
    return dtype


def _dot_dims(op: Instruction, rhs_group: Dims = ()) -> Dims:
    lhs, rhs = op.operands[:2]
    lhs_used = op["lhs_batch_dims"] + op["lhs_contracting_dims"]
    rhs_used = op["rhs_batch_dims"] + op["rhs_contracting_dims"] + rhs_group
    check_dimensions(op, "lhs_batch_dims and lhs_contracting_dims", lhs_used, len(lhs.dims))
    check_dimensions(op, "rhs_batch_dims and rhs_contracting_dims", rhs_used, len(rhs.dims))
    for role in ("batch", "contracting"):
        left, right = [lhs.dims[d] for d in op[f"lhs_{role}_dims"]], [rhs.dims[d] for d in op[f"rhs_{role}_dims"]]
        if left != right:
            raise fault(op, f"the {role} dimensions of {lhs.shape} and {rhs.shape} differ in size: {left} and {right}")
    return (*(lhs.dims[d] for d in op["lhs_batch_dims"]), *without(lhs.dims, lhs_used), *without(rhs.dims, rhs_used))


@rule("dot")
def _dot(op: Instruction) -> Shape:
    return Shape(_product_type(op), _dot_dims(op))


@rule("ragged-dot")
def _ragged_dot(op: Instruction) -> Shape:
    lhs, rhs, groups = op.operands
    dims = _dot_dims(op, op["rhs_group_dims"])
    check_count(op, "entries in lhs_ragged_dims", op["lhs_ragged_dims"], 1)
    check_dimensions(op, "lhs_ragged_dims", op["lhs_ragged_dims"], len(lhs.dims))
    if not groups.dims or not groups.dtype.is_integer:
        raise fault(op, f"the group sizes of ragged-dot must be an array of integers, not {groups.shape}", groups)
    (ragged,), count = op["lhs_ragged_dims"], groups.dims[-1]
    is_contracted = ragged in op["lhs_contracting_dims"]
    expected = [] if is_contracted or ragged in op["lhs_batch_dims"] else [count]
    if (found := [rhs.dims[d] for d in op["rhs_group_dims"]]) != expected:
        raise fault(op, f"rhs_group_dims must have the sizes {expected}, not {found}")
    return Shape(_product_type(op), (count, *dims) if is_contracted else dims)


@rule("convolution")
def _convolution(op: Instruction) -> Shape:
    x, kernel = op.operands
    labels, feature_groups, batch_groups = op["dim_labels"], op["feature_group_count"], op["batch_group_count"]
    rank = len(labels.input_spatial) + 2
    for operand in op.operands:
        if len(operand.dims) != rank:
            raise fault(op, f"dim_labels names {rank} dimensions, which {operand.shape} does not have", operand)
    positions = window_positions(op, tuple(x.dims[d] for d in labels.input_spatial))
    if (sizes := [w.size for w in op["window"]]) != [kernel.dims[d] for d in labels.kernel_spatial]:
        raise fault(op, f"the window's size {sizes} is not that of the kernel {kernel.shape}", kernel)
    if min(feature_groups, batch_groups) != 1:
        raise fault(op, "feature_group_count and batch_group_count must be positive, and one of them 1")
    batch, features = x.dims[labels.input_batch], x.dims[labels.input_feature]
    inputs, outputs = kernel.dims[labels.kernel_input_feature], kernel.dims[labels.kernel_output_feature]
    if features != inputs * feature_groups:
        message = f"the input has {features} features, but the kernel takes {inputs} in each of {feature_groups} groups"
        raise fault(op, message, kernel)
    if outputs % (feature_groups * batch_groups):
        raise fault(op, f"{outputs} output features do not split into {feature_groups * batch_groups} groups", kernel)
    if batch % batch_groups:
        raise fault(op, f"a batch of {batch} does not split into {batch_groups} groups", x)
    places = (labels.output_batch, labels.output_feature, *labels.output_spatial)
    placed = sorted(zip(places, (batch // batch_groups, outputs, *positions), strict=True))
    return Shape(_product_type(op), tuple(size for _, size in placed))


@rule("fft")
def _fft(op: Instruction) -> Shape:
    (x,) = op.operands
    kind, lengths = op["fft_type"], op["fft_length"]
    if not 1 <= len(lengths) <= min(3, len(x.dims)) or min(lengths) < 0:
        raise fault(op, f"fft_length must give the sizes of the last 1 to 3 dimensions, not {list(lengths)}")
    if x.dtype not in ((F32, F64) if kind == "RFFT" else (C64, C128)):
        raise fault(op, f"{kind} does not take {x.dtype}", x)
    batch = x.dims[: -len(lengths)]
    whole, half = batch + lengths, (*batch, *lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1)
    if kind == "IRFFT":
        if x.dims != (*half[:-1], lengths[-1] // 2 + 1):  # a length of 0 may come with 0 or 1 frequencies
            check_operand(op, x, "operand", Shape(x.dtype, half))
        return Shape(x.dtype.real, whole)
    check_operand(op, x, "operand", Shape(x.dtype, whole))
    return Shape(C64 if x.dtype is F32 else C128, half) if kind == "RFFT" else x.shape


def _square_matrices(op: Instruction) -> Shape:
    a = op.operands[0]
    if len(a.dims) < 2 or a.dims[-1] != a.dims[-2]:
        raise fault(op, f"{op.opcode} takes square matrices, not {a.shape}", a)
    return a.shape


rule("cholesky")(_square_matrices)


@rule("triangular-solve")
def _triangular_solve(op: Instruction) -> Shape:
    a, b = _square_matrices(op), op.operands[1]
    fits = len(b.dims) == a.rank and b.dims[:-2] == a.dims[:-2] and b.dims[-2 if op["left_side"] else -1] == a.dims[-1]
    if not fits or b.dtype is not a.dtype:
        raise fault(op, f"{a} cannot stand on the {'left' if op['left_side'] else 'right'} of {b.shape}", b)
    return b.shape


@rule("batch-norm-training batch-norm-inference batch-norm-grad")
def _batch_norm(op: Instruction) -> Shape:
    x, *statistics = op.operands
    check_dimensions(op, "feature_index", (op["feature_index"],), len(x.dims))
    if op.opcode == "batch-norm-grad":
        check_operand(op, statistics.pop(), "gradient", x.shape)
    per_feature = Shape(x.dtype, (x.dims[op["feature_index"]],))
    for operand in statistics:
        check_operand(op, operand, "per-feature operands", per_feature)
    return x.shape if op.opcode == "batch-norm-inference" else tuple_shape((x.shape, per_feature, per_feature))
