"""Calls of cuBLAS and cuDNN. All set-up is done ahead, so that a call can be captured in a graph."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_double, c_float, c_int, c_longlong, c_size_t, c_void_p, pointer
from typing import Any

from hlocc.errors import install_hint
from hlocc.gpu.launches import Convolution, Gemm
from hlocc.llvm.template import structure
from hlocc.runtime.cuda.device import Device, DeviceError

Call = Callable[[int, int, int], None]  # on the addresses of two operands and a result

CUBLAS_WORKSPACE_BYTES = 1 << 25
CUDNN_WORKSPACE_BYTES = 1 << 28

# From library_types.h and cublas_api.h
CUBLAS_TYPES = {"f32": 0, "f64": 1, "f16": 2, "bf16": 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
GEMM_DEFAULT = -1

# From cudnn_graph.h and cudnn_cnn.h
CUDNN_TYPES = {"f32": 0, "f64": 1}
TENSOR_NHWC = CROSS_CORRELATION = DETERMINISTIC = 1
DEFAULT_MATH, FMA_MATH = 0, 3  # the first allows tf32
Performance = structure(
    "Performance", algorithm=c_int, status=c_int, time=c_float, memory=c_size_t, determinism=c_int, unread=c_int * 4
)


def load_library(name: str) -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)


def prepare(device: Device, problem: Gemm | Convolution) -> Call:
    name, kind = ("cublas", _Blas) if isinstance(problem, Gemm) else ("cudnn", _Dnn)
    if name not in device.libraries:
        device.libraries[name] = kind(name, device)
    call: Call = device.libraries[name].prepare(problem)
    return call


class _Library:
    """Python's ints go as C's; every other argument is wrapped in its ctypes type."""

    def __init__(self, name: str, device: Device) -> None:
        try:
            self.name, self.functions, self.device = name, load_library(name), device
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"cannot load {name}: {error}", hint=install_hint("cuda")) from None

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.functions, self.name + function)(*arguments):
            raise DeviceError(f"{self.name}{function} failed with status {status}")

    def create(self, function: str) -> c_void_p:
        self.call(function, pointer(made := c_void_p()))
        return made


def _one_and_zero(type: str) -> list[Any]:
    return [pointer((c_double if type == "f64" else c_float)(value)) for value in (1, 0)]


class _Blas(_Library):
    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name, device)
        self.handle, self.workspace = self.create("Create_v2"), device.allocate(CUBLAS_WORKSPACE_BYTES)
        self.call("SetStream_v2", self.handle, c_void_p(int(device.stream)))
        # Left to itself it would allocate inside a graph, which the body of a loop may not do.
        self.call("SetWorkspace_v2", self.handle, c_void_p(self.workspace.address), c_size_t(CUBLAS_WORKSPACE_BYTES))

    def prepare(self, gemm: Gemm) -> Call:
        """cuBLAS reads a row-major matrix as its transpose, so it is asked for right times left."""
        (one, zero), factor, result = _one_and_zero(gemm.result_type), gemm.factor_type, gemm.result_type
        compute = COMPUTE_64F if result == "f64" else COMPUTE_32F_FAST_TF32 if gemm.may_use_tf32 else COMPUTE_32F
        left, right = ((CUBLAS_TYPES[factor], x.step, c_longlong(x.batch_step)) for x in (gemm.left, gemm.right))
        sizes = int(gemm.right.is_transposed), int(gemm.left.is_transposed), gemm.columns, gemm.rows, gemm.terms
        last = CUBLAS_TYPES[result], gemm.columns, c_longlong(gemm.rows * gemm.columns), gemm.batch, compute

        def call(x: int, y: int, product: int) -> None:
            matrices = c_void_p(y), *right, c_void_p(x), *left, zero, c_void_p(product)
            self.call("GemmStridedBatchedEx", self.handle, *sizes, one, *matrices, *last, GEMM_DEFAULT)

        return call


class _Dnn(_Library):
    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name, device)
        self.handle, self.workspace = self.create("Create"), device.allocate(CUDNN_WORKSPACE_BYTES)
        self.call("SetStream", self.handle, c_void_p(int(device.stream)))
        self._prepared: dict[Convolution, Call] = {}

    def prepare(self, problem: Convolution) -> Call:
        if problem not in self._prepared:
            self._prepared[problem] = self._prepare(problem)
        return self._prepared[problem]

    def _prepare(self, problem: Convolution) -> Call:
        type = CUDNN_TYPES[problem.type]

        def descriptor(kind: str, dims: tuple[int, ...], *formats: int) -> c_void_p:
            made, (first, height, width, features) = self.create(f"Create{kind}Descriptor"), dims
            self.call(f"Set{kind}4dDescriptor", made, *formats, first, features, height, width)
            return made

        image, result = (descriptor("Tensor", dims, TENSOR_NHWC, type) for dims in (problem.image, problem.result))
        filters = descriptor("Filter", problem.filters, type, TENSOR_NHWC)
        window, geometry = (
            self.create("CreateConvolutionDescriptor"),
            problem.padding + problem.strides + problem.dilation,
        )
        self.call("SetConvolution2dDescriptor", window, *geometry, CROSS_CORRELATION, type)
        self.call("SetConvolutionGroupCount", window, problem.groups)
        self.call("SetConvolutionMathType", window, DEFAULT_MATH if problem.may_use_tf32 else FMA_MATH)

        name = "ConvolutionBackwardFilter" if problem.is_filter_gradient else "ConvolutionForward"
        second, third = (result, filters) if problem.is_filter_gradient else (filters, result)
        algorithm, (one, zero) = self._algorithm(name, image, second, window, third), _one_and_zero(problem.type)
        method = window, algorithm, c_void_p(self.workspace.address), c_size_t(CUDNN_WORKSPACE_BYTES)

        def call(x: int, y: int, z: int) -> None:
            self.call(
                name, self.handle, one, image, c_void_p(x), second, c_void_p(y), *method, zero, third, c_void_p(z)
            )

        return call

    def _algorithm(self, name: str, *descriptors: c_void_p) -> int:
        """The one that cuDNN expects to be fastest, of those that repeat their results and fit the workspace."""
        ranking, count, size = (Performance * 16)(), c_int(), c_size_t()
        self.call(f"Get{name}Algorithm_v7", self.handle, *descriptors, len(ranking), pointer(count), ranking)
        measure = getattr(self.functions, f"cudnnGet{name}WorkspaceSize")
        for each in ranking[: count.value]:
            is_usable = not each.status and not measure(self.handle, *descriptors, each.algorithm, pointer(size))
            if is_usable and each.determinism == DETERMINISTIC and size.value <= CUDNN_WORKSPACE_BYTES:
                return int(each.algorithm)
        raise DeviceError(
            "cuDNN has no repeatable algorithm for a convolution", hint='schedule="plain" does without it'
        )
