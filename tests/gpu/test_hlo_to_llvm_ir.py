import re

import llvmlite.binding as llvm
import pytest
from emulating import assemble, for_gpu

from hlocc.cli import hlo_to_llvm_ir

FUSIONS = """
twice { p = f32[5000] parameter(0) zero = f32[] constant(0) b = f32[5000] broadcast(zero), dimensions={}
        n = f32[5000] negate(p) ROOT m = f32[5000] negate(n) }
plus { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }
total { p = f32[100000] parameter(0) z = f32[] constant(0) ROOT r = f32[] reduce(p, z), dimensions={0}, to_apply=plus }
ENTRY e {
  x = f32[5000] parameter(0)
  first.1 = f32[5000] fusion(x), kind=kLoop, calls=twice
  gemm = f32[5000] custom-call(first.1), custom_call_target="__cublas$gemm"
  same = f32[5000] fusion(gemm), kind=kLoop, calls=twice
  root = f32[5000] sqrt(same)
  y = f32[100000] parameter(1)
  sum = f32[] fusion(y), kind=kInput, calls=total
  ROOT t = (f32[5000], f32[]) tuple(root, sum)
}
// -----
e { x = f32[8] parameter(0) ROOT again = f32[8] abs(x) }
"""


@pytest.fixture
def tool(tmp_path, capsys):
    (path := tmp_path / "fusions.hlo").write_text(FUSIONS)

    def run(*words):
        with pytest.raises(SystemExit) as exit:
            hlo_to_llvm_ir.main([word.replace("FILE", str(path)) for word in words])
        return exit.value.code, *capsys.readouterr()

    return run


def test_fusions_come_out_as_written(tool):
    status, out, _ = tool("FILE", "--xla_disable_all_hlo_passes=true")
    assert status == 0 and re.findall(r"define ptx_kernel void @(\w+)", out) == ["first_1", "root", "sum", "again"]
    assert out.count("fneg") == 2 and out.count('target triple = "nvptx64-nvidia-cuda"') == 2
    for module in out.split("target datalayout")[1:]:
        llvm.parse_assembly("target datalayout" + module).verify()


def test_xla_flags_take_effect(tool):
    assert "!invariant.load" in tool("FILE")[1]
    assert "!invariant.load" not in tool("--xla_llvm_enable_invariant_load_metadata=false", "FILE")[1]


@pytest.mark.parametrize("flags, sm", [(["--ptx"], 70), (["--ptx=true", "--sm=90"], 90)])
def test_ptx(tool, flags, sm):
    status, out, _ = tool(*flags, "FILE")
    assert status == 0 and re.findall(r"\.target sm_(\d+)", out) == [str(sm)] * 2


@pytest.mark.parametrize("words", [(), ("FILE", "FILE")])
def test_one_file(tool, words):
    status, _, err = tool(*words)
    assert status and "Must specify a single input file" in err


@pytest.mark.parametrize("flag", ["--nonsense", "--sm=7", "--sm=x", "--xla_backend_optimization_level=9"])
def test_a_bad_flag_prints_the_usage(tool, flag):
    status, _, err = tool("FILE", flag)
    assert status and "Usage: hlo_to_llvm_ir" in err


def test_a_missing_file(tool):
    status, _, err = tool("FILE.absent")
    assert status == 1 and "fusions.hlo.absent" in err and "Traceback" not in err


def test_libdevice_is_linked_where_it_is_used(tmp_path):
    def use_libdevice(module):
        return str(module).replace("@llvm.sqrt.f32(float %", "@__nv_j0f(float %") + "declare float @__nv_j0f(float)"

    text = "e { x = f32[8] parameter(0) ROOT y = f32[8] sqrt(x) }"
    ptx = for_gpu(text, pre_optimization_hook=use_libdevice).assembly
    assert ".extern" not in ptx and ptx.count("fma.rn.f32") > 5
    assemble(ptx, 80, tmp_path)
