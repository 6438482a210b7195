"""Each schedule at sizes that are tiled, threaded and ragged, for each width of vector that the host can run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import check, compilation, kernels, normal, text_of
from programs import whole_numbers as numbers

import hlocc
from hlocc.checking.engines import runnable_cpus
from hlocc.fusion.stage import Kind

NHWC = ("NHWC", "HWIO", "NHWC")


def indices(high, *shape):
    return np.random.default_rng(1).integers(-2, high + 2, shape, dtype=np.int32)


def convolution_and_gradients(strides, labels=NHWC, groups=1):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=labels, feature_group_count=groups)

    def function(x, w):
        y, pull_back = jax.vjp(convolve, x, w)
        return y, pull_back(jnp.sign(y))

    return function


def pool_gradient(window, strides):
    return jax.grad(lambda x: (lax.reduce_window(x, -jnp.inf, lax.max, window, strides, "SAME") ** 2).sum())


CASES = {
    "elementwise with a short last tile": (lambda x: x * x + 1, numbers(200_003)),
    "transposed operand": (lambda x, y: x.T + y, numbers(531, 290), numbers(290, 531)),
    "transposed rows that share cache sets": (lambda x, y: x.T + y, numbers(301, 512), numbers(512, 301)),
    "four columns, some of them transposed": (
        lambda x, y: x[:, :4] + y[:4].T + y[4:8].T + y[8:12].T,
        numbers(300, 20),
        numbers(20, 300),
    ),
    "three columns": (lambda a, b: jnp.cross(a, b), numbers(30_001, 3), numbers(30_001, 3, seed=1)),
    "long concatenation": (lambda x: jnp.concatenate([x[5:] * 2, x[:77], -x]), numbers(150_001)),
    "pad and stencil": (lambda x: jnp.pad(x, 1)[2:, :-2] - jnp.roll(x, 3, 1), numbers(401, 403)),
    "stencil over colours": (
        lambda x: (lambda p: p[:-2, 3:] - p[2:, :-3] + p[1:-1, 1:-2][:, ::-1])(jnp.pad(x, ((1, 1), (2, 1), (0, 0)))),
        numbers(61, 403, 3),
    ),
    "colours joined along their columns": (lambda x: jnp.concatenate([x, -x[:, 5:]], 1), numbers(61, 403, 3)),
    "few columns": (
        lambda x, y: (x.sum(0), x.max(0), y.min(1), y.sum((0, 1))),
        numbers(40_002, 3),
        numbers(7, 4096, 12),
    ),
    "row sums": (lambda x: x.sum(1), numbers(301, 1027)),
    "short rows, folded together": (
        lambda *arrays: [(x.max(1), x.sum(1), x.argmin(1), (x > 0).all(1)) for x in arrays],
        *(numbers(1003, length, reach=99) for length in (7, 24, 100)),
        numbers(4096, 33, dtype=np.int8),
    ),
    "one long sum": (lambda x: (x.sum(), x.max()), numbers(1_000_003)),
    "column sums": (lambda x: (x.sum(0), x.min(0)), numbers(3001, 203)),
    "leading sum of a wide array": (lambda x: x.sum(0), numbers(70, 40_001)),
    "padding and holes that an unknown combiner must skip": (
        lambda x: lax.reduce_window(x, 5.0, lambda a, b: a - b, (3, 2), (1, 2), [(2, 4), (1, 0)], (1, 3)),
        numbers(70, 301),
    ),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0)), numbers(300, 701, reach=99)),
    "argmax of integers": (lambda x: (x.argmax(1), x.argmin(0), (x > 97).argmax(1)), indices(99, 300, 701)),
    "large matrix times vector": (jnp.matmul, numbers(1203, 1501), numbers(1501)),
    "matmul with ragged edges": (jnp.matmul, numbers(197, 701), numbers(701, 213)),
    "transposed matmuls": (lambda a, b: (a.T @ b, b @ b.T), numbers(300, 130), numbers(300, 170)),
    "some rows": (jnp.matmul, numbers(41, 403), numbers(403, 1501)),
    "some rows, of a batch": (jnp.matmul, numbers(2, 13, 700), numbers(2, 700, 800)),
    "symmetric product of staggered rows": (lambda a: a @ a.T, numbers(260, 4096)),
    "column sums in runs of tiles": (
        lambda x: (x.sum(0), (x - x.max(1, keepdims=True)).sum(0)),
        numbers(70_001, 70, reach=1),
    ),
    "few rows of narrow weights": (
        lambda x, w, scale: (x @ (w * scale), jnp.matmul(x.astype(np.int8), w, preferred_element_type=np.int32)),
        numbers(5, 302),
        numbers(302, 523, dtype=np.int8, reach=127),
        numbers(523),
    ),
    "few rows of transposed narrow weights": (
        lambda x, w: x @ w.T,
        numbers(3, 301),
        numbers(523, 301, dtype=jnp.bfloat16),
    ),
    "gathered short rows": (
        lambda at, *tables: [table[at] * table[at // 2, ::-1] for table in tables],
        indices(50, 41, 27),
        *(numbers(50, length, reach=99) for length in (2, 3, 4)),
    ),
    "few rows, transposed": (lambda a, b: a @ b.T, numbers(32, 96), numbers(1030, 96)),
    "three columns of a deep product": (jnp.matmul, numbers(101, 1030), numbers(1030, 3)),
    "short ragged heads": (partial(jnp.einsum, "btd,dhe->bthe"), numbers(2, 30, 40), numbers(40, 30, 5)),
    "four terms, both transposed": (lambda a, b: a.T @ b.T, numbers(4, 203), numbers(130, 4)),
    "small images, channels first": (
        convolution_and_gradients((1, 1), labels=None),
        numbers(3, 40, 5, 5, reach=2),
        numbers(48, 40, 3, 3, reach=2),
    ),
    "deep narrow matmul": (lambda a, b: a.T @ b, numbers(20_000, 27), numbers(20_000, 19)),
    "matrix and vectors": (lambda a, x, y: (a @ x, y @ a), numbers(701, 523), numbers(523), numbers(701)),
    "batched small matmul": (jnp.matmul, numbers(3000, 7, 9), numbers(3000, 9, 5)),
    "integer matmul": (jnp.matmul, numbers(100, 90, dtype=np.int32), numbers(90, 70, dtype=np.int32)),
    "narrow matmul": (
        lambda a, b: jnp.matmul(a, b, preferred_element_type=np.int32),
        numbers(100, 301, dtype=np.int8, reach=127),
        numbers(301, 70, dtype=np.int8, reach=127),
    ),
    "convolution": (convolution_and_gradients((1, 1)), numbers(3, 17, 19, 20), numbers(3, 3, 20, 37)),
    "strided convolution": (convolution_and_gradients((2, 3)), numbers(3, 21, 19, 20), numbers(5, 2, 20, 24)),
    "channels first": (
        convolution_and_gradients((1, 1), ("NCHW", "OIHW", "NCHW")),
        numbers(2, 9, 21, 23),
        numbers(17, 9, 3, 3),
    ),
    "depthwise": (convolution_and_gradients((2, 2), groups=24), numbers(2, 31, 30, 24), numbers(3, 3, 1, 24)),
    "grouped": (convolution_and_gradients((1, 1), groups=2), numbers(2, 15, 14, 24), numbers(3, 3, 12, 64)),
    "pooling gradient": (pool_gradient((1, 3, 3, 1), (1, 2, 2, 1)), numbers(6, 33, 31, 19, reach=99)),
    "wide pooling gradient": (pool_gradient((1, 4, 5), (1, 3, 2)), numbers(5, 33, 31, reach=99)),
    "scans": (lambda x: (x.cumsum(1), x.cumsum(0), lax.cummax(x, 1, reverse=True)), numbers(130, 2051)),
    "gathers": (lambda x, i: (x[i], x[:, i[:99] % 50]), numbers(900, 50), indices(900, 5000)),
    "scatter shared by tasks": (
        lambda x, i: jax.ops.segment_sum(jnp.clip(x[i] * x[i[::-1]] - 1, -3, 3) % 3, i, 900),
        numbers(900, 67),
        indices(900, 5001),
    ),
    "histograms in copies": (
        lambda x, i: (jnp.bincount(i * 3 - 1, length=70), x[:90].at[i].min(x), x[:90].at[i * 2].add(x * x)),
        numbers(60_007),
        indices(40, 60_007),
    ),
    "rows summed in copies": (lambda x, i: jax.ops.segment_sum(x, i, 9), numbers(30_011, 5), indices(9, 30_011)),
    "pairs of indices in copies": (
        lambda x, i: x[:7, :9].at[i, i[::-1] + 1].add(x),
        numbers(31, 1009),
        indices(7, 31, 1009),
    ),
    "updates that replace, in order": (lambda x, i: x[:50].at[i - 1].set(-x), numbers(1001), indices(50, 1001)),
    "scatter of whole columns": (lambda x, i: x.at[:, i].add(x[:, :9] + 1), numbers(5003, 20), indices(20, 9)),
    "windows of another rank than their array": (
        lambda x, i: x.at[:, i, i[::-1]].add(x[:, :9, 0] + 1),
        numbers(5003, 10, 4),
        indices(4, 9),
    ),
    "updates that are then stacked": (
        lambda x, i: [jnp.stack([lax.dynamic_update_slice(y, -y[3:, 9:], i) for y in (x, x * x)], d) for d in range(3)],
        numbers(70, 301),
        np.array([2, 50], np.int32),
    ),
    "gathers of neighbours": (
        lambda x, k: [x[at] for shift in k for at in (jnp.arange(999) - shift, (shift - jnp.arange(999)) % 1003)],
        numbers(1003, reach=99),
        np.array([-300, 5, 1200], np.int32),
    ),
    "all pairs": (lambda p: jnp.maximum(p[:, None] - p, 0).prod(-1), numbers(203, 3)),
    "boxes": (
        lambda x: [lax.reduce_window(x, 1.0, op, (5, 7), (1, 2), "SAME") for op in (lax.add, lax.max)],
        numbers(101, 203),
    ),
    "long sum into a large result": (lambda a, b: jnp.abs(a).T @ (b + 1), numbers(4100, 190), numbers(4100, 180)),
    "gradient of a wide filter": (
        convolution_and_gradients((1, 1)),
        numbers(2, 12, 13, 128, reach=2),
        numbers(2, 2, 128, 70, reach=2),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("cpu", runnable_cpus() or [None])
def test_agrees_with_the_evaluator(name, cpu):
    check(*CASES[name], cpu=cpu, threads=3)


def test_a_histogram_is_shared_between_tasks_and_keeps_negative_zero():
    x, at = np.full(50_000, -0.0, np.float32), indices(60, 50_000)
    text = text_of(lambda x, at: x[:99].at[at].add(x), x, at)
    (scatter,) = (kernel for kernel in kernels(compilation(text).plan) if kernel.stages[0].kind is Kind.SCATTER)
    assert scatter.tasks > 2
    assert np.signbit(hlocc.compile(text, cache=False)(x, at)).all()


def test_the_next_tile_of_a_large_array_is_asked_for_ahead():
    assert "llvm.prefetch" not in compilation(text_of(jax.nn.softmax, numbers(200, 600))).llvm_ir
    large = jax.ShapeDtypeStruct((200_000, 600), np.float32)
    assert "llvm.prefetch" in compilation(text_of(jax.nn.softmax, large)).llvm_ir


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_extremes_of_every_half_float(dtype):
    """Each value meets every special one, in a row that is otherwise neutral."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    nans = np.array([0x7FFF, 0xFFFF], np.uint16).view(dtype)
    others = np.concatenate([np.array([0.0, -0.0, np.inf, -np.inf, 1, -1], dtype), nans])
    for reduce, neutral in ((jnp.max, -np.inf), (jnp.min, np.inf)):
        x = np.full((len(others), len(every), 17), neutral, dtype)
        x[..., 3], x[..., 16] = every, others[:, None]
        text = text_of(partial(reduce, axis=2), x)
        assert "s16" in compilation(text).hlo
        got, expected = (y.astype(np.float32) for y in (hlocc.compile(text, cache=False)(x), hlocc.evaluate(text, x)))
        np.testing.assert_array_equal(got, expected)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def test_a_small_stage_does_not_turn_a_large_one_across_its_rows():
    def function(x, y, i):
        return jnp.where(i % 2 == 0, x, y)

    arguments = numbers(900, 1000), numbers(900, 1000, seed=1), indices(9, 1000)
    assert [
        axis.extent for kernel in kernels(compilation(text_of(function, *arguments)).plan) for axis in kernel.grid
    ] == [900]


@pytest.mark.parametrize("name", ["few rows of narrow weights", "few rows of transposed narrow weights"])
def test_narrow_weights_are_widened_in_registers(name):
    written = [
        output
        for kernel in kernels(compilation(text_of(*CASES[name])).plan)
        for s in kernel.stages
        for output in s.outputs
    ]
    assert max(output.size for output in written) <= 5 * 523


def test_a_gather_of_colours_loads_each_pixel_once():
    text = text_of(lambda table, at: jnp.tanh(table[at]), numbers(50, 3), indices(50, 4096))
    ir = compilation(text, cpu="x86-64-v3", triple="x86_64-unknown-linux-gnu").llvm_ir
    assert "load <3 x float>" in ir and "store <24 x float>" in ir and "masked.gather" not in ir


def test_the_gradient_of_depthwise_filters_moves_no_element():
    function = convolution_and_gradients((1, 1), groups=24)
    arguments = numbers(3, 9, 10, 24), numbers(3, 3, 1, 48)
    assert " transpose(" not in compilation(text_of(lambda x, w: function(x, w)[1][1], *arguments)).hlo
    check(function, *arguments)


@pytest.mark.parametrize("name", ["few rows, transposed", "short ragged heads", "small images, channels first"])
def test_a_contraction_stores_long_vectors(name):
    plan = compilation(text_of(*CASES[name]), cpu="x86-64-v3", triple="x86_64-unknown-linux-gnu").plan
    stages = [stage for kernel in kernels(plan) for stage in kernel.stages if stage.kind is Kind.CONTRACTION]
    assert stages
    for product in (stage.roots[0].instruction for stage in stages):
        assert product["vector_dimension"] == product.shape.rank - 1 and product.dims[-1] >= 32


@pytest.mark.parametrize("inner", [(3, 2), (3, 4), (5, 6, 2)])
def test_merged_loops_leave_no_division(inner):
    ir = compilation(text_of(jnp.negative, numbers(100, *inner))).llvm_ir
    assert not any(word in ir for word in ("udiv", "urem", "gather"))


def test_a_tile_of_a_stack_computes_only_its_own_piece():
    def function(*arrays):
        return jnp.stack([-x for x in arrays])

    arrays = [numbers(32, 768, seed=seed) for seed in range(40)]
    assert "select <" not in compilation(text_of(function, *arrays)).llvm_ir
    check(function, *arrays, threads=3)


def test_few_rows_pack_large_weights_as_they_go():
    plan = compilation(text_of(*CASES["some rows"]), cpu="x86-64-v3", triple="x86_64-unknown-linux-gnu").plan
    ((stage,),) = (kernel.stages for kernel in kernels(plan))
    assert stage.roots[0].instruction["packs_in_tiles"]


def test_results_do_not_depend_on_the_number_of_threads():
    def function(x, rows):
        return x.sum(), x.sum(0), x.T @ x[:, :9], x.cumsum(1), jax.ops.segment_sum(jnp.tanh(x), rows, 50)

    arguments = normal(9000, 100), indices(50, 9000)
    text = text_of(function, *arguments)
    first, *others = (hlocc.compile(text, cache=False, threads=threads)(*arguments) for threads in (1, 2, 7))
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in first]


@pytest.mark.parametrize("shape", [(1 << 24,), (3, 1 << 22), (1 << 20, 8), (1 << 18, 200)])
def test_long_sums_stay_accurate(shape):
    x, axis = np.full(shape, 0.1, np.float32), int(np.argmax(shape))
    total = hlocc.compile(text_of(lambda x: x.sum(axis), x), cache=False)(x)
    np.testing.assert_allclose(total, float(np.float32(0.1)) * max(shape), rtol=1e-6)


def test_a_running_reduction_of_any_combiner_takes_linear_time():
    x = normal(3, 200_000)
    result = hlocc.compile(text_of(lambda x: lax.cumlogsumexp(x, 1, reverse=True), x), cache=False)(x)
    np.testing.assert_allclose(result, np.logaddexp.accumulate(x[:, ::-1].astype(float), 1)[:, ::-1], 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_constant_weights_are_packed_while_compiling(dtype):
    weights, x = numbers(75, 130, dtype=dtype), numbers(60, 130, dtype=dtype)

    def function(x):
        return jnp.matmul(x, jnp.asarray(weights).T, preferred_element_type=np.float32)

    listing = compilation(text_of(function, x)).hlo
    assert "T(130," in listing and " copy(" not in listing
    check(function, x)


def test_narrow_integer_dots_use_the_pairwise_instruction():
    function, *arguments = CASES["narrow matmul"]
    compiled = compilation(text_of(function, *arguments), cpu="x86-64-v3", triple="x86_64-unknown-linux-gnu")
    assert "vpmaddwd" in compiled.assembly
    np.testing.assert_array_equal(hlocc.evaluate(compiled.hlo, *arguments)[0], function(*arguments))


def test_independent_brief_kernels_run_side_by_side():
    def function(weights, gradients):
        updated = [jnp.floor(w / 2) - g for w, g in zip(weights, gradients, strict=True)]
        return updated, updated[0][:9] + updated[-1][:9]

    arguments = [[numbers(9_000 + 100 * k, seed=seed) for k in range(24)] for seed in range(2)]
    assert "define void @together" in compilation(text_of(function, *arguments)).llvm_ir
    check(function, *arguments, threads=3)
