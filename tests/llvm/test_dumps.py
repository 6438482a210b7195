import re

import numpy as np
import pytest

import hlocc

PROGRAM = """HloModule model
ENTRY main {
  x = f32[64] parameter(0)
  once = f32[64] negate(x)
  twice = f32[64] negate(once)
  ROOT y = f32[64] multiply(twice, twice)
}"""


def dumped(folder, number=0):
    return {path.name.split(".", 2)[2]: path.read_bytes() for path in folder.glob(f"hlocc_{number:04}.model.*")}


def test_every_stage_is_written_even_if_the_program_is_cached(tmp_path):
    hlocc.compile(PROGRAM)
    exe = hlocc.compile(PROGRAM, dump_to=tmp_path / "new" / "folder", opt_level=2)
    files = dumped(tmp_path / "new" / "folder")
    assert b"negate" in files["before_optimizations.txt"]
    assert files["after_optimizations.txt"].decode() == exe.hlo
    assert b"y f32[64]: result 0, 256 bytes" in files["after_optimizations-buffer-assignment.txt"]
    assert b"alloca" in files["ir-no-opt.ll"]
    assert files["ir-with-opt.ll"].decode() == exe.optimized_llvm_ir
    assert files["obj-file.o"] == exe.object_code and exe.object_code.startswith(b"\x7fELF")
    assert files["obj-file.s"].decode() == exe.assembly and "hlocc_main:" in exe.assembly
    assert re.search(rb"\d\.\d+ .* SLPVectorizerPass", files["llvm-passes.txt"])
    assert re.search(rb"\d\.\d+ .* Instruction Selection", files["llvm-codegen-passes.txt"])


def test_hlo_is_written_after_each_pass_that_changed_it(tmp_path):
    hlocc.compile(PROGRAM, dump_to=tmp_path)
    files = dumped(tmp_path)
    steps = {name[3:]: files[name].decode() for name in sorted(files) if name[0].isdigit()}
    assert "negate" not in steps["after_simplify.txt"]
    assert "after_hoist-invariants.txt" not in steps
    assert len(set(steps.values())) == len(steps)
    for text in steps.values():
        assert np.all(np.equal(hlocc.evaluate(text, np.full(64, 3, np.float32)), 9))


def test_the_default_is_the_short_pipeline(tmp_path):
    hlocc.compile(PROGRAM, dump_to=tmp_path)
    passes = dumped(tmp_path)["llvm-passes.txt"]
    assert b"InstCombinePass" in passes and b"Vectorize" not in passes and b"LICM" not in passes


def test_compiles_do_not_overwrite_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    hlocc.compile(PROGRAM)
    hlocc.compile(PROGRAM.replace("multiply", "add"))
    assert b"fmul" in dumped(tmp_path, 0)["ir-with-opt.ll"] and b"fadd" in dumped(tmp_path, 1)["ir-with-opt.ll"]


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hlocc.Error, match="cannot dump to"):
        hlocc.compile(PROGRAM, dump_to=tmp_path / "file")


def test_passes_can_be_disabled_by_xlas_names(monkeypatch):
    assert "negate" not in hlocc.compile(PROGRAM).hlo
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=not-ours,algsimp")
    exe = hlocc.compile(PROGRAM)
    assert "negate" in exe.hlo
    assert exe(np.full(64, 3, np.float32))[0] == 9
