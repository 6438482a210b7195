"""Other people's programs, and random ones: right on the emulated GPU, and PTX that ptxas takes."""

import runpy

import pytest
from emulating import assemble, for_gpu
from support import SHARED, needs_shared

from hlocc import hlo
from hlocc.checking import differential
from hlocc.checking.emulation import emulated_gpu
from hlocc.checking.graphs import random_case
from hlocc.gpu.as_written import kernels_as_written
from hlocc.llvm.nvptx import gpu_machine
from hlocc.llvm.whole import WholeModule
from hlocc.options import Options

CAPABILITIES = (70, 80, 90)


@needs_shared
def test_a_sample_of_the_conformance_cases(monkeypatch):
    monkeypatch.setattr("sys.argv", ["run.py", "--target=cuda", "--every=8"])
    with emulated_gpu(), pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(SHARED / "conformance" / "run.py"), run_name="__main__")


@needs_shared
def test_the_emitter_tests_of_xla_assemble(tmp_path):
    paths = sorted((SHARED / "hlo").glob("gputest_*.hlo"))
    for number, module in enumerate(module for path in paths for module in hlo.parse_all(hlo.read(path))):
        machine = gpu_machine(sm := CAPABILITIES[number % 3])
        whole = WholeModule(kernels_as_written(module, machine), machine, Options.resolve("cuda", {}))
        assert whole.functions
        assemble(whole.assembly, sm, tmp_path)


def test_random_programs_agree_with_the_evaluator():
    assert not [outcome for outcome in differential.run(count=60, target="cuda") if outcome.findings]


@pytest.mark.parametrize("sm", CAPABILITIES)
def test_random_programs_assemble(sm, tmp_path):
    for seed in range(sm, sm + 8):
        assemble(for_gpu(random_case(seed).text, sm=sm).assembly, sm, tmp_path)
