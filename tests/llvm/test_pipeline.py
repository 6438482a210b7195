import os
import threading

import pytest

from hlocc.llvm import host, pipeline
from hlocc.llvm.target import machine_for
from hlocc.options import Options

OPTIONS = Options(threads=3)
LOOP = """
define internal float @square(float %x) alwaysinline {
  %y = fmul float %x, %x
  ret float %y
}
define void @kernel(ptr noalias %p) {
  %variable = alloca i64
  store i64 0, ptr %variable
  br label %loop
loop:
  %i = load i64, ptr %variable
  %at = getelementptr inbounds float, ptr %p, i64 %i
  %x = load float, ptr %at
  %y = call float @square(float %x)
  store float %y, ptr %at
  %next = add i64 %i, 1
  store i64 %next, ptr %variable
  %more = icmp ult i64 %next, 4096
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


@pytest.fixture(autouse=True)
def spare_cores(monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 3)


def test_the_short_pipeline_inlines_and_keeps_variables_in_registers():
    text = pipeline.optimized_text(LOOP, machine_for(OPTIONS), OPTIONS)
    assert "fmul float" in text
    assert "alloca" not in text
    assert "@square" not in text


@pytest.mark.parametrize(("level", "is_vectorised"), [(0, False), (1, True), (3, True)])
def test_levels(level, is_vectorised):
    assert (
        " x float>" in pipeline.optimized_text(LOOP, machine_for(OPTIONS), Options(opt_level=level))
    ) == is_vectorised


def test_assembly_for_another_architecture():
    options = Options(triple="aarch64-unknown-linux-gnu")
    assert "fmul\ts0" in pipeline.assembly(LOOP, machine_for(options), options)


def test_workers_give_the_same_objects_in_the_same_order():
    units, machine = [LOOP.replace("@kernel", f"@kernel{n}") for n in range(12)], machine_for(OPTIONS)
    assert pipeline.compile_all(iter(units), machine, OPTIONS) == [
        pipeline.object_code(unit, machine, OPTIONS) for unit in units
    ]
    assert pipeline.compile_all([], machine, OPTIONS) == []


@pytest.mark.parametrize("bad", ["define nonsense", "define void @f() {\n%x = add i8 %x, 1\nret void\n}"])
def test_bad_ir_raises_and_does_not_abort(bad):
    with pytest.raises(RuntimeError, match="LLVM refused"):
        pipeline.compile_all([LOOP, bad, LOOP], machine_for(OPTIONS), OPTIONS)


def test_an_error_in_the_generator_leaves_no_thread_or_file_behind():
    def units():
        yield from [LOOP] * 8
        raise KeyboardInterrupt

    before = threading.active_count(), len(os.listdir("/proc/self/fd"))
    with pytest.raises(KeyboardInterrupt):
        pipeline.compile_all(units(), machine_for(OPTIONS), OPTIONS)
    assert (threading.active_count(), len(os.listdir("/proc/self/fd"))) == before
