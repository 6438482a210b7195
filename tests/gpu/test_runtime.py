"""The runtime, against the stand-in for NVIDIA's driver."""

import ctypes
import gc
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as real_driver
from emulating import hlo_of, normal

import hlocc
from hlocc.checking.emulation import emulated_gpu, fibers
from hlocc.errors import ArgumentError, OptionError, OutOfMemoryError, UnsupportedError
from hlocc.gpu.block import barrier, register
from hlocc.gpu.launches import THREADS
from hlocc.kernel.builder import Builder
from hlocc.llvm.lower import lower
from hlocc.llvm.nvptx import gpu_machine
from hlocc.runtime.cuda import device, dlpack, libraries
from hlocc.runtime.cuda.arrays import to_device
from hlocc.runtime.cuda.device import DeviceError

DOUBLE = "e { x = f32[3,400] parameter(0) ROOT y = f32[3,400] add(x, x) }"
UPDATE = """HloModule m, input_output_alias={ {}: (0, {}) }
e { x = f32[3,400] parameter(0) ROOT y = f32[3,400] add(x, x) }"""
X = normal(3, 400)


def _has_driver():
    try:
        real_driver.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


without_a_driver = pytest.mark.skipif(_has_driver(), reason="is about machines without NVIDIA's driver")


@pytest.fixture
def gpu():
    with emulated_gpu() as driver:
        yield driver


def count(gpu, name):
    return sum(called == name for called, _ in gpu.calls)


def varied_program():
    """It has kernels, copies, a cooperative kernel, both conditional nodes and a library call."""
    import jax.numpy as jnp
    from jax import lax

    def program(x, n):
        y = lax.fori_loop(0, n, lambda _, y: jnp.tanh(y @ x), x)
        y = lax.cond(n > 1, lambda: y @ x, lambda: y)
        return lax.fori_loop(0, n, lambda _, y: y / y.max(), y), x

    arguments = normal(210, 210) / 15, np.int32(2)
    return hlo_of(program, *arguments), arguments


class Foreign:
    """Another library's array, which a stream of its own fills in late and which is wiped once it is let go."""

    def __init__(self, gpu, values, view=lambda memory: memory):
        self.gpu, self.values, self.view = gpu, values, view

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream):
        class Memory(np.ndarray):
            def __del__(self):
                if self.base is None:
                    self.fill(-1)

        memory = Memory(self.values.shape, self.values.dtype)
        self.gpu.enqueue(
            stream, lambda start=memory.ctypes.data: ctypes.memmove(start, self.values.ctypes.data, self.values.nbytes)
        )
        capsule = self.view(memory).__dlpack__()
        dlpack.tensor_in(capsule).device_type = dlpack.CUDA
        return capsule


def test_results_stay_on_the_device_between_calls(gpu):
    double = hlocc.compile(DOUBLE, "cuda")
    result = double(double(X))
    assert (count(gpu, "cuMemcpyHtoDAsync"), count(gpu, "cuMemcpyDtoHAsync")) == (1, 0)
    assert result.block_until_ready() is result and (result.shape, result.dtype) == (X.shape, X.dtype)
    np.testing.assert_array_equal(result, 4 * X)


def test_the_pool_reuses_memory_but_never_a_live_result(gpu):
    double = hlocc.compile(DOUBLE, "cuda")
    first, argument = double(X), to_device(-X)
    double(argument)
    before = count(gpu, "cuMemAlloc")
    for _ in range(5):
        double(argument)
    assert count(gpu, "cuMemAlloc") == before
    np.testing.assert_array_equal(first, 2 * X)


def test_a_graph_is_built_once_and_loops_never_wait_for_the_host(gpu):
    text, arguments = varied_program()
    executable, on_device = hlocc.compile(text, "cuda"), to_device(arguments)
    for _ in range(4):
        executable(*on_device)
    gpu.calls.clear()
    result = executable(*on_device)
    assert {name for name, _ in gpu.calls} == {"cuCtxPushCurrent", "cuGraphLaunch", "cuCtxPopCurrent"}
    np.testing.assert_allclose(result[0], hlocc.evaluate(text, *arguments)[0], atol=1e-5)


def test_foreign_arrays_are_read_in_place_in_order_and_kept_alive(gpu):
    result = hlocc.compile(DOUBLE, "cuda")(Foreign(gpu, X))
    gc.collect()
    assert not count(gpu, "cuMemcpyHtoDAsync") and not count(gpu, "cuMemcpyDtoDAsync")
    np.testing.assert_array_equal(result, 2 * X)


@pytest.mark.parametrize(
    "values, view",
    [
        (normal(400, 3), np.transpose),
        (normal(1201), lambda x: x[1:].reshape(3, 400)),
        (normal(3, 800), lambda x: x[::-1, ::2]),
    ],
)
def test_foreign_arrays_may_be_strided_or_unaligned(gpu, values, view):
    np.testing.assert_array_equal(hlocc.compile(DOUBLE, "cuda")(Foreign(gpu, values, view)), 2 * view(values))


def test_a_consumer_waits_for_the_result_and_keeps_its_memory(gpu):
    double, seen = hlocc.compile(DOUBLE, "cuda"), np.empty_like(X)
    capsule = double(X).__dlpack__(stream=None)
    address, shape, strides = dlpack.read(capsule)
    assert (str(shape), strides, dlpack.tensor_in(capsule).device_type) == ("f32[3,400]", [1600, 4], dlpack.CUDA)
    gpu.enqueue(1, lambda: ctypes.memmove(seen.ctypes.data, address, seen.nbytes))
    del capsule
    for _ in range(3):
        double(-X).block_until_ready()
    gpu.objects[1].run_until(float("inf"))
    np.testing.assert_array_equal(seen, 2 * X)


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.bfloat16, np.complex128, np.int16, ml_dtypes.float8_e4m3fn])
def test_dlpack_keeps_the_type(gpu, dtype):
    assert dlpack.read(to_device(np.zeros((2, 3), dtype)).__dlpack__())[1].dtype.numpy == dtype


def test_an_argument_is_overwritten_only_if_donated(gpu):
    update, argument = hlocc.compile(UPDATE, "cuda"), to_device(X)
    np.testing.assert_array_equal(update(argument), 2 * X)
    result = update(argument, donate=[0])
    assert result.address == argument.address
    np.testing.assert_array_equal(result, 2 * X)


def test_wrong_arguments_are_named(gpu):
    double = hlocc.compile(DOUBLE, "cuda")
    with pytest.raises(ArgumentError, match=r"parameter 0 \(x\) expects f32\[3,400\], got f32\[400,3\]"):
        double(to_device(X.T))
    with pytest.raises(ArgumentError, match="expected 1 argument"):
        double()


def test_tuples_may_mix_host_and_device_arrays(gpu):
    text = """e { t = (f32[3,400], f32[3,400]{0,1}) parameter(0) x = f32[3,400] get-tuple-element(t), index=0
        y = f32[3,400]{0,1} get-tuple-element(t), index=1 ROOT z = f32[3,400] subtract(x, y) }"""
    subtract = hlocc.compile(text, "cuda")
    for pair in [(to_device(X), -X), [X, to_device(-X)]]:
        np.testing.assert_array_equal(subtract(pair), 2 * X)


def test_calls_from_several_threads(gpu):
    double, results = hlocc.compile(DOUBLE, "cuda"), {}
    threads = [threading.Thread(target=lambda k=k: results.update({k: double(X + k)})) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(4):
        np.testing.assert_array_equal(results[k], 2 * (X + k))


def test_no_memory_is_an_error_and_the_pool_gives_back_what_it_holds(gpu):
    gpu.capacity = 1 << 20
    with pytest.raises(OutOfMemoryError, match="no room for 4,000,000 more bytes"):
        hlocc.compile("e { ROOT x = s32[1000000] iota(), iota_dimension=0 }", "cuda")()
    for size in (200_000, 210_000):
        counted = hlocc.compile(f"e {{ ROOT x = s32[{size}] iota(), iota_dimension=0 }}", "cuda")
        np.testing.assert_array_equal(counted(), np.arange(size))


@pytest.mark.parametrize(
    "function", ["cuModuleLoadData", "cuLaunchKernel", "cuGraphAddNode", "cuGraphInstantiate", "cuGraphLaunch"]
)
def test_a_failure_is_an_error_and_the_next_call_works(gpu, function):
    text, arguments = varied_program()
    executable = hlocc.compile(text, "cuda")
    gpu.failures[function] = "LAUNCH_OUT_OF_RESOURCES"
    with pytest.raises(DeviceError, match=f"{function} failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        executable(*arguments)
    np.testing.assert_allclose(executable(*arguments)[0], hlocc.evaluate(text, *arguments)[0], atol=1e-5)


def test_a_dropped_program_is_unloaded(gpu):
    result = hlocc.compile(DOUBLE, "cuda")(X)
    gc.collect()
    np.testing.assert_array_equal(result, 2 * X)
    assert count(gpu, "cuModuleUnload") == 1


@without_a_driver
def test_every_call_fits_the_real_bindings(gpu):
    """They convert their arguments first, and only then find that there is no driver."""
    text, arguments = varied_program()
    hlocc.compile(text, "cuda")(*arguments)[0].__dlpack__(stream=1)
    np.asarray(hlocc.compile(DOUBLE, "cuda")(Foreign(gpu, X)))
    gc.collect()
    with device.current().entered():
        device.current().trim()
    implemented = {f"cu{name[1:]}" for name in dir(gpu) if name[0] == "_" and name[1].isupper()}
    assert {name for name, _ in gpu.calls} == implemented
    for name, given in gpu.calls:
        with pytest.raises(RuntimeError, match="driver"):
            getattr(real_driver, name)(*given)


@without_a_driver
def test_without_a_driver_a_program_compiles_and_says_why_it_cannot_run():
    for _ in range(2):  # the second comes from the cache
        executable = hlocc.compile(DOUBLE, "cuda")
        assert ".target sm_70" in executable.assembly and "fusion(" in executable.hlo and executable.kernel_ir
        with pytest.raises(DeviceError, match="cannot load NVIDIA's driver"):
            executable(X)


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match="needs the cuda extra"):
        device.current.__wrapped__()


def test_a_missing_library_is_named(gpu, monkeypatch):
    monkeypatch.setattr(libraries, "load_library", lambda name: ctypes.CDLL("libabsent.so"))
    text, arguments = varied_program()
    with pytest.raises(DeviceError, match="cannot load cublas"):
        hlocc.compile(text, "cuda")(*arguments)


def test_what_only_the_cpu_has_is_refused():
    with pytest.raises(OptionError, match="option cpu is for the cpu target"):
        hlocc.compile(DOUBLE, "cuda", cpu="x86-64")
    with pytest.raises(UnsupportedError, match="'mine' cannot run on a GPU"):
        hlocc.compile('e { ROOT x = f32[] custom-call(), custom_call_target="mine" }', "cuda")


def test_jit(gpu):
    scale = hlocc.jit(lambda tree, k: {"y": tree["x"] * k + tree["b"]}, target="cuda", static_argnums=1)
    once = scale({"x": X, "b": 1.0}, 2)["y"]
    np.testing.assert_array_equal(scale({"x": once, "b": 0.0}, 4)["y"], (X * 2 + 1) * 4)


def test_the_emulator_notices_a_barrier_that_some_threads_skip():
    b = Builder("skips", gpu_machine(70))
    b.function.threads = THREADS
    with b.when(b.compare("ne", register(b, "tid.x"), 7)):
        barrier(b)
    kernel = fibers.load(fibers.translate(lower([b.function], b.machine)))["skips"]
    assert not fibers.launch(kernel, [], 1, is_cooperative=False)
