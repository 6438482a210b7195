"""C programs that link built libraries."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, require_tools

import hlocc
from hlocc import hlo

BLOCK = (ROOT / "examples/transformer_block.hlo").read_text()
ARM_TOOLS = "aarch64-linux-gnu-gcc", "qemu-aarch64"
ON_ARM = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"

# Four threads call at once, each asking for another number of threads. All must get the same bytes.
RUN_BLOCK = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "libblock.h"

static const void *arguments[BLOCK_ARGUMENT_COUNT];
static float results[4][BLOCK_RESULT0_BYTES / sizeof(float)];

static void *call(void *number) {
  void *result = results[(size_t)number];
  for (int trip = 0; trip < 2; trip++)
    if (block_run(arguments, &result, (int)(size_t)number, NULL, NULL) != BLOCK_OK) exit(2);
  return NULL;
}

int main(void) {
  const size_t sizes[] = {SIZES};
  pthread_t callers[4];
  for (int k = 0; k < BLOCK_ARGUMENT_COUNT; k++) {
    void *data = malloc(sizes[k]);
    if (fread(data, sizes[k], 1, stdin) != 1) return 1;
    arguments[k] = data;
  }
  for (size_t k = 0; k < 4; k++) pthread_create(&callers[k], NULL, call, (void *)k);
  for (int k = 0; k < 4; k++) pthread_join(callers[k], NULL);
  for (int k = 1; k < 4; k++)
    if (memcmp(results[0], results[k], sizeof results[0])) return 3;
  return fwrite(results[0], sizeof results[0], 1, stdout) != 1;
}
"""


def compile_and_run(source, *inputs, compiler="cc", runner=(), stdin=b"", flags=STRICT):
    require_tools(compiler)
    Path("main.c").write_text(source)
    subprocess.run([compiler, *flags, "main.c", *inputs, "-lm", "-pthread", "-Wl,-rpath,.", "-o", "main"], check=True)
    return subprocess.run([*runner, "./main"], input=stdin, stdout=subprocess.PIPE, check=True, timeout=120).stdout


def check_block(library, **how):
    rng = np.random.default_rng(0)
    shapes = [parameter.shape for parameter in hlo.parse(hlo.read(BLOCK)).entry.parameters]
    arguments = [rng.normal(0, 0.2, shape.dims).astype(np.float32) for shape in shapes]
    sizes = ", ".join(f"BLOCK_ARGUMENT{k}_BYTES" for k in range(len(shapes)))
    output = compile_and_run(
        RUN_BLOCK.replace("SIZES", sizes), library, stdin=b"".join(x.tobytes() for x in arguments), **how
    )
    expected = hlocc.evaluate(BLOCK, *arguments)
    np.testing.assert_allclose(np.frombuffer(output, np.float32).reshape(expected.shape), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("library", ["libblock.o", "libblock.so"])
def test_a_transformer_block(build, library):
    require_tools("cc")
    build(BLOCK, library)
    check_block(f"./{library}")


def test_a_transformer_block_on_aarch64(build):
    require_tools(*ARM_TOOLS)
    build(BLOCK, "libblock.so", "--triple", "aarch64-unknown-linux-gnu")
    check_block("./libblock.so", compiler=ARM_TOOLS[0], runner=ON_ARM)


def scaled(factors):
    return f"""HloModule same_name
ENTRY main {{
  x = f32[4] parameter(0)
  c = f32[4] constant({{{factors}}})
  ROOT y = f32[4] multiply(x, c)
}}"""


def test_two_object_files_link_into_one_program(build):
    require_tools("nm")
    build(scaled("1, 2, 3, 4"), "first.o")
    build(scaled("5, 6, 7, 8"), "other.o", "--name", "second", "-O", "2")
    exported = subprocess.check_output(["nm", "--defined-only", "--extern-only", "-j", "first.o"], text=True)
    assert exported.split() == ["first_description", "first_run"]
    source = r"""
    #include <stdio.h>
    #include "first.h"
    #include "other.h"
    int main(void) {
      float x[4] = {1, 1, 1, -1}, y[4], z[4];
      if (first_call(x, y) || second_call(y, z)) return 1;
      printf("%g %g %g %g %d %.14s", z[0], z[1], z[2], z[3], FIRST_INTERFACE_VERSION, second_description);
      return 0;
    }"""
    assert compile_and_run(source, "first.o", "other.o") == b'5 12 21 -32 1 {"version": 1,'


@pytest.mark.parametrize(("compiler", "flags"), [("cc", STRICT), ("c++", ("-Wall", "-Werror"))])
def test_any_names_and_types_make_a_sound_header(build, compiler, flags):
    text = """HloModule a-b.c
    ENTRY main {
      int = s4[2] parameter(0)
      errno = (bf16[2], c64[1]) parameter(1)
      a.b = pred[] parameter(2)
      a-b = f64[2,3]{0,1} parameter(3)
      __ = u16[0] parameter(4)
      ROOT nothing = () tuple()
    }"""
    build(text, "lib3 *.o")
    header = Path("lib3 *.h").read_text()
    assert "const double *arg4_a_b /* f64[2,3], major to minor 1,0 */" in header
    source = '#include "lib3 *.h"\nint main(void) { return model_3_call(0, 0, 0, 0, 0, 0); }\n'
    compile_and_run(source, "lib3 *.o", compiler=compiler, flags=flags)


CALL_ONCE = r"""
#include <stdio.h>
#include "model.h"
int main(void) { float x[4] = {0}, y[4]; printf("%d", model_call(x, y)); return 0; }
"""


def test_missing_arm_instructions_are_a_status(build):
    require_tools(*ARM_TOOLS)
    build(scaled("1, 2, 3, 4"), "model.o", "--triple", "aarch64-unknown-linux-gnu", "--cpu", "neoverse-v2")
    for cpu, status in ("max", b"0"), ("cortex-a53", b"2"):
        assert compile_and_run(CALL_ONCE, "model.o", compiler=ARM_TOOLS[0], runner=(*ON_ARM, "-cpu", cpu)) == status


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the C library of x86-64")
def test_missing_x86_instructions_are_a_status(build):
    require_tools("qemu-x86_64")
    build(scaled("1, 2, 3, 4"), "model.o", "--cpu", "x86-64-v3")
    for cpu, status in ("max", b"0"), ("Nehalem", b"2"):
        assert compile_and_run(CALL_ONCE, "model.o", runner=("qemu-x86_64", "-cpu", cpu)) == status
