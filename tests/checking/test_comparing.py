"""Arguments, agreement and slack."""

import numpy as np
import pytest

from hlocc import hlo
from hlocc.checking.agreement import EXACT, disagreement
from hlocc.checking.arguments import fill_elided, random_arguments
from hlocc.checking.cases import Case
from hlocc.checking.graphs.themes import TYPES
from hlocc.checking.slack import estimate
from hlocc.reference import evaluate_module


def f32(*values):
    return np.array(values, np.float32)


def module_of(body):
    add = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }"
    return Case(f"HloModule m\n{add}\nENTRY main {{\n{body}\n}}", []).module


@pytest.mark.parametrize("dtype", TYPES)
def test_random_arguments_fit_and_repeat(dtype):
    module = module_of(f"ROOT x = ({dtype}[], ({dtype}[5,7], {dtype}[0])) parameter(0)")
    [first], [again], [other] = (random_arguments(module, seed) for seed in (1, 1, 2))
    assert disagreement(evaluate_module(module, [first]), again, [EXACT] * 3) is None
    assert dtype == "s1" or disagreement(first, other, [EXACT] * 3)


def test_elided_constants_are_filled():
    filled = fill_elided(module_of("c = f32[50] constant({...})  ROOT r = f32[50] negate(c)"), seed=3)
    assert len(set(evaluate_module(filled, []))) == 50
    assert "{...}" not in hlo.to_text(filled)


@pytest.mark.parametrize(
    ("got", "expected", "message"),
    [
        (f32(1, 2.1), f32(1, 2), "result 0 at [1] is 2.0999999046325684, expected 2.0 (1 of 2 elements differ)"),
        (f32(np.nan), f32(1), "is nan"),
        (f32(1e38), f32(np.inf), "expected inf"),
        (np.array([2**62 + 1]), np.array([2**62]), "4611686018427387905"),
        (f32(1), np.array([1.0]), "is float32[1], expected float64[1]"),
        ((f32(1), f32(1)), f32(1), "2 results, expected 1"),
    ],
)
def test_disagreements(got, expected, message):
    assert message in disagreement(got, expected)


def test_rounding_and_nan_agree_but_zeros_differ_when_exact():
    assert disagreement(f32(1.00001, np.nan, np.inf, 0), f32(1, -np.nan, np.inf, -0.0)) is None
    assert disagreement(f32(0), f32(-0.0), [EXACT])


SUM = "x = f32[3] parameter(0)  z = f32[] constant(0)  ROOT r = f32[] reduce(x, z), dimensions={0}, to_apply=add"


def test_sums_of_small_whole_numbers_have_no_slack():
    [total] = estimate(module_of(SUM), [f32(1, 2, 3)])
    assert (total.value, total.slack) == (6, None)


def test_the_slack_of_a_sum_covers_every_order():
    x = f32(1e4, 0.1, -1e4)
    [total] = estimate(module_of(SUM), [x])
    assert 0 < abs((x[0] + x[1]) + x[2] - total.value) <= total.slack < 0.02


def test_a_jump_is_in_doubt_only_where_an_error_reaches_it():
    module = module_of("x = f32[2] parameter(0)  e = f32[2] exponential(x)  ROOT r = f32[2] floor(e)")
    [floored] = estimate(module, [f32(np.log(2), 1)])
    assert floored.bounds[0] >= 1 and floored.bounds[1] == 0


def test_the_bits_of_a_computed_nan_are_open():
    module = module_of("x = f32[2] parameter(0)  d = f32[2] subtract(x, x)  ROOT r = s32[2] bitcast-convert(d)")
    [bits] = estimate(module, [f32(np.inf, 1)])
    assert bits.bounds.tolist() == [np.inf, 0]
