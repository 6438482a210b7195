"""Sharded JAX programs on four hlocc devices, beside the same on four of XLA's."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).with_name("jax_programs.py")
COMPARED = ("shard_map_matmul", "pmap_collectives", "sharded_gradient", "unusual_devices", "callbacks")
COMPARED += ("parallel_chains",)


def test_values_and_shards_are_those_of_stock_jax(tmp_path_factory):
    def run(platform, *names):
        path = tmp_path_factory.mktemp(platform) / "results.npz"
        command = [sys.executable, PROGRAMS, path, *names]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": platform}, check=True, timeout=600)
        return dict(np.load(path))

    ours, stock = run("hlocc", "after_mishaps", *COMPARED), run("cpu", *COMPARED)
    assert (ours["kind"], stock["kind"]) == ("hlocc", "cpu")
    assert {key.split()[0] for key in stock} == {"kind", *COMPARED}
    for key in stock.keys() - {"kind"}:
        if key.endswith("shards"):
            assert ours[key] == stock[key], key
        else:
            np.testing.assert_allclose(ours[key], stock[key], rtol=1e-4, atol=1e-5, err_msg=key)
    assert ours["after_mishaps 0"].tolist() == [4] * 4
