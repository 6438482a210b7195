"""Limits on input, far above real use. Within them, no stage runs out of stack or overflows a 64-bit index."""

from __future__ import annotations

import math

from hlocc.errors import Span, UnsupportedError
from hlocc.hlo.shapes import Dims, Shape

MAX_SOURCE_BYTES = 1 << 31
MAX_RANK = 64  # NumPy's own limit
MAX_ELEMENTS = 1 << 56  # in one array, counting an empty dimension as 1
MAX_DYNAMIC_ELEMENTS = (1 << 31) - 1  # in one with a dynamic dimension, since HLO counts those in s32
MAX_TUPLE_DEPTH = 64
MAX_TUPLE_ELEMENTS = 1 << 17  # at all depths together
MAX_CALL_DEPTH = 100
MAX_INSTRUCTIONS = 1 << 22  # with every call inlined
MAX_FFT_LENGTH = 1 << 27  # along one dimension, whose tables of sines are made while compiling


def check_array_limits(dims: Dims, dynamic: Dims, at: Span | None) -> None:
    if len(dims) > MAX_RANK:
        raise UnsupportedError(f"this shape has more than {MAX_RANK} dimensions", at)
    most = MAX_DYNAMIC_ELEMENTS if dynamic else MAX_ELEMENTS
    if math.prod(filter(None, dims)) > most:
        raise UnsupportedError(f"this {'dynamic ' if dynamic else ''}shape has more than {most:,} elements", at)


def check_limits(shape: Shape, at: Span | None) -> None:
    """For shapes that are inferred, and so may be far larger than the text that implies them."""
    level, count = [shape], 0
    for _ in range(MAX_TUPLE_DEPTH + 1):
        for part in level:
            check_array_limits(part.dims, part.dynamic, at)
            if (count := count + len(part.elements)) > MAX_TUPLE_ELEMENTS:
                raise UnsupportedError(f"this tuple has more than {MAX_TUPLE_ELEMENTS:,} elements", at)
        if not (level := [element for part in level for element in part.elements]):
            return
    raise UnsupportedError(f"tuples nest more than {MAX_TUPLE_DEPTH} deep", at)
