import os

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvm_hooks import negate_to

import hlocc

ADD = "HloModule twice\nENTRY main { x = f32[64] parameter(0)\n ROOT y = f32[64] add(x, x) }"
X = np.arange(64, dtype=np.float32)
HOOKS = ["pre_optimization_hook", "post_optimization_hook"]


def test_hooks_run_once_in_this_process_on_the_whole_module_even_if_it_is_cached():
    hlocc.compile(ADD)
    calls = []

    def record(name):
        return lambda module: calls.append((name, os.getpid(), type(module), str(module)))

    for _ in range(2):
        calls.clear()
        exe = hlocc.compile(ADD, llvm_flags=["-unroll-count=2"], **{name: record(name) for name in HOOKS})
        assert exe.assembly and exe.object_code
        assert [call[:3] for call in calls] == [(name, os.getpid(), llvm.ModuleRef) for name in HOOKS]
    before, after = (call[3] for call in calls)
    assert all("@hlocc_main" in text and "@kernel.0" in text for text in (before, after))
    assert "alloca" in before and "alloca" not in after
    assert exe.optimized_llvm_ir == after
    np.testing.assert_array_equal(exe(X), 2 * X)


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("wrap", [str, llvm.parse_assembly])
def test_a_replacement_is_what_runs_and_is_not_cached(name, wrap):
    exe = hlocc.compile(ADD, **{name: lambda module: wrap(str(module).replace("fadd", "fmul"))})
    np.testing.assert_array_equal(exe(X), X * X)
    assert "fmul" in exe.optimized_llvm_ir
    np.testing.assert_array_equal(hlocc.compile(ADD)(X), 2 * X)


def test_a_hook_may_edit_the_module_in_place():
    def link(module):
        module.link_in(llvm.parse_assembly("@added = global i32 7"))

    assert "@added" in hlocc.compile(ADD, pre_optimization_hook=link).optimized_llvm_ir


@pytest.mark.parametrize("name", HOOKS)
def test_what_a_hook_raises_reaches_the_caller(name):
    problem = RuntimeError("mine")

    def fail(module):
        raise problem

    with pytest.raises(RuntimeError) as caught:
        hlocc.compile(ADD, **{name: fail})
    assert caught.value is problem


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ("define nonsense", "is not valid"),
        ("define void @f() {\n%x = add i8 %x, 1\nret void\n}", "Only PHI nodes"),  # it parses, but does not verify
        ("", "does not define @hlocc_main"),
        (7, "returned a value of type int"),
    ],
)
def test_bad_replacements_are_errors_that_name_the_hook(name, replacement, message):
    with pytest.raises(hlocc.Error, match=message) as caught:
        hlocc.compile(ADD, **{name: lambda module: replacement})
    assert name in str(caught.value)


def negation(type):
    return f"ENTRY main {{ x = {type}[1000] parameter(0)\n ROOT y = {type}[1000] negate(x) }}"


def test_ir_that_llvm_aborts_on_is_an_error():
    def add_gpu_code(module):
        return f"{module}\ndefine i32 @f() {{\n%x = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()\nret i32 %x\n}}"

    with pytest.raises(hlocc.Error, match="Cannot select"):
        hlocc.compile(ADD, post_optimization_hook=add_gpu_code)


def test_a_call_of_a_missing_function_is_an_error():
    with pytest.raises(hlocc.Error, match="cannot link"):
        hlocc.compile(negation("f32"), schedule="plain", pre_optimization_hook=negate_to("no_such_function"))


@pytest.mark.parametrize(
    ("callee", "type", "meaning"),
    [
        ("expf", "float", np.exp),
        ("llvm.log.f32", "float", np.log),
        ("tanhf", "float", np.tanh),
        ("llvm.exp.f64", "double", np.exp),
        ("log", "double", np.log),
    ],
)
def test_math_that_a_hook_brings_in_is_right_without_libm(callee, type, meaning):
    dtype = np.dtype(np.float32 if type == "float" else np.float64)
    x = np.linspace(-100, 100, 1000, dtype=dtype)
    x[:6] = 0, np.inf, -np.inf, np.nan, np.finfo(dtype).smallest_subnormal, 88.7
    hook = negate_to(callee, type)
    exe = hlocc.compile(negation(f"f{8 * dtype.itemsize}"), schedule="plain", pre_optimization_hook=hook)
    with np.errstate(all="ignore"):
        np.testing.assert_array_max_ulp(exe(x), meaning(x.astype(np.longdouble)).astype(dtype), 2)
    assert f"@{callee}(" not in exe.optimized_llvm_ir
