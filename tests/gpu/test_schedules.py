"""Each GPU schedule, at sizes that take several blocks and end in ragged tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulating import check, for_gpu, hlo_of, integers, normal, steps_of
from jax import lax

from hlocc.gpu.launches import Convolution, Gemm, Launch, LibraryCall


def launches(compilation):
    return [step for step in steps_of(compilation) if isinstance(step, Launch)]


def problems(compilation):
    return [step.problem for step in steps_of(compilation) if isinstance(step, LibraryCall)]


def test_elementwise_loads_are_wide_and_read_only():
    ptx = check(lambda x, b: jnp.tanh(x + b), normal(37, 100), normal(100)).assembly
    assert ptx.count("ld.global.nc.v4.b32") == 2 and "st.global.v4.b32" in ptx


def test_indices_are_wide_only_where_they_must_be():
    def kernel(size):
        return for_gpu(f"e {{ x = f32[{size}] parameter(0) ROOT y = f32[{size}] negate(x) }}")

    assert "mul i32" in kernel(1 << 30).llvm_ir and "mul i64" not in kernel(1 << 30).llvm_ir
    assert "mul i64" in kernel(1 << 32).llvm_ir and "mul i32" not in kernel(1 << 32).llvm_ir
    assert launches(kernel(1 << 43))[0].blocks == (1 << 31) - 1


@pytest.mark.parametrize("dims", [(70, 1000), (1001, 3), (33, 37), (2, 70001), (300_000,), (5, 6, 132)])
def test_row_sums(dims):
    check(lambda x: x.sum(-1), normal(*dims))


@pytest.mark.parametrize("dims", [(3001, 200), (70, 1001), (5, 9000), (40000, 3), (2200, 516)])
def test_column_sums(dims):
    check(lambda x: (x.sum(0), (x * x).max(0)), normal(*dims))


@pytest.mark.parametrize("dtype", [np.float64, np.int8, np.float16, np.bool_, np.int64])
def test_shuffles_carry_every_width(dtype):
    x = integers(-1, 2, 9, 2051).astype(dtype)
    assert "shfl.sync.bfly" in check(lambda x: (x.max(1), x.min()), x).llvm_ir


def test_long_sums_are_blocked():
    assert "%sum." in for_gpu(hlo_of(lambda x: x.sum(1), jax.ShapeDtypeStruct((200, 1 << 20), "f4"))).llvm_ir


def test_a_reduction_with_any_combiner_keeps_its_order():
    text = """
    fold { a = s32[] parameter(0) b = s32[] parameter(1) c = s32[] add(a, a) ROOT d = s32[] subtract(b, c) }
    e { x = s32[300,21] parameter(0) z = s32[] constant(1)
        ROOT r = s32[300] reduce(x, z), dimensions={1}, to_apply=fold }
    """
    check(text, integers(0, 9, 300, 21))


def test_softmax_is_one_kernel():
    assert len(launches(check(jax.nn.softmax, normal(403, 1000)))) == 1


def test_layer_norm_gradient_is_one_kernel_and_one_to_finish_its_columns():
    def gradient(x, gain, bias, upstream):
        def norm(x, gain, bias):
            centred = x - x.mean(-1, keepdims=True)
            return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias

        return jax.vjp(norm, x, gain, bias)[1](upstream)

    assert len(launches(check(gradient, normal(333, 768), normal(768), normal(768), -normal(333, 768)))) == 2


@pytest.mark.parametrize("dims, order", [((70, 45), (1, 0)), ((3, 33, 64), (0, 2, 1)), ((40, 3, 17), (2, 1, 0))])
def test_transposes_go_through_a_padded_tile(dims, order):
    x = normal(*dims)
    compilation = check(lambda x, y: x.transpose(order) + y, x, x.transpose(order).copy())
    assert f"addrspace(3) global [{32 * 33 * 4} x i8]" in compilation.llvm_ir


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dims, axis", [((9, 300), 1), ((70, 5), 1), ((4300,), 0), ((100, 7), 0), ((3, 20, 90), 1)])
def test_scans(dims, axis, reverse):
    check(lambda x: lax.cumsum(x, axis, reverse), integers(-9, 9, *dims))


@pytest.mark.parametrize("dims, axis", [((40, 33), 1), ((100, 3), 0), ((2, 5000), 1), ((9000,), 0)])
def test_sorts_are_stable(dims, axis):
    check(lambda keys, x: lax.sort((keys, x), axis, True), integers(0, 20, *dims), normal(*dims))


def test_scatter_of_many_rows_is_sorted_and_has_no_atomics():
    compilation = check(lambda x, i, u: x.at[i].add(u), normal(50, 12), integers(-3, 55, 3000), normal(3000, 12))
    assert "atomicrmw" not in compilation.llvm_ir and " sort(" in compilation.hlo


def test_the_last_update_of_an_element_wins():
    i = integers(0, 9, 2, 200)
    check(lambda x, i, u: x.at[i[0], i[1]].set(u), normal(9, 8), i, normal(200))


def test_integer_scatter_is_atomic():
    assert "atomicrmw add" in check(lambda i: jnp.zeros(7, "i4").at[i].add(i), integers(0, 7, 999)).llvm_ir


def test_overlapping_windows_are_scattered_in_order():
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    check(lambda x, i, u: lax.scatter(x, i, u, numbers), normal(20, 300), integers(0, 19, 70, 1), normal(70, 3, 300))


def test_pooling_and_its_gradient():
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME").sum()

    check(jax.value_and_grad(pool), normal(2, 9, 10, 8))


@pytest.mark.parametrize(
    "spelling, left, right",
    [
        ("mk,kn->mn", (256, 190), (190, 180)),
        ("km,nk->mn", (190, 256), (180, 190)),
        ("bmk,bnk->bmn", (8, 100, 90), (8, 120, 90)),
        ("mbk,kbn->bmn", (100, 8, 90), (90, 8, 120)),
        ("amkl,lnak->amn", (2, 150, 12, 16), (16, 150, 2, 12)),
    ],
)
def test_large_dots_go_to_cublas(spelling, left, right):
    (gemm,) = problems(check(lambda x, y: jnp.einsum(spelling, x, y), normal(*left), normal(*right)))
    assert isinstance(gemm, Gemm) and gemm.may_use_tf32


@pytest.mark.parametrize("dtype, name", [(np.float32, "f32"), (np.float64, "f64"), (jnp.bfloat16, "bf16")])
def test_precision_is_as_the_instruction_asks(dtype, name):
    x = normal(210, 210).astype(dtype)
    compilation = check(lambda x, y: jnp.matmul(x.T, y, precision="highest"), x, x)
    assert [(gemm.factor_type, gemm.may_use_tf32) for gemm in problems(compilation)] == [(name, False)]


def test_small_dots_fuse():
    compilation = check(lambda x, y: jnp.tanh(x @ y), normal(300, 8, 8), normal(300, 8, 8))
    assert len(steps_of(compilation)) == 1


@pytest.mark.parametrize("strides, padding, groups", [((1, 1), "SAME", 1), ((2, 1), ((0, 1), (2, 2)), 2)])
def test_large_convolutions_go_to_cudnn(strides, padding, groups):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, feature_group_count=groups)

    (problem,) = problems(check(convolve, normal(8, 32, 20, 20), normal(40, 32 // groups, 3, 3)))
    assert isinstance(problem, Convolution)


def test_a_gradient_of_filters_is_recognised():
    def loss(w, x):
        return jnp.sin(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))).sum()

    found = problems(check(jax.grad(loss), normal(3, 3, 32, 40) / 20, normal(8, 10, 10, 32)))
    assert [(each.is_filter_gradient, each.padding) for each in found] == [(False, (1, 1)), (True, (1, 1))]
