"""The corner semantics, each against a value worked out by hand."""

import ml_dtypes
import numpy as np
import pytest

from hlocc import hlo
from hlocc.checking.agreement import EXACT, disagreement
from hlocc.errors import ArgumentError, UnsupportedError
from hlocc.hlo.dtypes import DTYPES
from hlocc.hlo.opcodes import OPCODES
from hlocc.reference import MEANINGS, evaluate_module, leaves

NAN, INF = float("nan"), float("inf")
HELPERS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
digits { a = s32[] parameter(0)  b = s32[] parameter(1)  ten = s32[] constant(10)
         shifted = s32[] multiply(a, ten)  ROOT r = s32[] add(shifted, b) }
less { a = f32[] parameter(0)  b = f32[] parameter(1)  i = s32[] parameter(2)  j = s32[] parameter(3)
       ROOT r = pred[] compare(a, b), direction=LT }
twice { a = f32[2] parameter(0)  ROOT r = f32[2] add(a, a) }
"""


def run(body, *arguments):
    module = hlo.parse(hlo.read(f"HloModule m\n{HELPERS}\nENTRY main {{\n{body}\n}}"))
    hlo.verify(module)
    return evaluate_module(module, arguments)


def array(dtype, values):
    return np.array(values, DTYPES[dtype].numpy)


def assert_same(got, expected):
    assert disagreement(got, expected, [EXACT] * len(leaves(expected))) is None


def test_every_opcode_but_transfers_has_a_meaning():
    transfers = {"infeed", "outfeed", "send", "send-done", "recv", "recv-done"}
    assert set(OPCODES) - set(MEANINGS) == {"parameter", *transfers}
    assert set(MEANINGS) <= set(OPCODES)


@pytest.mark.parametrize(
    ("opcode", "dtype", "x", "y", "expected"),
    [
        ("divide", "s32", [7, -7, 5, -(2**31)], [2, 2, 0, -1], [3, -3, -1, -(2**31)]),
        ("divide", "u4", [5, 15], [0, 2], [15, 7]),
        ("divide", "s4", [-8], [-1], [-8]),
        ("remainder", "s64", [-7, 5, -(2**63)], [2, 0, -1], [-1, 5, 0]),
        ("power", "s32", [0, 2, 2, -1, -1, 1, 0, -(2**31)], [0, 64, -1, -3, -2, -5, -1, -1], [1, 0, 0, -1, 1, 1, 0, 0]),
        ("power", "f32", [-0.0, -INF], [0.5, 0.5], [0.0, INF]),
        ("shift-left", "s8", [1, 1, 1], [7, 8, -1], [-128, 0, 0]),
        ("shift-right-logical", "s4", [-1, -1], [1, 4], [7, 0]),
        ("shift-right-arithmetic", "u8", [128, 128, 64], [1, 200, 9], [192, 255, 0]),
        ("maximum", "f32", [NAN, 1, -0.0, 0.0], [1, NAN, 0.0, -0.0], [NAN, NAN, 0.0, 0.0]),
        ("minimum", "bf16", [NAN, -0.0, 0.0], [1, 0.0, -0.0], [NAN, -0.0, -0.0]),
        ("add", "bf16", [256], [1], [256]),
        ("add", "pred", [1, 0], [1, 0], [1, 0]),
        ("multiply", "f32", [2.0**-126], [0.25], [2.0**-128]),
    ],
)
def test_binary(opcode, dtype, x, y, expected):
    shape = f"{dtype}[{len(x)}]"
    body = f"x = {shape} parameter(0)  y = {shape} parameter(1)  ROOT r = {shape} {opcode}(x, y)"
    assert_same(run(body, array(dtype, x), array(dtype, y)), array(dtype, expected))


@pytest.mark.parametrize(
    ("source", "x", "target", "expected"),
    [
        ("f32", [NAN, 1e30, -1e30, -1.9], "s64", [0, 2**63 - 1, -(2**63), -1]),
        ("f64", [-1, 2.0**64, 2.0**63], "u64", [0, 2**64 - 1, 2**63]),
        ("f32", [9, -9], "s4", [7, -8]),
        ("f32", [NAN, -0.0], "pred", [True, False]),
        ("s32", [17, -1], "u4", [1, 15]),
        ("f32", [1e6, -1e6], "f8e5m2", [INF, -INF]),
        ("f32", [1e6], "f8e4m3fn", [NAN]),
        ("f32", [100, NAN, -NAN], "f4e2m1fn", [6, -0.0, -0.0]),
        # Each is just above a tie, which a first rounding to f32 would hide.
        ("f64", [1 + 2.0**-8 + 2.0**-40], "bf16", [1 + 2.0**-7]),
        ("s64", [2**60 + 2**52 + 1, -(2**60 + 2**52 + 1)], "bf16", [2.0**60 + 2.0**53, -(2.0**60 + 2.0**53)]),
    ],
)
def test_convert(source, x, target, expected):
    body = f"x = {source}[{len(x)}] parameter(0)  ROOT r = {target}[{len(x)}] convert(x)"
    assert_same(run(body, array(source, x)), array(target, expected))


def test_total_order():
    ordered = array("f32", [-NAN, -INF, -1, -0.0, 0.0, INF, NAN])
    body = """x = f32[6] parameter(0)  y = f32[6] parameter(1)
              ROOT r = pred[6] compare(x, y), direction=LT, type=TOTALORDER"""
    assert run(body, ordered[:-1], ordered[1:]).all()
    assert not run(body, ordered[1:], ordered[1:]).any()


def test_sums_round_once_and_count_the_initial_value_once():
    body = "x = f32[3] parameter(0)  i = f32[] constant(2)  ROOT r = f32[] reduce(x, i), dimensions={0}, to_apply=add"
    assert run(body, array("f32", [2**30, 1, -(2**30)])) == 3


def test_unknown_reducers_apply_in_row_major_order():
    x = array("s32", [[1, 2], [3, 4]])
    start = "x = s32[2,2] parameter(0)  i = s32[] constant(9)"
    assert run(f"{start} ROOT r = s32[] reduce(x, i), dimensions={{1,0}}, to_apply=digits", x) == 91234
    windows = run(f"{start} ROOT r = s32[1,2] reduce-window(x, i), window={{size=2x2 pad=0_0x1_0}}, to_apply=digits", x)
    assert windows.tolist() == [[913, 91234]]


def test_scatter_keeps_order_and_drops_windows_that_stick_out():
    body = """x = s32[3] parameter(0)  i = s32[4,1] parameter(1)  u = s32[4,2] parameter(2)
        ROOT r = s32[3] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=digits"""
    indices, updates = array("s32", [[1], [2], [0], [-1]]), array("s32", [[1, 2], [3, 4], [5, 6], [7, 8]])
    assert run(body, array("s32", [0, 0, 0]), indices, updates).tolist() == [5, 16, 2]


def test_huge_unsigned_starts_clamp_high():
    body = (
        "x = s32[3] parameter(0)  i = u64[] parameter(1)  ROOT r = s32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}"
    )
    assert run(body, array("s32", [1, 2, 3]), array("u64", 2**64 - 1)).tolist() == [2, 3]


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64, 100])
def test_sort_is_stable_and_permutes_even_unordered_keys(length):
    body = f"""x = f32[3,{length}] parameter(0)  i = s32[3,{length}] iota(), iota_dimension=1
        ROOT r = (f32[3,{length}], s32[3,{length}]) sort(x, i), dimensions={{1}}, to_apply=less"""
    keys = np.random.default_rng(length).integers(0, 5, (3, length)).astype(np.float32)
    assert np.array_equal(run(body, keys)[1], np.argsort(keys, kind="stable"))
    keys[:, ::3] = NAN
    assert (np.sort(run(body, keys)[1]) == np.arange(length)).all()


def test_bitcast_reads_memory_by_layouts():
    body = "x = s32[2,3]{0,1} parameter(0)  ROOT r = s32[6] bitcast(x)"
    assert run(body, array("s32", [[1, 2, 3], [4, 5, 6]])).tolist() == [1, 4, 2, 5, 3, 6]


def test_bitcast_convert_puts_the_low_nibble_first():
    got = run("x = u8[1] parameter(0)  ROOT r = s4[1,2] bitcast-convert(x)", array("u8", [0xF3]))
    assert_same(got, np.array([[3, -1]], ml_dtypes.int4))


def test_only_the_true_size_of_a_dynamic_dimension_counts():
    body = """x = f32[4] parameter(0)  n = s32[] parameter(1)  zero = f32[] constant(0)
        d = f32[<=4] set-dimension-size(x, n), dimensions={0}
        doubled = f32[<=4] add(d, d)
        total = f32[] reduce(doubled, zero), dimensions={0}, to_apply=add
        static = (f32[4], s32[]) custom-call(doubled), custom_call_target="PadToStatic"
        ROOT r = (f32[], (f32[4], s32[])) tuple(total, static)"""
    total, (padded, size) = run(body, array("f32", [1, 2, 3, 4]), 2)
    assert (total, padded.tolist(), size) == (6, [2, 4, 0, 0], 2)


def test_wrappers_and_collectives_pass_values_on():
    body = """x = f32[2] parameter(0)
        started = ((f32[2]), f32[2], s32[]) async-start(x), calls=twice
        done = f32[2] async-done(started)
        copying = (f32[2], f32[2], u32[]) copy-start(done)
        copied = f32[2] copy-done(copying)
        summed = f32[2] all-reduce(copied), to_apply=add
        t = token[] after-all()
        ordered = f32[2] add-dependency(summed, t)
        noted = f32[2] custom-call(ordered), custom_call_target="Sharding"
        kept = f32[2] collective-permute(noted), source_target_pairs={{0,0}}
        lost = f32[2] collective-permute(noted), source_target_pairs={}
        ROOT r = (f32[2], f32[2]) tuple(kept, lost)"""
    assert [x.tolist() for x in run(body, array("f32", [1, 2]))] == [[2, 4], [0, 0]]


def test_ragged_dot_gives_each_group_of_rows_its_own_matrix():
    body = """x = f32[4,1] parameter(0)  w = f32[2,1,1] parameter(1)  sizes = s32[2] parameter(2)
        ROOT r = f32[4,1] ragged-dot(x, w, sizes), lhs_contracting_dims={1}, rhs_contracting_dims={1},
            lhs_ragged_dims={0}, rhs_group_dims={0}"""
    got = run(body, array("f32", [[1], [2], [3], [4]]), array("f32", [[[10]], [[100]]]), array("s32", [1, 2]))
    assert got.ravel().tolist() == [10, 200, 300, 0]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s32"])
def test_uniform_draws_fill_their_range(dtype):
    body = f"""a = {dtype}[] constant(-3)  b = {dtype}[] constant(5)
        ROOT r = {dtype}[4000] rng(a, b), distribution=rng_uniform"""
    assert set(np.floor(run(body).astype(np.float64))) == set(range(-3, 5))


def test_results_are_the_callers_own():
    x = array("f32", [1, 2])
    first, second = run("x = f32[2] parameter(0)  ROOT r = (f32[2], f32[2]) tuple(x, x)", x)
    assert not np.shares_memory(first, x) and not np.shares_memory(first, second)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), r"expected 1 argument \(weights: f32\[2\]\), got 0"),
        ((np.zeros(3, np.float32),), r"parameter 0 \(weights\) expects f32\[2\], got f32\[3\]"),
        ((np.zeros(2),), r"parameter 0 \(weights\) expects f32\[2\], got f64\[2\]"),
        (([[1], [2, 3]],), r"parameter 0 \(weights\) expects f32\[2\], got list"),
    ],
)
def test_wrong_arguments_name_the_parameter(arguments, message):
    with pytest.raises(ArgumentError, match=message):
        run("ROOT weights = f32[2] parameter(0)", *arguments)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ROOT c = f32[100] constant({...})", "xla_dump_large_constants"),
        ('ROOT c = f32[] custom-call(), custom_call_target="mystery"', "mystery"),
    ],
)
def test_what_cannot_run_says_why(body, message):
    with pytest.raises(UnsupportedError, match=message):
        run(body)


def test_a_pad_that_grows_one_way_and_shrinks_another_takes_no_more_memory_than_its_arrays():
    text = """ENTRY main { x = f32[1,999999] parameter(0)  seven = f32[] constant(7)
              ROOT y = f32[999999,1] pad(x, seven), padding=0_999998x-999998_0 }"""
    result = evaluate_module(hlo.parse(hlo.read(text)), [np.arange(999_999, dtype=np.float32)[None]])
    assert result[0, 0] == 999_998 and (result[1:] == 7).all()
