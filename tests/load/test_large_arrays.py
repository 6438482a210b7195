"""Arrays of more than 2^31 elements. Each test takes up to 7 GB."""

import math

import numpy as np
import pytest
from extremes import entry
from isolation import alone

import hlocc

pytestmark = pytest.mark.long

ROWS, COLUMNS = 65539, 32771
SIZE = ROWS * COLUMNS
DOWN, ACROSS = (np.random.default_rng(n).integers(0, 256, n, np.uint8) for n in (ROWS, COLUMNS))
MATRIX, VECTOR = f"x = u8[{ROWS},{COLUMNS}] parameter(0)", f"x = u8[{SIZE}] parameter(0)"


def matrix():
    assert SIZE > 2**31
    return DOWN[:, None] + ACROSS


def run(*lines, arguments):
    add = "add_{0} {{ a = {0}[] parameter(0) b = {0}[] parameter(1) c = add(a, b) }}\n"
    return hlocc.compile(add.format("u8") + add.format("u64") + entry(*lines))(*arguments)


def blocks(count, size=1024):
    return [slice(start, start + size) for start in range(0, count, size)]


@alone
def test_elementwise_and_reverse():
    x = matrix().ravel()
    got = run(VECTOR, "r = reverse(x), dimensions={0}", "y = multiply(x, r)", arguments=[x])
    assert all(np.array_equal(got[part], x[part] * x[::-1][part]) for part in blocks(SIZE, 1 << 24))


@alone
def test_reduce():
    x = matrix()
    sums = (f"s{k} = reduce(wide, zero), dimensions={{{d}}}, to_apply=add_u64" for k, d in enumerate(["0", "1", "0,1"]))
    lines = MATRIX, f"wide = u64[{ROWS},{COLUMNS}] convert(x)", "zero = u64[] constant(0)", *sums, "y = tuple(s0,s1,s2)"
    by_column, by_row, total = run(*lines, arguments=[x])
    np.testing.assert_array_equal(by_column, x.sum(0, np.uint32))
    np.testing.assert_array_equal(by_row, x.sum(1, np.uint32))
    assert total == by_row.sum()


@alone
def test_gather_and_dynamic_slice():
    x = matrix()
    rows = np.array([0, ROWS - 1, 7, ROWS - 2, 40_000], np.int32)
    form = "collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1"
    lines = "i = s32[5] parameter(1)", f"y = gather(x, i), {form}, offset_dims={{1}}, slice_sizes={{1,{COLUMNS}}}"
    np.testing.assert_array_equal(run(MATRIX, *lines, arguments=[x, rows]), x[rows])
    x, places = x.ravel(), np.arange(2**31 - 50, 2**31 + 50)
    lines = "i = s64[100] parameter(1)", f"y = gather(x, i), {form}, offset_dims={{}}, slice_sizes={{1}}"
    np.testing.assert_array_equal(run(VECTOR, *lines, arguments=[x, places]), x[places])
    lines = "i = u32[] parameter(1)", "y = dynamic-slice(x, i), dynamic_slice_sizes={100}"
    np.testing.assert_array_equal(run(VECTOR, *lines, arguments=[x, np.uint32(SIZE)]), x[-100:])


@alone
def test_transpose():
    got = run(MATRIX, "y = transpose(x), dimensions={1,0}", arguments=[matrix()])
    assert all(np.array_equal(got[part], ACROSS[part, None] + DOWN) for part in blocks(COLUMNS))


@alone
def test_dot():
    """Sums of bytes wrap, so each has a closed form."""
    x, dot = matrix(), "y = dot(x, v), lhs_contracting_dims={{{}}}, rhs_contracting_dims={{0}}"
    for axis, kept, summed in [(1, DOWN, ACROSS), (0, ACROSS, DOWN)]:
        v = np.random.default_rng(0).integers(0, 256, (len(summed), 3), np.uint8)
        got = run(MATRIX, f"v = u8[{len(v)},3] parameter(1)", dot.format(axis), arguments=[x, v])
        np.testing.assert_array_equal(got, kept[:, None] * v.sum(0, np.uint8) + summed @ v)
    del x
    left, right = np.stack([DOWN] * 5, 1), np.stack([ACROSS] * 5)
    lines = f"x = u8[{ROWS},5] parameter(0)", f"v = u8[5,{COLUMNS}] parameter(1)", dot.format(1)
    got = run(*lines, arguments=[left, right])
    assert all(np.array_equal(got[part], DOWN[part, None] * 5 * ACROSS) for part in blocks(ROWS))


@alone
def test_scan():
    x = matrix().ravel()
    scan = f"y = reduce-window(x, zero), window={{size={SIZE} pad={SIZE - 1}_0}}, to_apply=add_u8"
    got = run(VECTOR, "zero = u8[] constant(0)", scan, arguments=[x])
    assert got[0] == x[0]
    assert all(np.array_equal(got[1:][part] - got[:-1][part], x[1:][part]) for part in blocks(SIZE, 1 << 24))


@alone
def test_iota():
    count = 2**32 + 5
    lines = f"i = u64[{count}] iota(), iota_dimension=0", "zero = u64[] constant(0)"
    assert run(*lines, "y = reduce(i, zero), dimensions={0}, to_apply=add_u64", arguments=[]) == math.comb(count, 2)
    lines = f"i = s64[{SIZE}] iota(), iota_dimension=0", "n = s64[] constant(24)"
    shift = f"by = s64[{SIZE}] broadcast(n), dimensions={{}}", "high = shift-right-arithmetic(i, by)"
    got = run(*lines, *shift, f"y = u8[{SIZE}] convert(high)", arguments=[])
    assert all((got[part] == number).all() for number, part in enumerate(blocks(SIZE, 1 << 24)))
