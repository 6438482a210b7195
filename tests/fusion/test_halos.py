"""Producers are computed tile by tile, with margins, inside the kernels that read around each element."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import check, compilation, kernels, text_of
from programs import whole_numbers as numbers


def smooth(x):
    padded = jnp.pad(x, 1, constant_values=3)
    return (padded[2:, 1:-1] + padded[:-2, 1:-1] - padded[1:-1, 2:] * padded[1:-1, :-2]) % 5


def interior(x):
    return x.at[1:-1, 1:-1].set(jnp.maximum(x[2:, 1:-1] - x[:-2, 1:-1], x[1:-1, 2:] - x[1:-1, :-2]))


def convolve(x, w, stride=1):
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def differences(x):
    y = x * x % 7
    return y[9:] - y[:-9]


CASES = {
    "a chain of stencils": (lambda x: smooth(smooth(interior(x))), numbers(2003, 301)),
    "one long row": (differences, numbers(1_000_003)),
    "padding for a convolution": (convolve, numbers(2, 70, 61, 48), numbers(3, 3, 48, 32)),
    "padding for a strided convolution": (
        lambda x, w: convolve(x, w, 2),
        numbers(4, 141, 30, 48),
        numbers(5, 3, 48, 64),
    ),
    "time steps": (lambda x: lax.fori_loop(0, 12, lambda _, x: interior(x) % 9, x), numbers(32_001, 400)),
}


@pytest.mark.parametrize("name", CASES)
def test_margins_are_recomputed(name):
    assert any(kernel.recomputed for kernel in kernels(compilation(text_of(*CASES[name])).plan))
    check(*CASES[name], threads=3)


@pytest.mark.parametrize("margin", [1, 3, 700])
def test_tiles_beyond_the_array_read_nothing_outside_it(margin):
    def function(x):
        y = jnp.pad((x * x % np.float32(7))[5:-9], ((margin, margin), (0, 0)))
        return y[2:] - y[:-2]

    check(function, numbers(3001, 200), threads=3)
