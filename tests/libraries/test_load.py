"""`hlocc.load`, and what `hlocc build` does when things go wrong."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import require_tools

import hlocc

DOUBLE = "HloModule double\nENTRY main {\n x = f32[4] parameter(0)\n ROOT y = f32[4] add(x, x)\n}\n"
X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def linker():
    require_tools("cc")


def test_tuples_layouts_and_donation(build):
    text = """HloModule step, input_output_alias={ {0}: (0, {}, may-alias) }
    ENTRY main {
      state = f32[300] parameter(0)
      pair = (f32[2,3,4]{0,2,1}, bf16[]) parameter(1)
      cube = f32[2,3,4]{0,2,1} get-tuple-element(pair), index=0
      small = bf16[] get-tuple-element(pair), index=1
      next = f32[300] add(state, state)
      negated = f32[2,3,4]{1,0,2} negate(cube)
      inner = (f32[2,3,4]{1,0,2}, bf16[]) tuple(negated, small)
      ROOT all = (f32[300], (f32[2,3,4]{1,0,2}, bf16[])) tuple(next, inner)
    }"""
    build(text, "libstep.so")
    step = hlocc.load("libstep.so", threads=2)
    state, pair = np.ones(300, np.float32), (np.arange(24, dtype=np.float32).reshape(2, 3, 4), 1.5)
    following, (negated, small) = step(state, pair)
    assert (following == 2).all() and (state == 1).all() and (negated == -pair[0]).all()
    assert negated.strides == hlocc.compile(text)(state, pair)[1][0].strides
    assert (small.dtype, small.shape, small) == (ml_dtypes.bfloat16, (), 1.5)
    assert step(state, pair, donate=(0,))[0] is state and (state == 2).all()
    with pytest.raises(hlocc.Error, match=r"parameter 0 \(state\) expects f32\[300\]"):
        step(X, pair)


def test_large_constants(build):
    table = np.random.default_rng(0).integers(-99, 99, 50_000, np.int32)
    literal = ",".join(map(str, table))
    body = f"x = s32[50000] parameter(0)\n c = s32[50000] constant({{{literal}}})\n ROOT y = s32[50000] add(x, c)"
    build(f"ENTRY main {{\n {body}\n}}", "libtable.so.1", "-O", "3")
    assert Path("libtable.h").exists()
    np.testing.assert_array_equal(hlocc.load("libtable.so.1")(table), 2 * table)


def test_llvm_flags_and_dumps_apply(build):
    build(DOUBLE, "libmodel.so", "--dump-to", "dump", "--llvm-flags=-x86-asm-syntax=intel")
    (assembly,) = Path("dump").glob("*obj-file.s")
    assert "model_run:" in assembly.read_text() and "%rip" not in assembly.read_text()
    assert (hlocc.load("libmodel.so")(X) == X + X).all()


def test_only_the_c_library_is_needed(build):
    require_tools("readelf")
    build(DOUBLE.replace("add(x, x)", "tanh(x)"), "libmodel.so")
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "-d", "libmodel.so"], text=True))
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libpthread", "ld"}


def test_lapack(build):
    require_tools("liblapack.so", find=lambda name: "/" in subprocess.getoutput(f"cc -print-file-name={name}"))
    text = """ENTRY main {
      a = f64[200,200]{0,1} parameter(0)
      ROOT r = (f64[200,200]{0,1}, s32[]) custom-call(a), custom_call_target="lapack_dpotrf_ffi",
          operand_layout_constraints={f64[200,200]{0,1}}, api_version=API_VERSION_TYPED_FFI,
          backend_config={uplo = 76 : ui8}
    }"""
    build(text, "libfactor.so")
    assert "-llapack" in Path("libfactor.h").read_text()
    matrix = np.cov(np.random.default_rng(0).normal(size=(200, 400)))
    factor, info = hlocc.load("libfactor.so")(matrix)
    assert info == 0
    np.testing.assert_allclose(np.tril(factor), np.linalg.cholesky(matrix), atol=1e-12)


def test_a_path_that_is_built_again_gives_the_new_program(build):
    build(DOUBLE, "libmodel.so")
    old = hlocc.load("libmodel.so")
    build(DOUBLE.replace("add", "multiply"), "libmodel.so")
    assert (hlocc.load(Path("libmodel.so"))(X) == X * X).all() and (old(X) == X + X).all()


def test_loading_imports_no_compiler_and_ctrl_c_stops_a_loop(build):
    text = """
    forever { n = s32[] parameter(0)  ROOT yes = pred[] constant(true) }
    step { n = s32[] parameter(0)  ROOT next = s32[] add(n, n) }
    ENTRY main { n = s32[] parameter(0)  ROOT loop = s32[] while(n), condition=forever, body=step }"""
    build(text, "libloop.so")
    script = """if True:
        import signal, sys, hlocc
        loop = hlocc.load("libloop.so")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            loop(1)
        except KeyboardInterrupt:
            print("llvmlite" in sys.modules, "hlocc.compiler" in sys.modules)"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert (child.stdout, child.stderr) == ("False False\n", "")


# Written from the specification, as version 1 stands. Every later release must open it, so never change it.
VERSION_1 = r"""
__attribute__((section(".hlocc"))) const char old_description[] =
    "{\"version\": 1, \"name\": \"old\", \"module\": \"m\", \"triple\": \"MACHINE-unknown-linux-gnu\", \"cpu\": \"c\","
    " \"parameters\": [{\"name\": \"x\", \"shape\": {\"type\": \"f32\", \"dims\": [2, 2],"
    " \"major_to_minor\": [1, 0]}}],"
    " \"result\": [{\"type\": \"f32\", \"dims\": [], \"major_to_minor\": []}], \"aliases\": [], \"unknown\": 0}";
int old_run(const void *const *arguments, void *const *results, int threads,
    int (*should_stop)(void *), void *context) {
  *(float *)results[0] = ((const float *)arguments[0])[1];
  return threads - 1;
}
"""


def from_c(source, name):
    source = source.replace("MACHINE", os.uname().machine).encode()
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", name], input=source, check=True)
    return name


def test_version_1_stays_readable(tmp_path):
    path = from_c(VERSION_1, tmp_path / "old.so")
    assert hlocc.load(path, threads=1)(X.reshape(2, 2)) == (2,)
    for threads, message in (2, "out of memory"), (3, "instructions that this machine lacks"):
        with pytest.raises(hlocc.Error, match=message):
            hlocc.load(path, threads=threads)(X.reshape(2, 2))


def test_files_that_cannot_be_loaded(build):
    build(DOUBLE, "model.o")
    build(DOUBLE, "model.so")
    Path("short.so").write_bytes(Path("model.so").read_bytes()[:5000])
    Path("empty.so").touch()
    messages = {
        "absent.so": "No such file",
        ".": "Is a directory",
        "empty.so": "empty",
        "model.hlo": "not a 64-bit ELF file",
        "model.o": "it is an object file",
        "short.so": "cut short",
        from_c("int x;", "other.so"): "hlocc did not build it",
        from_c(VERSION_1.replace(": 1,", ": 2,"), "new.so"): "has version 2",
        from_c(VERSION_1.replace("f32", "f33"), "damaged.so"): "description is damaged",
        from_c(VERSION_1.replace("MACHINE", "riscv64"), "foreign.so"): "built for riscv64",
        from_c(VERSION_1.replace("old_run", "gone"), "hollow.so"): "old_run",
    }
    for path, message in messages.items():
        with pytest.raises(hlocc.Error, match=f"cannot load {path}: .*{message}"):
            hlocc.load(path)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (DOUBLE, ["model.dll"], "end it with .so or .o"),
        (DOUBLE, ["model.o", "--name", "a(){}"], "cannot be named"),
        (DOUBLE, ["model.o", "--name", "hlocc"], "cannot be named"),
        (DOUBLE, ["model.o", "--triple", "arm64-apple-darwin"], "under Linux"),
        (DOUBLE, ["model.so", "--cc", "no-such-compiler"], "needs a C compiler"),
        (DOUBLE, ["model.so", "--cc", "false"], "failed to link"),
        (DOUBLE, ["absent/model.o"], "cannot write absent/model.o"),
        (DOUBLE.replace("parameter(0)", "constant({...})"), ["model.o"], "{...}"),
        (f"{DOUBLE}// -----\n{DOUBLE}", ["model.o"], "needs one module"),
    ],
)
def test_refusals_write_nothing(build, text, arguments, message):
    assert message in build(text, *arguments, status=1)
    assert os.listdir() == ["model.hlo"]


def test_a_failed_write_leaves_the_old_files(build):
    build(DOUBLE, "model.o")
    before = {name: Path(name).read_bytes() for name in ("model.o", "model.h")}
    Path("other.hlo").write_text(DOUBLE.replace("[4]", "[8]"))
    command = [Path(sys.executable).with_name("hlocc"), "build", "other.hlo", "-o", "model.o"]
    child = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert child.stderr == "error: cannot write model.o: File too large\n"
    assert {name: Path(name).read_bytes() for name in os.listdir() if not name.endswith(".hlo")} == before
