"""What the tests of the GPU back end share."""

import subprocess

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility

from hlocc import compiler, hlo
from hlocc.checking.cases import Case
from hlocc.checking.differential import Contestant
from hlocc.checking.engines import run_on_emulated_gpu
from hlocc.options import Options


def normal(*dims, dtype=np.float32):
    return np.random.default_rng(dims).standard_normal(dims).astype(dtype)


def integers(low, high, *dims):
    return np.random.default_rng(dims).integers(low, high, dims, np.int32)


def hlo_of(function, *arguments):
    import jax

    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)


def for_gpu(text, **options):
    return compiler.listings(hlo.read(text), Options.resolve("cuda", {"sm": 80, **options}))


def check(function, *arguments):
    """Run a JAX function, or HLO, on the emulated GPU and compare it with the evaluator. Gives its compilation."""
    text = function if isinstance(function, str) else hlo_of(function, *arguments)
    assert Contestant("the GPU", run_on_emulated_gpu).problem(Case(text, arguments, {"target": "cuda"})) is None
    return for_gpu(text)


def steps_of(compilation):
    return compilation.scheduled[0]


def assemble(ptx, sm, folder):
    """Gives what ptxas says about each kernel."""
    (source := folder / "kernels.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), f"-arch=sm_{sm}", "-v", source, "-o", folder / "kernels.cubin"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    return outcome.stderr
