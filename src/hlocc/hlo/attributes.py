"""The values of attributes that are more than a number, a word or a tuple of numbers. All are hashable."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

from hlocc.hlo.shapes import Dims

Array = NDArray[Any]


class Literal:
    """A constant's data. Literals are equal when their bits are."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: Array) -> None:
        self.array = array
        self._hash = hash((array.shape, array.flat[:64].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Literal):
            return NotImplemented
        a, b = self.array, other.array
        return a is b or (a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes())


class Range(NamedTuple):
    """One dimension of `slice=`."""

    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    """One dimension of `padding=`. Low and high may be negative."""

    low: int
    high: int
    interior: int = 0


class WindowDimension(NamedTuple):
    """One dimension of `window=`."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1  # lhs_dilate
    window_dilation: int = 1  # rhs_dilate
    reversed: bool = False  # rhs_reversal


class ConvolutionLabels(NamedTuple):
    """`dim_labels=`: which dimension of each array plays which part."""

    input_batch: int
    input_feature: int
    input_spatial: Dims
    kernel_input_feature: int
    kernel_output_feature: int
    kernel_spatial: Dims
    output_batch: int
    output_feature: int
    output_spatial: Dims
