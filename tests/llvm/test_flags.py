import re

import numpy as np
import pytest
from click.testing import CliRunner

import hlocc
from hlocc.cli.main import main
from hlocc.llvm import tools
from hlocc.options import RETIRED_LLVM_FLAGS

SQUARE = "ENTRY main { x = f32[4096] parameter(0)\n ROOT y = f32[4096] multiply(x, x) }"
X = np.arange(4096, dtype=np.float32)


def shape_of_loop(text):
    """The lanes of each multiply."""
    return re.findall(r"fmul <(\d+) x", text)


def test_flags_take_effect_and_do_not_leak():
    def compile_plain(**options):
        return hlocc.compile(SQUARE, schedule="plain", cache=False, **options)

    usual = compile_plain().optimized_llvm_ir
    exe = compile_plain(llvm_flags=["-force-vector-width=2", "-force-vector-interleave=3", "-unroll-count=1"])
    assert shape_of_loop(exe.optimized_llvm_ir)[:3] == ["2"] * 3
    np.testing.assert_array_equal(exe(X), X * X)
    assert compile_plain().optimized_llvm_ir == usual
    assert "2" not in shape_of_loop(compile_plain(llvm_flags=["-unroll-count=1"]).optimized_llvm_ir)


def test_flags_reach_the_code_generator():
    options = {"triple": "x86_64-unknown-linux-gnu", "llvm_flags": ["-x86-asm-syntax=intel"]}
    assert ".intel_syntax" in hlocc.compile(SQUARE, **options).assembly


def test_one_flag_shows_whether_a_pass_ran(capsys):
    hlocc.compile(SQUARE, llvm_flags=["-print-after=loop-vectorize", "-time-passes", "-stats"])
    printed = capsys.readouterr().err
    assert "IR Dump After LoopVectorizePass on kernel.0" in printed
    assert "Statistics Collected" in printed
    assert re.search(r"\d\.\d+ .* LoopVectorizePass", printed)


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [
        (["--llvm-flags=-force-vector-width=2", "--llvm-flags", "-unroll-count=1"], {}),
        ([], {"TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --xla_cpu_llvm_cl_opts=-unroll-count=1,-force-vector-width=2"}),
    ],
)
def test_flags_on_the_command_line_and_in_the_environment(tmp_path, arguments, environment):
    (tmp_path / "x.hlo").write_text(SQUARE)
    command = ["emit", str(tmp_path / "x.hlo"), "--stage=opt-llvm", "--schedule=plain", *arguments]
    assert set(shape_of_loop(CliRunner().invoke(main, command, env=environment).stdout)) == {"2"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-force-vector-widht=4", r"^unrecognized flag -force-vector-widht\nhint: did you mean -force-vector-width"),
        ("-poly", r"^unrecognized flag -poly\nhint: did you mean -polly"),
        ("-force-vector-width=wide", r"bad value for the flag -force-vector-width: 'wide'"),
        ("-force-vector-width", r"bad value for the flag -force-vector-width: requires a value"),
        ("-pass-remarks=(", "Invalid regular expression"),
        ("-version", "stopped without a result"),
    ],
)
def test_bad_flags_are_errors(flag, message):
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile(SQUARE, llvm_flags=[flag])


def test_a_retired_flag_gives_a_notice_and_changes_nothing(capsys):
    exe = hlocc.compile(SQUARE, llvm_flags=["-disable-inlined-alloca-merging"])
    assert capsys.readouterr().err.count("retired the flag -disable-inlined-alloca-merging") == 1
    assert shape_of_loop(exe.optimized_llvm_ir) == shape_of_loop(hlocc.compile(SQUARE).optimized_llvm_ir)
    assert not RETIRED_LLVM_FLAGS & tools.llvmlite_flags()
