import ctypes
import gc
import sys
import weakref

import handwritten
import numpy as np
import pytest

from hlocc.errors import ArgumentError, Error, UnsupportedError
from hlocc.hlo.dtypes import DTYPES, F32, F64, S32, S64, TOKEN, U8
from hlocc.hlo.shapes import Layout, Shape, tuple_shape
from hlocc.llvm.target import machine_for
from hlocc.options import Options
from hlocc.runtime import arrays, symbols
from hlocc.runtime.library import library

MATRIX = Shape(F32, (2, 3))
X = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def address_seen(shape):
    return handwritten.build([shape], Shape(S64), "store ptr %a0, ptr %r0\nret i32 0")


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "argument",
    [X, np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], (2, 3)), unaligned(X), X.astype(">f4"), np.ma.array(X)],
)
def test_arrays_in_any_form(argument):
    result = handwritten.copy(MATRIX)(argument)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    np.testing.assert_array_equal(result, np.array(argument, np.float32), strict=True)


def test_aligned_dense_arrays_are_not_copied():
    executable, read_only = address_seen(MATRIX), X.view()
    read_only.flags.writeable = False
    assert executable(X) == executable(read_only) == executable(OnlyDLPack(X)) == arrays.address(X)
    assert executable(unaligned(X)) % 4 == 0


def test_every_element_type():
    shape = tuple_shape(Shape(dtype, (0,) if dtype is TOKEN else (3,)) for dtype in DTYPES.values())
    given = tuple(np.ones(leaf.dims, leaf.dtype.numpy) for leaf in shape.leaves())
    assert [(x.dtype, x.tobytes()) for x in handwritten.copy(shape)(given)] == [(x.dtype, x.tobytes()) for x in given]


@pytest.mark.parametrize("scalar", [2, 2.0, np.float32(2), np.array(2, np.float32)])
def test_scalars(scalar):
    np.testing.assert_array_equal(handwritten.copy(Shape(F32))(scalar), np.array(2, np.float32), strict=True)


def test_tuples_nest():
    shape = tuple_shape([tuple_shape([]), tuple_shape([Shape(S32), tuple_shape([Shape(F64)])]), Shape(S32)])
    assert handwritten.copy(shape)(((), (1, (2.5,)), 3)) == ((), (1, (2.5,)), 3)
    assert handwritten.copy(tuple_shape([]))(()) == ()


def test_layouts():
    shape = Shape(F32, (2, 3, 4), Layout((0, 2, 1)))
    values = np.arange(24, dtype=np.float32).reshape(shape.dims)
    result = handwritten.copy(shape)(values)
    np.testing.assert_array_equal(result, values)
    assert result.strides == (4, 32, 8)
    assert address_seen(shape)(result) == arrays.address(result)


@pytest.mark.parametrize("argument", [X.T, X.astype(np.int32), X.ravel(), X[:1], None, "text", (X,)])
def test_a_wrong_argument_names_its_parameter(argument):
    with pytest.raises(ArgumentError, match=r"parameter 0 \(x\)"):
        handwritten.copy(MATRIX)(argument)


def test_a_wrong_count():
    with pytest.raises(ArgumentError, match="expected 1 argument"):
        handwritten.copy(MATRIX)(X, X)


def test_results_are_aligned_and_outlive_later_calls_and_the_executable():
    for size in 1, 65, 20_000, 3_000_000:
        executable = handwritten.copy(Shape(U8, (size,)))
        views = [executable(np.full(size, n, np.uint8))[:] for n in range(4)]
        del executable
        assert all((view == n).all() and arrays.address(view) % 64 == 0 for n, view in enumerate(views))


def test_memory_is_reused_within_a_limit(monkeypatch):
    executable, x = handwritten.copy(Shape(U8, (100_000,))), np.zeros(100_000, np.uint8)
    addresses = {arrays.address(executable(x)) for _ in range(3)}
    assert len(addresses) == 1
    monkeypatch.setattr(library().idle_limit, "value", 500_000)
    results = [executable(x) for _ in range(20)]
    while results:
        results.pop()
        assert library().idle_bytes.value <= 500_000


def test_calls_leak_no_references():
    executable, x = handwritten.add_in_place(), np.zeros(4, np.float32)
    before = sys.getrefcount(x), sys.getrefcount(x.dtype)
    for _ in range(100):
        executable(x, x)
        executable(x, x.copy(), donate=(0,))
    after = sys.getrefcount(x), sys.getrefcount(x.dtype)
    assert after == before


@pytest.mark.parametrize(("result", "arena_bytes"), [(Shape(F32, (1 << 40, 1 << 40)), 0), (MATRIX, 1 << 58)])
def test_lack_of_memory_is_an_error(result, arena_bytes):
    with pytest.raises(Error, match="out of memory"):
        handwritten.build([], result, "ret i32 0", arena_bytes=arena_bytes)()


def test_only_donated_arguments_change():
    executable, x, y = handwritten.add_in_place(), np.ones(4, np.float32), np.full(4, 2, np.float32)
    assert (executable(x, y) == 3).all()
    assert (executable(x, y, donate=(1,)) == 3).all()
    assert (x == 1).all()
    assert executable(x, y, donate=(0,)) is x
    assert (x == 3).all()


def test_a_donation_that_overlaps_or_is_read_only_is_copied():
    executable, memory = handwritten.add_in_place(), np.ones(6, np.float32)
    assert (executable(memory[:4], memory[2:], donate=(0,)) == 2).all()
    memory.flags.writeable = False
    assert (executable(memory[:4], np.ones(4, np.float32), donate=(0,)) == 2).all()
    assert (memory == 1).all()


@pytest.mark.parametrize("donate", [(2,), 1, "x", 0])
def test_bad_donations(donate):
    with pytest.raises(ArgumentError, match="donate takes"):
        handwritten.add_in_place()(*[np.ones(4, np.float32)] * 2, donate=donate)


def test_constants_and_arena():
    body = """
      %x = load <16 x i32>, ptr %constants, align 64
      store volatile <16 x i32> %x, ptr %arena, align 64
      %y = load volatile <16 x i32>, ptr %arena, align 64
      store <16 x i32> %y, ptr %r0, align 64
      ret i32 0"""
    values = np.arange(16, dtype=np.int32)
    executable = handwritten.build([], Shape(S32, (16,)), body, constants=values.tobytes(), arena_bytes=64)
    np.testing.assert_array_equal(executable(), values)


def test_a_custom_call_status_becomes_an_error():
    symbols.register_custom_call("test_abs", ctypes.CDLL(None).abs)
    symbol = "hlocc_target_test_abs"
    body = f"%x = load i32, ptr %a0\nstore i32 5, ptr %r0\n%status = call i32 @{symbol}(i32 %x)\nret i32 %status"
    executable = handwritten.build([Shape(S32)], Shape(S32), body, f"declare i32 @{symbol}(i32)", imports=(symbol,))
    assert executable(0) == 5
    with pytest.raises(Error, match="'test_abs' failed with status 7"):
        executable(-7)
    with pytest.raises(UnsupportedError, match="did you mean test_abs"):
        handwritten.copy(MATRIX, imports=(symbol[:-1],))


def test_refusals_come_at_the_call():
    foreign = "aarch64" if machine_for(Options()).triple.startswith("x86") else "x86_64"
    for keywords in {"refusal": f"not {foreign}"}, {"options": Options(triple=f"{foreign}-unknown-linux-gnu")}:
        executable = handwritten.copy(MATRIX, **keywords)
        with pytest.raises(UnsupportedError, match=foreign):
            executable(X)


def test_run_into_uses_the_callers_memory():
    blocks = []

    def allocate(count):
        blocks.append(arrays.aligned_bytes(count))
        return blocks[-1]

    counts, scratches = np.empty((2, 50), np.int64)
    handwritten.count_tasks(50, 3, threads=2).run_into([], [counts, scratches], allocate)
    assert (counts == 3).all()
    assert set(scratches) <= {arrays.address(block) for block in blocks}

    x, result = np.ones(4, np.float32), np.empty(16, np.uint8)
    handwritten.add_in_place().run_into([x, x], [result], allocate)
    assert (result.view(np.float32) == 2).all()
    with pytest.raises(ArgumentError, match=r"\[16\] bytes"):
        handwritten.add_in_place().run_into([x, x], [result[:8]], allocate)


def test_code_is_unloaded_without_the_garbage_collector():
    gc.disable()
    try:
        executable = handwritten.copy(MATRIX)
        program, call = weakref.ref(executable._program), executable.__call__
        del executable
        np.testing.assert_array_equal(call(X), X)
        del call
        assert program() is None
    finally:
        gc.enable()
