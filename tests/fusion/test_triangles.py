"""Dots of which only a triangle is computed."""

import jax.numpy as jnp
import pytest
from programs import check, compilation, kernels, text_of
from programs import whole_numbers as numbers

from hlocc.checking.engines import runnable_cpus

Q, K = numbers(2, 201, 70), numbers(2, 223, 70)


def under(mask, fills_first=False):
    def function(q, k):
        return jnp.where(mask(), -9, q @ k.mT / 2) if fills_first else jnp.where(mask(), q @ k.mT / 2, -9)

    return function, Q, K


TRIANGLES = {
    "rows with rows": (lambda a: a @ a.T, numbers(133, 301)),
    "columns with columns": (lambda a: a.T @ a - 1, numbers(133, 301)),
    "a batch": (lambda a: jnp.einsum("bki,bkj->bij", a, a), numbers(3, 130, 131)),
    "causal": under(lambda: jnp.tril(jnp.ones((201, 223), bool))),
    "shifted": under(lambda: jnp.triu(jnp.ones((201, 223), bool), 37)),
    "inverted": under(lambda: jnp.tril(jnp.ones((201, 223)), -21) == 0, fills_first=True),
    "strict": under(lambda: jnp.arange(201)[:, None] < jnp.arange(223)),
    "what the mask leaves": under(lambda: jnp.arange(201)[:, None] > jnp.arange(223), fills_first=True),
    "transposed": (lambda q, k: jnp.tril((q @ k.mT + 1).mT, 5), Q, K),
}
WHOLES = {
    "not symmetric": (lambda a: (a @ a, a[1:] @ a[:-1].T), numbers(140, 140)),
    "used outside its mask too": (lambda q, k: (jnp.tril(q @ k.mT), q @ k.mT), Q, K),
    "a mask that is always true": under(lambda: jnp.tril(jnp.ones((201, 223))) >= 0),
    "a steeper mask": under(lambda: 2 * jnp.arange(201)[:, None] < jnp.arange(223)),
}


def has_triangle(*case):
    stages = (stage for kernel in kernels(compilation(text_of(*case)).plan) for stage in kernel.stages)
    return any("triangle" in root.instruction.attributes for stage in stages for root in stage.roots)


@pytest.mark.parametrize("name", TRIANGLES | WHOLES)
def test_only_what_is_needed_is_computed(name):
    case = (TRIANGLES | WHOLES)[name]
    assert has_triangle(*case) == (name in TRIANGLES)
    for cpu in runnable_cpus() or [None]:
        check(*case, cpu=cpu, threads=3)
