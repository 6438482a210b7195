"""Modules that other people wrote or dumped compile, and give what XLA gives."""

import contextlib
import functools

import numpy as np
import pytest
from support import SHARED, needs_shared

import hlocc
from hlocc import hlo
from hlocc.checking import engines
from hlocc.checking.agreement import disagreement
from hlocc.checking.arguments import random_arguments
from hlocc.checking.cases import Case
from hlocc.checking.child import Child, ChildError
from hlocc.hlo.patterns import combining_opcode
from hlocc.reference import evaluate_module, leaves

pytestmark = needs_shared
FILES = sorted(path.name for path in (SHARED / "hlo").glob("*.hlo"))
LARGE = [name for name in FILES if name.startswith("dump_")]

ILL_CONDITIONED = "dump_mobilenet_v2.hlo"  # in f32, both compilers' gradients are about 1% from those in f64


@functools.cache
def modules_of(name):
    return hlo.parse_all(hlo.read(SHARED / "hlo" / name))


def compiled(module):
    """None if it calls a GPU library, which is the one excuse."""
    try:
        return hlocc.compile(module, cache=False)
    except hlocc.Error as error:
        assert "GPU library" in error.message
        return None


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name in LARGE)) for name in FILES])
def test_compiles(name):
    executables = [compiled(module) for module in modules_of(name)]
    assert any(executables) or "llama" in name


def has_order_dependent_sum(instruction):
    """HLO leaves the result open, and XLA's is that of a tree."""
    is_sum = instruction.opcode == "reduce" and instruction["to_apply"].root.opcode == "add"
    return is_sum and not combining_opcode(instruction["to_apply"])


def in_f64(module, arguments):
    wide = hlocc.compile(hlo.to_text(module).replace("f32[", "f64["), cache=False)
    return leaves(wide(*(x.astype(np.float64) if x.dtype == np.float32 else x for x in arguments)))


def assert_both_are_rounding_noise(got, expected, precise):
    """Where they differ, their errors are of one order, and hlocc's is mostly the smaller. Some are noise around 0."""
    triples = zip(got, expected, precise, strict=True)
    ratios = [np.linalg.norm(x - exact) / np.linalg.norm(y - exact) for x, y, exact in triples if disagreement(x, y)]
    assert all(0.1 < ratio < 10 for ratio in ratios)
    assert not ratios or np.median(ratios) <= 1


@pytest.fixture(scope="module")
def child():
    """XLA aborts on some modules."""
    with Child(timeout=600) as child:
        yield child


@pytest.mark.long
@pytest.mark.parametrize("name", FILES)
def test_agrees_with_xla_or_else_the_evaluator(name, child):
    for number, module in enumerate(modules_of(name)):
        size = sum(leaf.bytes for parameter in module.entry.parameters for leaf in parameter.shape.leaves())
        instructions = [each for computation in module.computations() for each in computation.instructions]
        is_whole = all(each.attributes.get("literal", True) for each in instructions)
        if size < 1e9 and is_whole and (executable := compiled(module)):
            arguments, expected = random_arguments(module), None
            if not any(map(has_order_dependent_sum, instructions)):
                with contextlib.suppress(ChildError):
                    expected = child.call(engines.run_xla, Case(hlo.to_text(module), arguments))
            expected = expected or leaves(evaluate_module(module, arguments))
            got = leaves(executable(*arguments))
            if name == ILL_CONDITIONED:
                assert_both_are_rounding_noise(got, expected, in_f64(module, arguments))
            else:
                assert disagreement(tuple(got), tuple(expected)) is None, number
