"""Sort and top-k agree with the evaluator bit for bit, on both sides of each choice of schedule."""

import numpy as np
import pytest

import hlocc
from hlocc import hlo
from hlocc.cpu.sort.network import exchanges
from hlocc.hlo.dtypes import DTYPES
from hlocc.passes.pipeline import optimize
from hlocc.passes.sorting import keys_of

LESS = "ROOT r = pred[] compare(a0, b0), direction=LT"
GREATER = "ROOT r = pred[] compare(a0, b0), direction=GT"
SWAPPED = "ROOT r = pred[] compare(b0, a0), direction=LT"
TOTAL = f"{LESS}, type=TOTALORDER"
LEXICOGRAPHIC = """
    less = pred[] compare(a0, b0), direction=LT
    tie = pred[] compare(a0, b0), direction=EQ
    rest = pred[] compare(a1, b1), direction=GT
    both = pred[] and(tie, rest)
    ROOT r = pred[] or(less, both)"""
UNRECOGNISED = "ge = pred[] compare(a0, b0), direction=GE\n ROOT r = pred[] not(ge)"
LOPSIDED = "n = s32[] negate(b0)\n ROOT r = pred[] compare(a0, n), direction=LT"


def like_jax(dtype):
    """All NaNs tie and come last, and the zeros tie."""
    sides = "".join(
        f"""
        {x}.nan = pred[] compare({x}0, {x}0), direction=NE
        {x}.zero = pred[] compare({x}0, zero), direction=EQ
        {x}.signless = {dtype}[] select({x}.zero, zero, {x}0)
        {x}.key = {dtype}[] select({x}.nan, nan, {x}.signless)"""
        for x in "ab"
    )
    constants = f"zero = {dtype}[] constant(0)\n nan = {dtype}[] constant(nan)"
    return f"{constants}{sides}\n ROOT r = pred[] compare(a.key, b.key), direction=LT, type=TOTALORDER"


def comparator(dtypes, body):
    parameters = (f"{x}{k} = {t}[] parameter({2 * k + (x == 'b')})" for k, t in enumerate(dtypes) for x in "ab")
    return "precedes {\n" + "\n".join(parameters) + f"\n{body}\n}}\n"


def sort_module(dtypes, dims, body, dimension=-1, kept=None):
    """`dtypes` may hold "iota". `kept` is the one result to return, if not all."""
    dimension %= len(dims)
    types = ["s32" if dtype == "iota" else dtype for dtype in dtypes]
    shapes = [f"{dtype}{list(dims)}" for dtype in types]
    lines = [
        f"x{k} = {shape} " + (f"iota(), iota_dimension={dimension}" if dtypes[k] == "iota" else f"parameter({k})")
        for k, shape in enumerate(shapes)
    ]
    result = f"({', '.join(shapes)})" if len(shapes) > 1 else shapes[0]
    operands = ", ".join(f"x{k}" for k in range(len(shapes)))
    lines.append(f"s = {result} sort({operands}), dimensions={{{dimension}}}, is_stable=true, to_apply=precedes")
    if kept is not None:
        lines.append(f"y = {shapes[kept]} get-tuple-element(s), index={kept}")
    return comparator(types, body) + "ENTRY e {\n" + "\n".join(lines[:-1]) + f"\nROOT {lines[-1]}\n}}"


def awkward(dtype, dims, seed=0, has_nan=True):
    """Any bits at all, with many ties and, among floats, both zeros, infinities and NaNs."""
    generator, dtype = np.random.default_rng(seed), DTYPES[dtype]
    bits = generator.integers(0, 1 << dtype.bits, dims, f"u{dtype.bytes}")
    x = np.where(generator.random(dims) < 0.3, generator.choice(bits.ravel()[:3], dims), bits).view(dtype.numpy)
    if dtype.is_float:
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype.numpy)
        x = np.where(generator.random(dims) < 0.2, generator.choice(special, dims), x)
        with np.errstate(invalid="ignore"):
            return x if has_nan else np.where(x != x, special[1], x)
    return x


def check(text, *arguments, **options):
    got, expected = hlocc.compile(text, cache=False, **options)(*arguments), hlocc.evaluate(text, *arguments)
    for x, y in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, expected)), strict=True):
        np.testing.assert_array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}"), strict=True)


def check_sort(dtypes, dims, body, dimension=-1, kept=None, **options):
    arguments = [awkward(t, dims, k, "TOTALORDER" in body) for k, t in enumerate(dtypes) if t != "iota"]
    check(sort_module(dtypes, dims, body, dimension, kept), *arguments, **options)


@pytest.mark.parametrize(
    "dims", [(1,), (2,), (32,), (33,), (4095,), (4096,), (9, 1), (3, 64), (3, 65), (21, 3), (8, 256), (8, 257)], ids=str
)
def test_every_length(dims):
    check_sort(["f32"], dims, like_jax("f32"))
    check_sort(["f32", "iota"], dims, like_jax("f32"), kept=1)
    check_sort(["f32", "f64", "iota"], dims, TOTAL)


@pytest.mark.parametrize("dims", [(11, 13), (301,)], ids=str)
@pytest.mark.parametrize("dtype", ["pred", "s4", "u4", "s8", "u16", "s32", "u32", "s64", "u64", "bf16", "f64"])
def test_every_kind_of_key(dtype, dims):
    check_sort([dtype], dims, LESS)
    check_sort([dtype, "iota"], dims, GREATER)


@pytest.mark.parametrize("dims", [(11, 13), (301,)], ids=str)
@pytest.mark.parametrize("dtype", ["f4e2m1fn", "f8e4m3fn", "f8e5m2fnuz", "f8e8m0fnu", "f16", "bf16", "f64"])
def test_total_order(dtype, dims):
    check_sort([dtype, "iota"], dims, TOTAL)


@pytest.mark.parametrize("dims", [(11, 13), (2, 301)], ids=str)
@pytest.mark.parametrize("dtypes", [("s8", "pred"), ("f32", "s16"), ("u8", "f64"), ("s64", "s64")], ids=str)
def test_several_keys(dtypes, dims):
    check_sort([*dtypes, "iota"], dims, LEXICOGRAPHIC)


@pytest.mark.parametrize("body", [SWAPPED, UNRECOGNISED], ids=["swapped", "unrecognised"])
@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_every_dimension(body, dimension):
    check_sort(["f32", "pred", "iota"], (5, 300, 9), body, dimension)


@pytest.mark.parametrize("options", [{"schedule": "plain"}, {"threads": 1}, {"threads": 3}, {"opt_level": 2}], ids=str)
@pytest.mark.parametrize("dims", [(1003, 17), (13, 700)], ids=str)
def test_schedules_and_threads(options, dims):
    check_sort(["bf16", "iota"], dims, like_jax("bf16"), **options)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_row_larger_than_the_cache(dtype):
    x = awkward(dtype, (400_003,), has_nan=False)
    positions = hlocc.compile(sort_module([dtype, "iota"], x.shape, LESS, kept=1), cache=False)(x)
    np.testing.assert_array_equal(positions, np.argsort(x, kind="stable"))


def test_digits_that_all_keys_share():
    text = sort_module(["s32", "iota"], (3, 500), LESS)
    x = np.random.default_rng(0).integers(0, 200, (3, 500), np.int32)
    check(text, x * np.array([[0], [1], [1 << 16]], np.int32))


@pytest.mark.parametrize("length", [2, 7, 100, 1025])
def test_a_comparator_that_is_no_order_gives_a_permutation(length):
    x = awkward("s32", (3, length))
    values, positions = hlocc.compile(sort_module(["s32", "iota"], x.shape, LOPSIDED), cache=False)(x)
    assert (np.sort(positions) == np.arange(length)).all()
    assert (np.take_along_axis(x, positions, -1) == values).all()


@pytest.mark.parametrize("dims", [(13, 6), (2, 400)], ids=str)
def test_loop_state_with_a_computed_operand(dims):
    array, state = f"s32{list(dims)}", f"(s32[], s32{list(dims)})"
    text = f"""{comparator(["s32", "s32"], LESS)}
    more {{
      state = {state} parameter(0)
      i = s32[] get-tuple-element(state), index=0
      three = s32[] constant(3)
      ROOT r = pred[] compare(i, three), direction=LT
    }}
    step {{
      state = {state} parameter(0)
      i = s32[] get-tuple-element(state), index=0
      x = {array} get-tuple-element(state), index=1
      one = s32[] constant(1)
      next = s32[] add(i, one)
      key = {array} multiply(x, x)
      s = ({array}, {array}) sort(key, x), dimensions={{1}}, is_stable=true, to_apply=precedes
      y = {array} get-tuple-element(s), index=0
      ROOT r = {state} tuple(next, y)
    }}
    ENTRY e {{
      zero = s32[] constant(0)
      x = {array} parameter(0)
      state = {state} tuple(zero, x)
      ROOT r = {state} while(state), condition=more, body=step
    }}"""
    check(text, awkward("s32", dims))


def top_k_module(dtype, dims, k, largest=True):
    kept = [*dims[:-1], k]
    return f"""ENTRY e {{
      x = {dtype}{list(dims)} parameter(0)
      ROOT r = ({dtype}{kept}, s32{kept}) topk(x), k={k}, largest={str(largest).lower()}
    }}"""


@pytest.mark.parametrize("dtype", ["f32", "bf16", "s64"])
@pytest.mark.parametrize(
    ("dims", "k"), [((19, 60), 2), ((119,), 1), ((120,), 16), ((3, 1001), 17), ((2, 1001), 900), ((5000,), 70)], ids=str
)
def test_top_k(dtype, dims, k):
    check(top_k_module(dtype, dims, k, largest=k % 2 == 0), awkward(dtype, dims))


def test_top_k_of_ordered_constant_and_periodic_rows():
    ramp = np.arange(1003, dtype=np.float32)
    noise = np.random.default_rng(0).normal(size=ramp.size).astype(np.float32)
    x = np.stack([ramp, -ramp, ramp * 0, ramp % 16, noise, np.full_like(ramp, -np.nan)])
    check(top_k_module("f32", x.shape, 16), x)


@pytest.mark.parametrize(
    ("text", "extents"),
    [
        (top_k_module("f32", (4, 100), 7), (7, 7)),
        (sort_module(["f32", "iota"], (9,), LESS, kept=1), (0, 9)),
        (sort_module(["f32", "iota"], (9,), LESS), (9, 9)),
    ],
    ids=["top-k", "argsort", "both"],
)
def test_extents_read(text, extents):
    (sort,) = (each for each in optimize(hlo.parse(hlo.read(text))).entry.instructions if each.opcode == "sort")
    assert sort["extents_read"] == extents


@pytest.mark.parametrize(
    ("body", "descending"),
    [
        (LESS, [False]),
        (SWAPPED, [True]),
        (LEXICOGRAPHIC, [False, True]),
        (LEXICOGRAPHIC.replace("compare(a0, b0), direction=EQ", "compare(a1, b1), direction=EQ"), None),
        (LESS.replace("b0", "a0"), None),
        (LESS.replace("b0", "b1"), None),
        (LOPSIDED, None),
    ],
    ids=["less", "swapped", "lexicographic", "other tie", "one side", "two operands", "lopsided"],
)
def test_keys_are_recognised(body, descending):
    module = hlo.parse(hlo.read(sort_module(["s32", "s32"], (2,), body)))
    keys = keys_of(module.entry.root["to_apply"])
    assert (keys and [key.is_descending for key in keys]) == descending


@pytest.mark.parametrize("length", range(2, 14))
def test_networks_sort_all_rows_of_zeros_and_ones(length):
    for wanted in (1, length // 2, length):
        x = np.arange(1 << length) >> np.arange(length)[:, np.newaxis] & 1
        expected = np.sort(x, axis=0)
        for low, high in exchanges(length, wanted):
            x[low], x[high] = x[low] & x[high], x[low] | x[high]
        assert (x[:wanted] == expected[:wanted]).all()
