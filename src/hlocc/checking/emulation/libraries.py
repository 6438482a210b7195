"""Stand-ins for the functions of cuBLAS and cuDNN that hlocc calls, written in NumPy from NVIDIA's definitions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hlocc.checking.emulation.driver import Driver
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import BF16, F16, F32, F64, DType
from hlocc.hlo.shapes import Shape
from hlocc.runtime.arrays import view

_CUDA_TYPES = {0: F32, 1: F64, 2: F16, 14: BF16}
_NOT_SUPPORTED = 15


def _matrices(pointer: Any, type: int, leading: int, step: Any, batch: int, rows: int, columns: int) -> Array:
    """Column-major, as in all of BLAS."""
    dtype = _CUDA_TYPES[type]
    assert leading >= rows, "a leading dimension is too short"
    return view(
        pointer.value, Shape(dtype, (batch, rows, columns)), [n * dtype.bytes for n in (step.value, 1, leading)]
    )


class Libraries:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._stream = driver, 0
        self._settings: list[dict[str, Sequence[Any]]] = [{}]  # of each handle and descriptor

    def __getattr__(self, name: str) -> Callable[..., int]:
        """Functions that create or set something only have it noted."""

        def note(first: Any, *arguments: Any) -> int:
            if "Create" in name:
                first.contents.value = len(self._settings)
                self._settings.append({})
            elif "SetStream" in name:
                self._stream = arguments[0].value
            elif name.endswith("Algorithm_v7"):  # the best is not repeatable
                count, ranking = arguments[-2:]
                count.contents.value, ranking[1].algorithm, ranking[1].determinism = 2, 1, 1
            elif not name.endswith("WorkspaceSize"):
                self._settings[first.value][name.removeprefix("cudnnSet")] = arguments
            return 0

        return note

    def cublasGemmStridedBatchedEx(self, handle: Any, *arguments: Any) -> int:
        flips, (m, n, k, alpha), beta, (batch, compute, _) = (
            arguments[:2],
            arguments[2:6],
            arguments[14],
            arguments[19:],
        )
        if (compute == 70) != (arguments[16] == 1) or arguments[7] != arguments[11] or (compute == 77 and arguments[7]):
            return _NOT_SUPPORTED
        a, b = (
            _matrices(*given, batch, *dims[::-1]).swapaxes(1, 2) if flip else _matrices(*given, batch, *dims)  # type: ignore[call-arg]
            for given, dims, flip in zip((arguments[6:10], arguments[10:14]), ((m, k), (k, n)), flips, strict=True)
        )
        c = _matrices(*arguments[15:19], batch, m, n)  # type: ignore[call-arg]
        assert (alpha.contents.value, beta.contents.value) == (1, 0)
        self._driver.enqueue(self._stream, lambda: np.copyto(c, a.astype(float) @ b.astype(float), "same_kind"))
        return 0

    def _array(self, descriptor: Any, pointer: Any) -> Array:
        """With features last."""
        ((function, (first, second, n, c, h, w)),) = self._settings[descriptor.value].items()
        order, type = (first, second) if function.startswith("Tensor") else (second, first)
        dtype: DType = (F32, F64)[type]
        assert order == 1
        return view(pointer.value, Shape(dtype, (n, h, w, c)))

    def _convolve(self, is_gradient: bool, handle: Any, alpha: Any, *arguments: Any) -> int:
        x, second, third = (self._array(*arguments[k : k + 2]) for k in (0, 2, 9))
        (w, y), settings = (third, second) if is_gradient else (second, third), self._settings[arguments[4].value]
        top, left, down, across, tall, wide, mode, _ = settings["Convolution2dDescriptor"]
        (groups,), (_, height, width, _) = settings["ConvolutionGroupCount"], y.shape
        spans = x.shape[1] + 2 * top - (w.shape[1] - 1) * tall - 1, x.shape[2] + 2 * left - (w.shape[2] - 1) * wide - 1
        if (spans[0] // down + 1, spans[1] // across + 1, mode, arguments[5]) != (height, width, 1, 1):
            return _NOT_SUPPORTED

        def run() -> None:
            padded, total = np.pad(x.astype(float), [(0, 0), (top, top), (left, left), (0, 0)]), np.zeros(third.shape)
            for r, s in itertools.product(range(w.shape[1]), range(w.shape[2])):
                taps = padded[:, r * tall :: down, s * wide :: across][:, :height, :width]
                if is_gradient:
                    total[:, r, s] = np.tensordot(y, taps, ((0, 1, 2), (0, 1, 2)))
                else:
                    pairs = zip(np.split(taps, groups, 3), np.split(w[:, r, s], groups), strict=True)
                    total += np.concatenate([part @ weights.T for part, weights in pairs], 3)
            third[...] = total

        self._driver.enqueue(self._stream, run)
        return 0

    @property
    def cudnnConvolutionForward(self) -> Callable[..., int]:
        return partial(self._convolve, False)

    @property
    def cudnnConvolutionBackwardFilter(self) -> Callable[..., int]:
        return partial(self._convolve, True)
