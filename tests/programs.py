"""Helpers for tests that write their programs in JAX."""

import jax
import numpy as np

import hlocc
from hlocc import hlo
from hlocc.checking.agreement import disagreement
from hlocc.compiler import Compilation
from hlocc.fusion.kernel import Kernel
from hlocc.options import Options


def whole_numbers(*shape, dtype=np.float32, seed=0, reach=4):
    """Small integers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-reach, reach + 1, shape).astype(dtype)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def text_of(function, *arguments, **jit_options):
    lowered = jax.jit(function, keep_unused=True, **jit_options).lower(*arguments)
    return lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)


def check(function, *arguments, exact=True, **options):
    """Compiled code gives what the evaluator gives."""
    text, leaves = text_of(function, *arguments), jax.tree.leaves(arguments)
    got, expected = hlocc.compile(text, cache=False, **options)(*leaves), hlocc.evaluate(text, *leaves)
    assert disagreement(got, expected) is None
    if exact:
        for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def compilation(text, **options):
    return Compilation(hlo.read(text), Options.resolve("cpu", options))


def plans(plan):
    yield plan
    for step in plan.steps:
        for inner in getattr(step, "plans", ()):
            yield from plans(inner)


def kernels(plan):
    return [step for each in plans(plan) for step in each.steps if isinstance(step, Kernel)]
