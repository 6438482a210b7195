"""Rules for convolutions that would otherwise multiply mostly by zeros."""

from __future__ import annotations

import math

from hlocc.hlo import ops
from hlocc.hlo.attributes import WindowDimension
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.passes.rewrite import RuleSet

MIN_PRODUCTS = 1 << 20  # below this the zeros cost less than the extra kernels take to compile
MAX_PHASES = 16

CONVOLUTIONS = RuleSet()


@CONVOLUTIONS.on("convolution")
def split_into_phases(convolution: Instruction) -> Instruction | None:
    """A transposed convolution spreads its input out with zeros. Every s-th output then meets every s-th tap alone,
    so each of those phases is a dense convolution, and the result interleaves them."""
    labels, windows, kernel = convolution["dim_labels"], convolution["window"], convolution.operands[1]
    spread = [k for k, w in enumerate(windows) if w.base_dilation > 1 and w.stride == w.window_dilation == 1]
    products = convolution.size * kernel.size // kernel.dims[labels.kernel_output_feature]
    if not spread or products < MIN_PRODUCTS or math.prod(w.base_dilation for w in windows) > MAX_PHASES:
        return None
    k = spread[0]
    d, step = labels.output_spatial[k], windows[k].base_dilation
    dims = list(convolution.dims)
    dims[d] = -(-dims[d] // step)
    phases = [_phase(convolution, k, phase, tuple(dims)) for phase in range(step)]
    woven = ops.concatenate([ops.reshape(phase, [*dims[: d + 1], 1, *dims[d + 1 :]]) for phase in phases], d + 1)
    dims[d] *= step
    return ops.slice_along(ops.reshape(woven, dims), d, 0, convolution.dims[d])


def _phase(convolution: Instruction, k: int, phase: int, dims: tuple[int, ...]) -> Instruction:
    """The outputs at `phase`, `phase + step` and so on along spatial dimension `k`."""
    (image, kernel), labels, windows = convolution.operands, convolution["dim_labels"], list(convolution["window"])
    window, step = windows[k], windows[k].base_dilation
    first_tap = (window.low - phase) % step
    taps = len(range(first_tap, window.size, step))
    low = (window.low - phase - first_tap) // step
    high = dims[labels.output_spatial[k]] + taps - 1 - low - image.dims[labels.input_spatial[k]]
    if not taps:
        return ops.full(convolution.dtype, dims, 0)
    windows[k] = WindowDimension(taps, low=low, high=high)
    operands = [image, ops.slice_along(kernel, labels.kernel_spatial[k], first_tap, window.size, step)]
    attributes = {**convolution.attributes, "window": tuple(windows)}
    return Instruction("convolution", Shape(convolution.dtype, dims), operands, attributes, convolution.origin)
