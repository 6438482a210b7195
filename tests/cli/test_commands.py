import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from programs import text_of

from hlocc.cli import run
from hlocc.cli.main import main

DOUBLE = """HloModule double
ENTRY main {
  x = f32[4] parameter(0)
  ROOT y = f32[4] add(x, x)
}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.hlo").write_text(DOUBLE)
    Path("two.hlo").write_text(DOUBLE + "// -----\n" + DOUBLE.replace("double", "square").replace("add", "multiply"))
    Path("bad.hlo").write_text(DOUBLE.replace("x, x", "x, z"))
    np.save("x.npy", np.arange(4, dtype=np.float32))
    np.save("wrong.npy", np.arange(4))


def hlocc(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_run_prints_and_checks():
    assert hlocc("run one.hlo x.npy") == "f32[4] [0. 2. 4. 6.]\n"
    assert hlocc("run two.hlo --check --threads 1").count("check passed") == 2


def test_a_failed_check_fails_the_command(monkeypatch):
    monkeypatch.setattr(run, "evaluate_module", lambda module, arguments: arguments[0])
    assert "result 0 at [1] is 2.0, expected 1.0" in hlocc("run one.hlo x.npy --check", status=1)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", ml_dtypes.bfloat16), ("f8e5m2", ml_dtypes.float8_e5m2)])
def test_narrow_types_survive_files(name, dtype):
    Path("narrow.hlo").write_text(DOUBLE.replace("f32", name))
    np.save("narrow.npy", np.arange(4).astype(dtype).view(f"V{np.dtype(dtype).itemsize}"))
    hlocc("run narrow.hlo narrow.npy --output twice.npz")
    hlocc("run narrow.hlo twice.npz --output four.npy")
    assert np.load("four.npy").view(dtype).tolist() == [0, 4, 8, 12]


@pytest.mark.parametrize(
    ("stage", "expected"), [("hlo", "HloModule"), ("kernel", "add"), ("llvm", "fadd"), ("asm", "hlocc_main:")]
)
def test_emit(stage, expected):
    assert expected in hlocc(f"emit one.hlo --stage {stage}")


def test_emit_several_modules_and_object_files():
    first, second = hlocc("emit two.hlo --stage opt-llvm -O 2").split("; -----")
    assert "fmul" in second
    assert "hlocc_main" in first
    hlocc("emit two.hlo --stage obj --module 1 -o out.o")
    assert Path("out.o").read_bytes().startswith(b"\x7fELF")


def test_bench_fills_elided_constants_and_races_xla():
    Path("elided.hlo").write_text(DOUBLE.replace("ROOT", "c = f32[4] constant({...})\nROOT").replace("x, x", "x, c"))
    assert "XLA's time over hlocc's" in hlocc("bench elided.hlo --against xla --seconds 0")


def test_xla_can_run_lapack_calls_in_a_process_that_has_traced_none():
    Path("solve.hlo").write_text(text_of(jnp.linalg.cholesky, np.eye(4, dtype=np.float32)))
    command = [Path(sys.executable).with_name("hlocc"), "bench", "solve.hlo", "--against", "xla", "--seconds", "0"]
    assert "XLA's time over hlocc's" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.hlo", "cannot read missing.hlo"),
        ("run bad.hlo", "bad.hlo:4:"),
        ("run one.hlo wrong.npy", "parameter 0 (x) expects f32[4], got s64[4]"),
        ("run one.hlo x.npy x.npy", "the files hold 2"),
        ("run one.hlo one.hlo", "not a whole .npy"),
        ("run one.hlo --threads none", "whole number"),
        ("run one.hlo --output nowhere/out.npz", "cannot write nowhere/out.npz"),
        ("run two.hlo --output out.npz", "--module N"),
        ("run two.hlo --module 2", "no module 2"),
        ("emit bad.hlo -o one.hlo", "bad.hlo:4:"),
    ],
)
def test_errors_are_messages_and_leave_files_alone(line, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in hlocc(line, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_help_imports_nothing_heavy():
    code = "import sys; from hlocc.cli.main import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "bench" in words
    assert not {"numpy", "llvmlite", "jax"} & set(words)
