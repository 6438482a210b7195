"""A trip that changes a few rows of a large array costs only those rows, and changes no bit of the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import compilation, kernels, normal, text_of

import hlocc

X = normal(400, 3)
X[::7] = -0.0
ROWS = np.int32([5, 7, 5, 399, 0, 14, 1000, 7, 3, 5])


def most_points_in_a_trip(text):
    bodies = [step.plans[1] for step in compilation(text).plan.steps if hasattr(step, "plans")]
    return max(stage.points for body in bodies for kernel in kernels(body) for stage in kernel.stages)


def assert_same_bits(text, *arguments):
    got, expected = hlocc.compile(text, cache=False)(*arguments), hlocc.evaluate(text, *arguments)
    np.testing.assert_array_equal(got.view(np.uint32), expected.view(np.uint32))


def gradient_of(read):
    def total(x, rows):
        return lax.scan(lambda s, i: (s * 0.7 + read(x, i), None), jnp.zeros(3), rows)[0].sum()

    return jax.grad(total)


def scan_of(step):
    return lambda x, rows: lax.scan(lambda x, i: (step(x, i), None), x, rows)[0]


SPARSE = {
    "gradient of a row": gradient_of(lambda x, i: x[i]),
    "gradient of rows that may be one": gradient_of(lambda x, i: x[i] * 0.3 - x[5] * 1.7 + x[i // 2] * 0.1),
    "gradient of a gather with repeats": gradient_of(lambda x, i: (x[i // jnp.arange(1, 5)] * 0.3).sum(0)),
    "sum onto an argument": scan_of(lambda x, i: x + jnp.zeros_like(x).at[i].add(0.3)),
    "update unless": scan_of(lambda x, i: jnp.where(i > 5, x, x.at[i].add(1))),
    "one update or another": scan_of(lambda x, i: jnp.where(i > 5, x.at[i].add(x[1]), x.at[1].set(x[i % 9]))),
    "two updates if": scan_of(lambda x, i: jnp.where(i > 5, x.at[i].add(1).at[i + 1].set(2), x)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_only_rows_are_touched(name):
    text = text_of(SPARSE[name], X, ROWS)
    assert most_points_in_a_trip(text) < len(X)
    assert_same_bits(text, X, ROWS)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i: -(x + jnp.zeros_like(x).at[i].add(1)),
        lambda x, i: x.at[i + 1].set(-0.0) + jnp.zeros_like(x).at[i].add(1),
        lambda x, i: x + jnp.full_like(x, -0.0).at[i].add(1),
        lambda x, i: x + jnp.zeros_like(x).at[i].add(jnp.signbit(x[i + 2]).astype(x.dtype)),
    ],
)
@pytest.mark.parametrize("start", [lambda x: x, jnp.zeros_like])
def test_negative_zeros_in_the_state(step, start):
    assert_same_bits(text_of(lambda x, rows: scan_of(step)(start(x), rows), X, ROWS), X, ROWS)
