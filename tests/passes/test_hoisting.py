"""What leaves a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import check, compilation, kernels, plans, text_of
from programs import whole_numbers as numbers


def largest_written_in_loops(function, *arguments):
    _, *inner = plans(compilation(text_of(function, *arguments)).plan)
    return max(output.size for plan in inner for kernel in kernels(plan) for output in kernel.outputs)


def column_sums(trips):
    return lambda x: lax.fori_loop(-2, trips, lambda k, total: total + x[:, k] * k, x[:, 0])


@pytest.mark.parametrize("shape", [(50, 40), (50, 40, 2)])
def test_a_loop_that_reads_most_columns_reads_them_as_rows(shape):
    x = numbers(*shape)
    assert "[40,50" in compilation(text_of(column_sums(45), x)).hlo
    assert "[40,50" not in compilation(text_of(column_sums(9), x)).hlo
    check(column_sums(45), x)


def test_a_fixed_matrix_is_laid_out_for_lapack_once():
    def function(a, b):
        return lax.fori_loop(0, 20, lambda _, x: jax.scipy.linalg.solve_triangular(a, jnp.sign(x) + b), b)

    arguments = (numbers(60, 60) / 64 + 2 * np.eye(60)).astype(np.float32), numbers(60) + 0.5
    assert largest_written_in_loops(function, *arguments) == 60
    check(function, *arguments, exact=False)
