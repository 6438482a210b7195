"""Each program in examples/clients agrees with stock JAX. JAX picks its back end once, so each run is a process."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

CHILD = """
import runpy, jax, numpy
results = runpy.run_path({example!r})["prepare"](**{sizes!r})()
numpy.savez({saved!r}, device=jax.devices()[0].device_kind, **results)
"""


@pytest.fixture
def on_both(tmp_path):
    def results(name, platform, sizes):
        saved = tmp_path / f"{platform}.npz"
        program = CHILD.format(example=str(ROOT / "examples/clients" / f"{name}.py"), sizes=sizes, saved=str(saved))
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": platform}, check=True)
        found = dict(np.load(saved))
        assert found.pop("device") == platform
        assert all(np.isfinite(array).all() for array in found.values())
        return found

    return lambda name, **sizes: (results(name, "hlocc", sizes), results(name, "cpu", sizes))


@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [
        # An adaptive solver's steps depend on rounding, so two runs agree only to about the solver's own tolerance.
        pytest.param("neural_ode", {"batch": 4}, 1e-6, marks=pytest.mark.long),
        ("stiff_ode", {"duration": 10.0}, 1e-6),
        ("nuts", {"draws": 20}, 1e-6),  # too few for rounding to have sent the chains different ways
        ("cnn", {"steps": 4, "batch": 8}, 1e-4),
        ("transformer", {"steps": 4, "batch": 2}, 1e-4),
        pytest.param("mjx_hopper", {"hoppers": 3, "steps": 70}, 1e-3, marks=pytest.mark.long),  # until they land
        ("gpt2", {"count": 12}, 0),
    ],
)
def test_agrees_with_stock_jax(on_both, name, sizes, tolerance):
    ours, theirs = on_both(name, **sizes)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        np.testing.assert_allclose(ours[key], expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=key)
