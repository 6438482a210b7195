"""Real MPI jobs on this machine, over shared memory."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from collective_cases import SUM
from support import ROOT, require_tools

PROGRAMS = Path(__file__).with_name("rank_programs.py")
HLOCC = Path(sys.executable).with_name("hlocc")
LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")

OPEN_MPI = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"
SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "UCX_TLS": "self,sm",
}
MPICH = "mpirun.mpich -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1"


def launch(launcher, *arguments, **environment):
    require_tools(launcher.split()[0])
    environment = os.environ | SETTINGS | {"PYTHONPATH": str(ROOT / "tests")} | environment
    command = ["timeout", "300", *launcher.split(), *map(str, arguments)]
    job = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert job.returncode != 124, "the job hung"
    return job.returncode, job.stdout + job.stderr


def open_mpi(*arguments):
    return launch(OPEN_MPI, *arguments, MPI4PY_LIBMPI="libmpi.so.40")


def test_four_ranks_agree_with_the_evaluator_and_train_as_one_process_does():
    status, output = open_mpi("-n", 4, sys.executable, PROGRAMS, "all_is_well")
    assert (status, output.count("all is well")) == (0, 4), output


def test_the_command_runs_on_mpich(tmp_path):
    (tmp_path / "libmpi.so.12").symlink_to(LIBRARIES / "libmpich.so.12")  # mpi4py's name for it, and Debian's
    (tmp_path / "m.hlo").write_text(
        SUM.replace(
            "ROOT all = tuple(r)",
            """g = f32[6] all-gather(x), dimensions={0}
            d = f32[6] all-to-all(g), dimensions={0}
            p = f32[3] collective-permute(x), source_target_pairs={{0,1},{1,0}}
            ROOT all = tuple(r, d, p)""",
        )
    )
    command = HLOCC, "run", tmp_path / "m.hlo", "--check"
    status, output = launch(MPICH, "-n", 2, *command, MPI4PY_LIBMPI="libmpi.so.12", LD_LIBRARY_PATH=str(tmp_path))
    assert (status, output.count("check passed")) == (0, 1), output


def test_each_rank_has_its_own_files(tmp_path):
    (tmp_path / "sum.hlo").write_text(SUM)
    for rank in range(2):
        np.save(tmp_path / f"x{rank}.npy", np.full(3, rank + 1, np.float32))
    files = tmp_path / "sum.hlo", tmp_path / "x{device}.npy", "-o", tmp_path / "y{device}.npy"
    assert open_mpi("-n", 2, HLOCC, "run", *files) == (0, "")
    assert [np.load(tmp_path / f"y{rank}.npy").tolist() for rank in range(2)] == [[3, 3, 3]] * 2

    (tmp_path / "x1.npy").unlink()
    status, output = open_mpi("-n", 2, HLOCC, "run", *files)
    assert status and "rank 1: error: cannot read" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("one_is_killed", "exited on signal 9"),
        ("one_raises", "rank 1 ended with an exception"),
        ("one_leaves", "rank 0 waits in a sum of 12 bytes in case, but rank 1 has left"),
        ("they_part_ways", "while ranks that it needs wait for it"),
    ],
)
def test_a_job_that_cannot_go_on_ends_with_a_message(program, message):
    status, output = open_mpi("-n", 2, sys.executable, PROGRAMS, program)
    assert status and message in output, output
