"""One program, at every level and for every instruction set, against the evaluator."""

import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16
from programs import whole_numbers
from support import require_tools

import hlocc
from hlocc import hlo
from hlocc.checking.agreement import Tolerance, disagreement
from hlocc.compiler import Compilation
from hlocc.llvm.target import machine_for, why_host_cannot_run
from hlocc.options import Options

PROGRAM = """HloModule layer
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}
ENTRY main {
  x = f32[150,70] parameter(0)
  w = f32[70,130] parameter(1)
  product = f32[150,130] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  bent = f32[150,130] tanh(product)
  weights = f32[150,130] exponential(bent)
  zero = f32[] constant(0)
  total = f32[150] reduce(weights, zero), dimensions={1}, to_apply=add
  scale = f32[150] log(total)
  scales = f32[150,130] broadcast(scale), dimensions={0}
  shifted = f32[150,130] subtract(bent, scales)
  ROOT y = f32[130,150] transpose(shifted), dimensions={1,0}
}"""
X, W = (np.random.default_rng(0).normal(0, 0.3, dims).astype(np.float32) for dims in [(150, 70), (70, 130)])
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

# The least runtime that object code needs. Constants and arguments come from stdin, and the result goes to stdout.
HARNESS = """
#include <stdio.h>
#define BUFFER(name, size) static _Alignas(64) char name[size + 1]
BUFFER(constants, CONSTANTS); BUFFER(arena, ARENA); BUFFER(scratch, SCRATCH);
BUFFER(x, X); BUFFER(w, W); BUFFER(y, Y);
int hlocc_main(void **arguments, void **results, void *constants, void *arena, void *call);
void *hlocc_scratch(void *call) { return scratch; }
void hlocc_parallel_for(void *call, void (*kernel)(void *, long, void *), void *buffers, long tasks) {
    for (long task = 0; task < tasks; task++) kernel(buffers, task, scratch);
}
int main(void) {
    fread(constants, 1, CONSTANTS, stdin); fread(x, 1, X, stdin); fread(w, 1, W, stdin);
    int status = hlocc_main((void *[]){x, w}, (void *[]){y}, constants, arena, 0);
    fwrite(y, 1, Y, stdout);
    return status;
}
"""


def assert_right(result):
    assert disagreement(result, hlocc.evaluate(PROGRAM, X, W), [Tolerance(relative=2e-6)]) is None


@pytest.mark.parametrize("schedule", ["tuned", "plain"])
def test_levels_give_the_same_bits(schedule):
    first, *others = (hlocc.compile(PROGRAM, schedule=schedule, opt_level=n)(X, W) for n in ("short", 0, 1, 2, 3))
    assert_right(first)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("schedule", ["tuned", "plain"])
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", "+sse4.1"), ("x86-64-v3", ""), ("x86-64-v4", "")])
def test_x86_code_is_right_or_refuses_to_run(cpu, features, schedule):
    exe = hlocc.compile(PROGRAM, triple=X86, cpu=cpu, features=features, schedule=schedule)
    if reason := why_host_cannot_run(machine_for(Options(triple=X86, cpu=cpu, features=features))):
        with pytest.raises(hlocc.Error, match=reason):
            exe(X, W)
    else:
        assert_right(exe(X, W))


def test_instructions_that_no_host_has_together_are_an_error_and_not_a_crash():
    with pytest.raises(hlocc.Error, match="it was compiled for"):
        hlocc.compile(PROGRAM, triple=X86, cpu="x86-64-v4", features="+xop")(X, W)


def run_on_aarch64(text, x, w, folder, **options):
    require_tools("aarch64-linux-gnu-gcc", "qemu-aarch64")
    compilation = Compilation(hlo.read(text), Options.resolve("cpu", {"triple": ARM, **options}))
    image = compilation.image()
    sizes = {"CONSTANTS": len(image.constants), "ARENA": image.arena_bytes, "SCRATCH": image.scratch_bytes}
    sizes |= {"X": x.nbytes, "W": w.nbytes, "Y": image.signature.result.bytes}
    (folder / "main.c").write_text(HARNESS)
    (folder / "layer.o").write_bytes(compilation.object_code)
    defines = [f"-D{name}={size}" for name, size in sizes.items()]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", *defines, "main.c", "layer.o"], cwd=folder, check=True)
    data = image.constants + x.tobytes() + w.tobytes()
    output = subprocess.check_output(["qemu-aarch64", "-cpu", "max", folder / "a.out"], input=data)
    return np.frombuffer(output, np.float32).reshape(image.signature.result.dims)


@pytest.mark.parametrize("schedule", ["tuned", "plain"])
def test_aarch64_under_qemu(schedule, tmp_path):
    assert_right(run_on_aarch64(PROGRAM, X, W, tmp_path, cpu="generic", schedule=schedule))


def bf16_dot(rows, terms, columns, is_transposed=False, more=""):
    x = whole_numbers(rows, terms, dtype=bfloat16, reach=99)
    w = whole_numbers(*(terms, columns)[:: -1 if is_transposed else 1], dtype=bfloat16, reach=99)
    text = f"""ENTRY main {{
      x = bf16[{rows},{terms}] parameter(0)
      w = bf16[{w.shape[0]},{w.shape[1]}] parameter(1)
      ROOT y = f32[{rows},{columns}] dot(x, w), lhs_contracting_dims={{1}},
        rhs_contracting_dims={{{is_transposed:d}}}{more}
    }}"""
    return text, x, w


@pytest.mark.parametrize("shape", [(70, 301, 83), (17, 18, 21), (16, 1030, 17, True), (60, 64, 50, True)])
def test_bf16_dot_instructions(shape, tmp_path):
    text, x, w = bf16_dot(*shape)
    expected = hlocc.evaluate(text, x, w)
    for triple, cpu, instruction in ((X86, "znver4", "vdpbf16ps"), (ARM, "neoverse-v1", "bfdot")):
        exe = hlocc.compile(text, triple=triple, cpu=cpu)
        assert instruction in exe.assembly
        np.testing.assert_array_equal(hlocc.evaluate(exe.hlo, x, w)[0], expected)
    np.testing.assert_array_equal(hlocc.compile(text)(x, w), expected)
    np.testing.assert_array_equal(run_on_aarch64(text, x, w, tmp_path, cpu="neoverse-v1"), expected)


def test_the_highest_precision_keeps_subnormals_in_bf16_dots():
    text, _, _ = bf16_dot(70, 300, 80, more=", operand_precision={highest,highest}")
    assert "vdpbf16ps" not in hlocc.compile(text, triple=X86, cpu="znver4").assembly
