"""The launch plan: what the runtime puts in a stream or a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.hlo.shapes import Dims
from hlocc.memory.assignment import Home

THREADS = 256  # in every block, so that any kernel's work can be a part of a persistent one


class Slot(NamedTuple):
    """A buffer. `place` is the number of an argument or result, or an offset among the constants or in the arena."""

    home: Home
    place: int
    bytes: int

    def overlaps(self, other: Slot) -> bool:
        if self.home is not other.home or self.home is not Home.ARENA:
            return self == other
        return self.place < other.place + other.bytes and other.place < self.place + self.bytes


class Launch(NamedTuple):
    """A kernel, which takes the addresses of `slots` and then `numbers`."""

    kernel: str
    blocks: int
    slots: tuple[Slot, ...]
    numbers: tuple[int, ...] = ()
    is_cooperative: bool = False  # its blocks wait for each other, so only as many are launched as can run at once


class Copy(NamedTuple):
    source: Slot
    target: Slot


class Matrix(NamedTuple):
    """How one factor of a product lies in memory. Steps are in elements."""

    is_transposed: bool  # its rows are neighbours in memory, not its columns
    step: int  # to the next row or, if it is transposed, to the next column
    batch_step: int


class Gemm(NamedTuple):
    """A batch of products of a `rows` by `terms` matrix and a `terms` by `columns` one. The result is dense."""

    batch: int
    rows: int
    columns: int
    terms: int
    left: Matrix
    right: Matrix
    factor_type: str
    result_type: str
    may_use_tf32: bool


class Convolution(NamedTuple):
    """In two dimensions, with features last. The gradient takes `image` and `result`, and gives `filters`."""

    image: Dims  # batch, height, width, features
    filters: Dims  # output features, height, width, input features of a group
    result: Dims
    padding: Dims
    strides: Dims
    dilation: Dims
    groups: int
    is_filter_gradient: bool
    type: str
    may_use_tf32: bool


class LibraryCall(NamedTuple):
    problem: Gemm | Convolution
    slots: tuple[Slot, ...]  # two operands and the result


class Loop(NamedTuple):
    """`setter` takes a graph's handle as its number, and passes on to it what `test` has found."""

    test: Sequence[Step]
    setter: Launch
    body: Sequence[Step]


class Branch(NamedTuple):
    """`setter` passes on the number of the arm to run."""

    setter: Launch
    arms: Sequence[Sequence[Step]]


Step = Launch | Copy | LibraryCall | Loop | Branch
