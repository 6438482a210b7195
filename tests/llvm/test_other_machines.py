"""One program, at every level and for every instruction set, against the evaluator."""

import subprocess

import numpy as np
import pytest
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
X86 = "x86_64-unknown-linux-gnu"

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


@pytest.mark.parametrize("schedule", ["tuned", "plain"])
def test_aarch64_under_qemu(schedule, tmp_path):
    require_tools("aarch64-linux-gnu-gcc", "qemu-aarch64")
    options = Options.resolve("cpu", {"triple": "aarch64-unknown-linux-gnu", "cpu": "generic", "schedule": schedule})
    compilation = Compilation(hlo.read(PROGRAM), options)
    image = compilation.image()
    sizes = {"CONSTANTS": len(image.constants), "ARENA": image.arena_bytes, "SCRATCH": image.scratch_bytes}
    sizes |= {"X": X.nbytes, "W": W.nbytes, "Y": image.signature.result.bytes}
    (tmp_path / "main.c").write_text(HARNESS)
    (tmp_path / "layer.o").write_bytes(compilation.object_code)
    defines = [f"-D{name}={size}" for name, size in sizes.items()]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", *defines, "main.c", "layer.o"], cwd=tmp_path, check=True)
    data = image.constants + X.tobytes() + W.tobytes()
    output = subprocess.check_output(["qemu-aarch64", tmp_path / "a.out"], input=data)
    assert_right(np.frombuffer(output, np.float32).reshape(130, 150))
