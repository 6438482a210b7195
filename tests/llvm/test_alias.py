"""The rules that need a generated program or a call. The others are in tests/filecheck/alias."""

import itertools
import re

import numpy as np
import pytest

import hlocc
from hlocc import hlo
from hlocc.checking.graphs import random_case
from hlocc.compiler import Compilation
from hlocc.fusion.kernel import Kernel
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F32, POINTER, Aliasing, Pointer
from hlocc.llvm import pipeline
from hlocc.llvm.lower import lower
from hlocc.llvm.target import machine_for
from hlocc.memory.assignment import Home
from hlocc.options import Options

MACHINE = machine_for(Options())


def copier(scopes):
    b = Builder("copy", MACHINE)
    b.function.scopes = frozenset(range(scopes))
    source, target = (Pointer(b.parameter("buffer", POINTER), F32, Aliasing(scope)) for scope in range(2))
    b.store(target, 0, b.load(source))
    return b.function


def test_a_list_holds_at_most_500_scopes():
    text = lower([copier(600)], MACHINE)
    lists = [
        re.search(rf"^{name} = !\{{(.*)\}}", text, re.MULTILINE)[1] for name in re.findall(r"noalias (!\d+)", text)
    ]
    assert [len(scopes.split(",")) for scopes in lists] == [500, 500]


def test_each_inlined_call_of_a_kernel_has_scopes_of_its_own():
    """The second call reads what the first wrote, through the argument that the first promised not to write."""
    kernel, b = copier(2), Builder("chain", MACHINE)
    kernel.is_inlined = True
    x, y, z = (b.parameter("buffer", POINTER) for _ in range(3))
    b.call(kernel, x, y)
    b.call(kernel, y, z)
    options = Options(opt_level=0)
    text = pipeline.optimized_text(lower([b.function], MACHINE), MACHINE, options)
    assert len(set(re.findall(r"!alias.scope (!\d+)", text))) == 4


@pytest.mark.parametrize("schedule", ["tuned", "plain"])
def test_different_buffers_of_a_kernel_never_share_bytes(schedule):
    """Each gets a scope, and is in the others' lists, however the arena is reused."""
    pairs = 0
    for seed in range(100):
        buffers = Compilation(hlo.read(random_case(seed).text), Options(schedule=schedule)).buffers
        for plan, frame in buffers.frames.items():
            for kernel in (step for step in plan.steps if isinstance(step, Kernel)):
                used = {frame.buffers[array].final() for array in [*kernel.inputs, *kernel.outputs]}
                spans = sorted((each.place, each.place + each.bytes) for each in used if each.home is Home.ARENA)
                for (_, end), (start, _) in itertools.pairwise(spans):
                    assert end <= start
                    pairs += 1
    assert pairs


@pytest.mark.parametrize("options", [{}, {"schedule": "plain", "opt_level": 3}])
def test_a_donated_array_that_is_passed_twice_is_copied(options):
    text = """HloModule m, input_output_alias={ {}: (0, {}, may-alias) }
    ENTRY main {
      x = f32[256] parameter(0)
      y = f32[256] parameter(1)
      backwards = f32[256] reverse(y), dimensions={0}
      ROOT sum = f32[256] add(x, backwards)
    }"""
    x = np.arange(256, dtype=np.float32)
    np.testing.assert_array_equal(hlocc.compile(text, **options)(x, x, donate=(0,)), np.full(256, 255))
    np.testing.assert_array_equal(x, np.arange(256))
