import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from support import require_tools

import hlocc
from hlocc.cli.main import main
from hlocc.llvm import pipeline
from hlocc.llvm.target import machine_for
from hlocc.options import Options

MATMUL = """HloModule matmul
ENTRY main {
  a = f32[100,100] parameter(0)
  b = f32[100,100] parameter(1)
  ROOT c = f32[100,100] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
OTHER_NESTS = """HloModule others
ENTRY main {
  table = f32[500] parameter(0)
  at = s32[100,100] parameter(1)
  picked = f32[100,100] gather(table, at), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0},
    index_vector_dim=2, slice_sizes={1}
  squares = f32[500] multiply(table, table)
  ROOT both = (f32[100,100], f32[500]) tuple(picked, squares)
}"""
A, B = np.random.default_rng(0).standard_normal((2, 100, 100), dtype=np.float32)

# The least that LLVM takes for a plug-in. It says so when it is asked for its passes.
PLUGIN = """
@name = private constant [7 x i8] c"loaded\\00"
declare i32 @puts(ptr)
define internal void @register(ptr %builder) {
  call i32 @puts(ptr @name)
  ret void
}
define void @llvmGetPassPluginInfo(ptr sret({i32, ptr, ptr, ptr, ptr}) %info) {
  store {i32, ptr, ptr, ptr, ptr} {i32 2, ptr @name, ptr @name, ptr @register, ptr null}, ptr %info
  ret void
}
"""


def test_one_variable_runs_a_matmul_through_polly(opt, tmp_path):
    (tmp_path / "matmul.hlo").write_text(MATMUL)
    environment = {"TF_XLA_FLAGS": "--xla_cpu_llvm_cl_opts=-polly"}
    result = CliRunner().invoke(main, ["run", str(tmp_path / "matmul.hlo"), "--check"], env=environment)
    assert "check passed" in result.stdout
    assert "polly: took kernel.0 (c: f32[100,100])" in result.stderr


def test_polly_tiles_all_three_loops_as_its_flags_say_and_the_result_is_the_same(opt, capsys):
    exe = hlocc.compile(MATMUL, llvm_flags=["-polly", "-polly-default-tile-size=10", "-polly-print-ast"])
    assert "(10 * c0 + c3, 10 * c1 + c4, 10 * c2 + c5)" in capsys.readouterr().err
    assert "polly-optimized" in exe.optimized_llvm_ir
    np.testing.assert_array_equal(exe(A, B), hlocc.compile(MATMUL, schedule="plain")(A, B))


def test_pollys_flags_without_polly_give_a_notice(opt, capsys):
    hlocc.compile(MATMUL, llvm_flags=["-polly-tiling"])
    assert "no effect without -polly" in capsys.readouterr().err


def test_parallel_polly(opt):
    exe = hlocc.compile(MATMUL, llvm_flags=["-polly", "-polly-parallel", "-polly-num-threads=1"])
    assert "GOMP_" in exe.optimized_llvm_ir
    np.testing.assert_allclose(exe(A, B), A @ B, atol=1e-4)


def test_the_report_says_why_nests_were_left(opt, capsys):
    hlocc.compile(OTHER_NESTS, llvm_flags=["-polly"])
    report = capsys.readouterr().err
    assert "(picked: f32[100,100]): The array subscript" in report and "is not affine" in report
    assert "(squares: f32[500]): No profitable polyhedral optimization found" in report
    assert report.endswith("polly: took 0 of 2 loop nests\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"llvm_flags": ["-polly", "-polly-tilng"]}, "unrecognized flag -polly-tilng\nhint: .*-polly-tiling"),
        ({"llvm_flags": ["-polly", "-polly-default-tile-size=x"]}, "bad value for the flag -polly-default-tile-size"),
        ({"llvm_flags": ["-polly"], "opt_level": 0}, "use opt_level 1, 2 or 3"),
        ({"llvm_flags": ["-passes=nonesuch"]}, "unknown pass name 'nonesuch'"),
        ({"llvm_flags": ["-passes-ep-peephole=nonesuch"]}, "unknown function pass 'nonesuch'"),
        ({"llvm_flags": ["-load-pass-plugin=/nonesuch.so"]}, "nonesuch.so"),
    ],
)
def test_mistakes(opt, options, message):
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile(MATMUL, **options)


def test_without_opt_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(hlocc.Error, match="apt-get install llvm-22"):
        hlocc.compile(MATMUL, llvm_flags=["-polly"])


def test_with_an_opt_that_lacks_polly_the_error_says_what_to_install(tmp_path):
    (tmp_path / "opt").write_text("#!/bin/sh\necho '  --passes=<string>'\n")
    (tmp_path / "opt").chmod(0o700)
    with pytest.raises(hlocc.Error, match=r"built without Polly\n.*apt-get install llvm-22"):
        hlocc.compile(MATMUL, llvm_flags=["-polly"], llvm_opt=tmp_path / "opt")


def test_a_custom_pipeline_runs_in_place_of_the_usual_one(opt, tmp_path):
    flags = "-passes=function(sroa,loop-mssa(licm)),globaldce,-unroll-count=2"
    exe = hlocc.compile(MATMUL, schedule="plain", llvm_flags=flags, dump_to=tmp_path)
    passes = next(tmp_path.glob("*.llvm-passes.txt")).read_text()
    assert "LICMPass" in passes and "GlobalDCEPass" in passes and "InstCombinePass" not in passes
    np.testing.assert_allclose(exe(A, B), A @ B, atol=1e-4)


def test_a_plugin_is_asked_for_its_passes(opt, tmp_path, capsys):
    require_tools("cc")
    (tmp_path / "plugin.o").write_bytes(pipeline.object_code(PLUGIN, machine_for(Options()), Options()))
    subprocess.run(["cc", "-shared", "plugin.o", "-o", "plugin.so"], cwd=tmp_path, check=True)
    exe = hlocc.compile(MATMUL, llvm_flags=[f"-load-pass-plugin={tmp_path / 'plugin.so'}"])
    assert "loaded" in capsys.readouterr().err
    np.testing.assert_allclose(exe(A, B), A @ B, atol=1e-4)
