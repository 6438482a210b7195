"""Dots that skip known zeros give what the dense ones do, NaN and signed zeros included."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import compilation, text_of
from programs import whole_numbers as numbers

import hlocc


def differences(n):
    return jnp.eye(n, k=2) - 2 * jnp.eye(n, k=-1)


def doubled(x):
    return jax.image.resize(x, (2 * x.shape[0], 2 * x.shape[1], *x.shape[2:]), "linear")


LITERAL = np.tril(np.triu(numbers(90, 100), -1), 3) * (np.arange(90) != 7)[:, None].astype(np.float32)
AT = np.random.default_rng(0).integers(-3, 303, 400, dtype=np.int32)
CASES = {
    "resize": (doubled, (80, 90, 3)),
    "gradient of a resize": (lambda x: jax.vjp(doubled, x[::2, ::2])[1](x)[0], (128, 128, 8)),
    "differences on the left": (lambda x: differences(100) @ x, (100, 30)),
    "differences on the right": (lambda x: x @ differences(100), (30, 100)),
    "differences in a loop": (lambda x: jax.lax.fori_loop(0, 9, lambda _, y: differences(300) @ x - y, x), (300,)),
    "a literal with an empty row": (lambda x: jnp.einsum("mk,akb->abm", LITERAL, x), (3, 100, 9)),
    "rows picked": (lambda x, at: jax.nn.one_hot(at.reshape(20, 20), 300) @ x, (300, 9), AT),
    "columns picked": (lambda x, at: x @ jax.nn.one_hot(at, 100, axis=0), (9, 100), AT),
    "rows summed": (lambda x, at: jax.nn.one_hot(at, 300).T @ x, (400, 9), AT),
    "columns summed": (lambda x, at: x @ jax.nn.one_hot(at, 200, dtype=jnp.bfloat16), (9, 400), AT),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_dense_dot(name):
    function, shape, *others = CASES[name]
    text = text_of(function, numbers(*shape), *others)
    exe, random = hlocc.compile(text, cache=False), np.random.default_rng(0)
    assert " dot(" not in exe.hlo
    for corners in ([], [np.inf], [np.nan], [np.inf, -np.inf, np.inf]):
        x = -numbers(*shape)
        x.flat[random.integers(0, x.size, len(corners))] = corners
        got, expected = exe(x, *others), hlocc.evaluate(text, x, *others)
        np.testing.assert_array_equal(got, expected)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize(
    "function",
    [lambda x, at: jnp.tri(400) @ x, lambda x, at: (at[:, None] >= jnp.arange(400)).astype(x.dtype) @ x],
    ids=["a triangle", "many hot"],
)
def test_other_matrices_stay_dense(function):
    assert " dot(" in compilation(text_of(function, numbers(400, 30), AT)).hlo
