"""Loops over arrays that outgrow the caches, on a machine whose caches are made small."""

import dataclasses
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import check, compilation, text_of
from programs import whole_numbers as numbers

import hlocc
from hlocc import compiler
from hlocc.cpu import streaming


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    actual = compiler.machine_for
    sizes = {"l2_bytes": 1 << 16, "l3_bytes": 1 << 18}
    monkeypatch.setattr(compiler, "machine_for", lambda options: dataclasses.replace(actual(options), **sizes))
    monkeypatch.setattr(streaming, "CACHE_PER_THREAD", 0)


BYPASSING = {
    "flat": (lambda x: 1 - x, numbers(900_001)),
    "odd rows": (lambda x, y: x + y, numbers(301, 1031), numbers(1031)),
    "short rows": (lambda x, y: x + y, numbers(9001, 48), numbers(48)),
    "two types": (lambda x: (x * 2, x.astype(jnp.bfloat16), x > 0), numbers(703, 1003)),
    "reversed": (lambda x: x[::-1, ::-1], numbers(301, 1031)),
    "pieces": (lambda x: jnp.pad(jnp.concatenate([x, -x], 1), 3), numbers(201, 1031)),
    "woven": (lambda x: jnp.stack([x, -x, x * x], 1), numbers(200_003)),
    "last of several stages": (lambda x: x - x.max(1, keepdims=True), numbers(301, 1031)),
}
SUMS = {
    "everything": (jnp.sum, numbers(1_200_007)),
    "long rows": (lambda x: x.max(1), numbers(9, 70_001, reach=99_999)),
    "middling rows": (lambda x: x.sum(1), numbers(1203, 1031)),
    "short rows": (lambda x: x.sum(1), numbers(30_001, 50)),
    "columns": (lambda x: x.sum(0), numbers(9001, 203)),
}


@pytest.mark.parametrize("name", BYPASSING)
def test_far_results_bypass_the_caches(name):
    assert ("!nontemporal" in compilation(text_of(*BYPASSING[name])).llvm_ir) == (platform.machine() == "x86_64")
    check(*BYPASSING[name], threads=3)


@pytest.mark.parametrize("name", SUMS)
def test_streams_take_each_term_once(name):
    check(*SUMS[name], threads=3)


@pytest.mark.parametrize("offset", [1, 4])
def test_a_result_need_only_be_aligned_to_its_elements(offset):
    function, x = BYPASSING["flat"]
    result = np.zeros(x.size + offset, x.dtype)[offset:]
    hlocc.compile(text_of(function, x), cache=False).run_into([x], [result], hlocc.runtime.arrays.aligned_bytes)
    np.testing.assert_array_equal(result, function(x))


@pytest.mark.parametrize(
    ("function", "size", "options"),
    [(jnp.negative, 9000, {}), (jnp.negative, 900_000, {"donate_argnums": 0}), (jnp.transpose, (900, 1000), {})],
    ids=["small", "in place", "short runs"],
)
def test_other_results_stay_in_the_caches(function, size, options):
    x = jax.ShapeDtypeStruct(np.atleast_1d(size).tolist(), np.float32)
    assert "!nontemporal" not in compilation(text_of(function, x, **options)).llvm_ir


def test_a_sum_of_one_term_in_each_tile_never_steps_back():
    check(lambda x: x.sum(0), numbers(5, 100_001), threads=3)
