"""Loops and branches stay on the device: in one persistent kernel, or in a graph's conditional nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulating import check, normal, steps_of
from jax import lax

from hlocc.gpu.launches import Branch, Launch, Loop

LARGE = 1400 * 1024  # elements; too many for a persistent kernel


def loop_kernel(compilation):
    (launch,) = (step for step in steps_of(compilation) if isinstance(step, Launch) and step.kernel == "loop")
    return launch


def test_small_state_stays_in_one_block():
    def forward(transition, emissions):
        def step(alpha, emission):
            alpha = jax.nn.logsumexp(alpha[:, None] + transition, 0) + emission
            return alpha, alpha

        return lax.scan(step, emissions[0], emissions[1:])

    assert loop_kernel(check(forward, normal(32, 32), normal(12, 32))).blocks == 1


def test_larger_state_is_shared_by_blocks_that_wait_for_each_other():
    def descend(x, q):
        return lax.fori_loop(0, 9, lambda _, q: q - 1e-4 * (jnp.tanh(x @ q) @ x), q)

    assert loop_kernel(check(descend, normal(3000, 25), normal(25))).is_cooperative


def test_nested_loops_and_branches_in_one_kernel():
    def step(i, x):
        x = lax.switch(i % 4, [lambda x: x[::-1], lambda x: x + x.max(), lambda x: jnp.roll(x, 700)], x)
        return lax.fori_loop(0, i, lambda _, x: lax.cond(x[5] > 0, jnp.negative, lambda x: x[::-1] + 1, x), x)

    for size in (9, 9000):
        loop_kernel(check(lambda x, n: lax.fori_loop(0, n, step, x), normal(size), np.int32(6)))


@pytest.mark.parametrize("trips", [0, 3, 4])
def test_large_state_goes_back_and_forth_without_copies(trips):
    def repeat(x, n):
        return lax.fori_loop(0, n, lambda _, x: x[::-1] + x, x)

    (loop,) = (step for step in steps_of(check(repeat, normal(LARGE), np.int32(trips))) if isinstance(step, Loop))
    assert isinstance(loop.body[-1], Branch)


@pytest.mark.parametrize("choice", [0, 1, 7])
def test_large_branches_are_nodes_of_the_graph(choice):
    def branch(x, k):
        return lax.switch(k, [jnp.abs, lambda x: lax.cond(x[0] > 0, jnp.negative, jnp.floor, x), jnp.ceil], x)

    assert any(isinstance(step, Branch) for step in steps_of(check(branch, normal(LARGE), np.int32(choice))))


def test_a_library_call_in_a_loop():
    def power(x, n):
        return lax.fori_loop(0, n, lambda _, y: jnp.tanh(y @ x), x)

    assert any(isinstance(step, Loop) for step in steps_of(check(power, normal(210, 210) / 15, np.int32(3))))
