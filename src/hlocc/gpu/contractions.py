"""Hands large dots to cuBLAS and large convolutions to cuDNN. Small ones stay, and fuse like any reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlocc.fusion import indexing
from hlocc.fusion.indexing import Read
from hlocc.fusion.stage import loop_variable
from hlocc.gpu.launches import Convolution, Gemm, Matrix
from hlocc.hlo import ops
from hlocc.hlo.dtypes import BF16, F16, F32, F64
from hlocc.hlo.graph import Instruction
from hlocc.hlo.patterns import free_dimensions, splat_value
from hlocc.hlo.shapes import Dims, Shape
from hlocc.index import flat
from hlocc.index.expr import Expr
from hlocc.machine import Machine

LARGE = 1 << 23  # multiplications; fewer take about as long as a launch
NARROW = 16  # a product with a shorter side is bound by memory, so it gains more from fusing
MAX_ELEMENTS = (1 << 31) - 1  # the libraries count in ints


def library_call(product: Instruction, machine: Machine) -> Instruction:
    is_large = product.size * indexing.term_count(product) >= LARGE
    if (
        product.dtype not in (F32, F64)
        or not is_large
        or max(x.size for x in (product, *product.operands)) > MAX_ELEMENTS
    ):
        return product
    return (_gemm(product, machine) if product.opcode == "dot" else _convolution(product)) or product


def _may_use_tf32(product: Instruction) -> bool:
    algorithm = product.attributes.get("algorithm")
    is_allowed = algorithm == "dot_tf32_tf32_f32" if algorithm else "highest" not in product["operand_precision"]
    return product.dtype is F32 and is_allowed


def _call(problem: Gemm | Convolution, operands: Sequence[Instruction], shape: Shape) -> Instruction:
    target = "cublas" if isinstance(problem, Gemm) else "cudnn"
    attributes = {"custom_call_target": target, "problem": problem, "output_to_operand_aliasing": ()}
    return Instruction("custom-call", shape, operands, attributes)


def _gemm(dot: Instruction, machine: Machine) -> Instruction | None:
    factors = dot.operands
    narrow = [x.operands[0] for x in factors if x.opcode == "convert"]
    supported = (F16, BF16) if int(machine.cpu.removeprefix("sm_")) >= 80 else (F16,)
    if dot.dtype is F32 and any([x.dtype for x in narrow] == [dtype, dtype] for dtype in supported):
        factors = tuple(narrow)  # tensor cores multiply these exactly, and add in f32
    left = dot["lhs_batch_dims"], free_dimensions(dot, "lhs"), dot["lhs_contracting_dims"]
    right = dot["rhs_batch_dims"], dot["rhs_contracting_dims"], free_dimensions(dot, "rhs")
    batch, rows, terms = (math.prod(factors[0].dims[d] for d in group) for group in left)
    columns = dot.size // (batch * rows)
    if sorted((rows, columns, terms))[1] < NARROW or min(rows, columns, terms) < NARROW // 4:
        return None
    (x, x_matrix), (y, y_matrix) = _as_matrix(factors[0], left), _as_matrix(factors[1], right)
    types = x.dtype.name, dot.dtype.name
    problem = Gemm(batch, rows, columns, terms, x_matrix, y_matrix, *types, _may_use_tf32(dot) and x.dtype is F32)
    return _call(problem, (x, y), dot.shape)


def _as_matrix(factor: Instruction, groups: Sequence[Sequence[int]]) -> tuple[Instruction, Matrix]:
    """The array to pass for a factor. Groups of its dimensions make the batch, the rows and the columns."""
    sizes = [math.prod(factor.dims[d] for d in group) for group in groups]
    variables = [loop_variable(position, n) for position, n in enumerate(sizes)]
    at: dict[int, Expr] = {}
    for variable, group in zip(variables, groups, strict=True):
        at.update(zip(group, flat.unflatten(variable.expr, [factor.dims[d] for d in group]), strict=True))
    reads = [Read(factor, tuple(at[d] for d in range(factor.shape.rank)))]
    while reads[-1].array.opcode in ("transpose", "reshape"):
        reads += indexing.reads(*reads[-1])
    for array, index in reversed(reads):  # the fewer of these rearrangements are carried out, the better
        batch_step, row_step, column_step = (flat.flatten(index, array.dims).stride(v) for v in variables)
        if batch_step is not None and row_step and column_step and 1 in (row_step, column_step):
            return array, Matrix(row_step == 1, max(row_step, column_step), batch_step)
    return ops.transpose(factor, [d for group in groups for d in group]), Matrix(False, sizes[2], sizes[1] * sizes[2])


def _convolution(convolution: Instruction) -> Instruction | None:
    labels, windows, groups = convolution["dim_labels"], convolution["window"], convolution["feature_group_count"]
    image, kernel = convolution.operands
    if len(windows) not in (1, 2) or kernel.dims[labels.kernel_input_feature] == 1:
        return None  # a depthwise one is bound by memory
    image, padding = _without_padding(image, labels.input_spatial)
    strides, dilation = tuple(w.stride for w in windows), tuple(w.window_dilation for w in windows)
    orders = [
        (labels.input_batch, *labels.input_spatial, labels.input_feature),
        (labels.kernel_output_feature, *labels.kernel_spatial, labels.kernel_input_feature),
        (labels.output_batch, *labels.output_spatial, labels.output_feature),
    ]
    # A window that is larger than the result is the gradient of some filters, with batch and features swapped.
    is_gradient = math.prod(w.size for w in windows) > math.prod(convolution.dims[d] for d in labels.output_spatial)
    is_gradient &= groups == 1 and set(strides) == {1}
    if is_gradient:
        orders, strides, dilation = [(o[-1], *o[1:-1], o[0]) for o in orders], dilation, strides

    operands = [ops.transpose(x, order) for x, order in zip((image, kernel), orders, strict=False)]
    dims = tuple(convolution.dims[d] for d in orders[2])
    flat_dims = (1,) * (2 - len(windows))
    first, second, third = ((each[0], *flat_dims, *each[1:]) for each in (operands[0].dims, operands[1].dims, dims))
    shapes = (first, third, second) if is_gradient else (first, second, third)
    geometry = (0,) * len(flat_dims) + padding, flat_dims + strides, flat_dims + dilation
    problem = Convolution(*shapes, *geometry, groups, is_gradient, convolution.dtype.name, _may_use_tf32(convolution))
    return ops.transpose(
        _call(problem, operands, Shape(convolution.dtype, dims)), map(orders[2].index, range(len(dims)))
    )


def _without_padding(image: Instruction, spatial: Dims) -> tuple[Instruction, Dims]:
    """cuDNN pads with zeros by itself, if both sides have as many."""
    if image.opcode == "pad" and splat_value(image.operands[1]) == 0:
        widths = [
            (p.low, p.low, 0) if d in spatial and p.low > 0 else (0, 0, 0) for d, p in enumerate(image["padding"])
        ]
        if widths == list(image["padding"]):
            return image.operands[0], tuple(widths[d][0] for d in spatial)
    return image, (0,) * len(spatial)
