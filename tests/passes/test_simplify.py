"""Rewrites happen where they should, and never change a result."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import check, compilation, kernels, normal, plans, text_of, whole_numbers

import hlocc

AWKWARD = np.float32([0.0, -0.0, 1.5, -np.inf, np.inf, np.nan, 1e-45])


def opcodes(function, *arguments):
    plan = compilation(text_of(function, *arguments)).plan
    return [instruction.opcode for each in plans(plan) for instruction in each.computation.instructions]


@pytest.mark.parametrize(
    ("expression", "constant", "is_dropped"),
    [
        ("add(x, c)", "-0.0", True),
        ("add(c, x)", "0", False),
        ("subtract(x, c)", "0", True),
        ("subtract(c, x)", "0", False),
        ("multiply(c, x)", "1", True),
        ("multiply(x, c)", "0", False),
        ("subtract(x, x)", "0", False),
        ("divide(x, x)", "0", False),
        ("maximum(x, c)", "-inf", True),
        ("minimum(x, c)", "-inf", False),
    ],
)
def test_only_true_identities_are_dropped(expression, constant, is_dropped):
    text = f"""ENTRY main {{
      x = f32[7] parameter(0)
      k = f32[] constant({constant})
      c = f32[7] broadcast(k), dimensions={{}}
      ROOT y = f32[7] {expression}
    }}"""
    assert (not kernels(compilation(text).plan)) == is_dropped
    got, expected = hlocc.compile(text, cache=False)(AWKWARD), hlocc.evaluate(text, AWKWARD)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def test_equal_work_is_done_once_and_dead_work_never():
    found = opcodes(lambda x: (jnp.sin(x).sum() + jnp.sin(x).sum(), jnp.cos(x))[0], normal(99))
    assert (found.count("sine"), found.count("reduce"), found.count("cosine")) == (1, 1, 0)


def test_small_constants_fold():
    assert "exponential" not in opcodes(lambda x: x * jnp.exp(jnp.arange(5.0))[::-1], normal(5))


def test_an_initial_value_counts_once():
    check(lambda x, start: lax.reduce(x, start, lax.add, (1,)), whole_numbers(3, 100_000), np.float32(7))


def test_argmax_picks_the_first_nan_and_the_first_tie():
    x = np.zeros((3, 100), np.float32)
    x[0, [40, 17, 90]], x[1, [33, 64]], x[2] = np.nan, 5, -np.inf
    assert hlocc.compile(text_of(lambda x: x.argmax(1), x), cache=False)(x).tolist() == [17, 33, 0]


def test_invariant_work_and_packing_leave_the_loop():
    def function(w, x, n):
        return lax.fori_loop(0, n, lambda _, x: jnp.tanh(x @ jnp.sin(w).T), x)

    arguments = normal(96, 96) / 10, normal(12, 96), np.int32(3)
    plan = compilation(text_of(function, *arguments)).plan
    (body,) = (step.plans[1] for step in plan.steps if getattr(step, "plans", None))
    assert not {"sine", "copy"} & {instruction.opcode for instruction in body.computation.instructions}
    check(function, *arguments, exact=False)


def test_a_short_elementwise_loop_becomes_one_kernel():
    def function(x):
        return lax.fori_loop(0, 5, lambda i, x: x * 3 + i, x)

    x = whole_numbers(5000, dtype=np.int32)
    assert len(kernels(compilation(text_of(function, x)).plan)) == 1
    check(function, x)


def test_unused_loop_state_is_dropped():
    def function(x, n):
        return lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, jnp.sin(s[1]), s[2] + 1), (0, x, x))[2]

    assert "sine" not in opcodes(function, normal(9), np.int32(3))


@pytest.mark.parametrize("pattern", ["ik,jk->ij", "bik,bjk->bij"])
def test_a_product_and_its_transpose_are_one_dot(pattern):
    def both(x, y):
        product = jnp.einsum(pattern, x, y)
        return -product, jnp.swapaxes(product, -1, -2) + 1

    batch = (2,) * pattern.startswith("b")
    arguments = whole_numbers(*batch, 40, 9), whole_numbers(*batch, 5, 9)
    assert opcodes(both, *arguments).count("dot") == 1
    check(both, *arguments)


def test_negating_twice_is_nan_in_a_type_without_a_sign():
    text = "ENTRY e { x = f8e8m0fnu[3] parameter(0) y = f8e8m0fnu[3] negate(x) ROOT z = f8e8m0fnu[3] negate(y) }"
    result = hlocc.compile(text, cache=False)(np.ones(3, jnp.float8_e8m0fnu))
    assert np.isnan(result.astype(np.float32)).all()
