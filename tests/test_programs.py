"""Whole programs: the examples, the benchmarks, random graphs and outside cases."""

import importlib
import sys

import jax
import numpy as np
import pytest
from programs import text_of
from support import ROOT, SHARED, needs_shared

import hlocc
from hlocc import hlo
from hlocc.checking import differential
from hlocc.checking.agreement import disagreement
from hlocc.checking.arguments import random_arguments

sys.path.append(str(ROOT / "benchmarks"))
compare, workloads, reports = map(importlib.import_module, ("compare", "workloads", "reports"))


@pytest.mark.parametrize("name", ["softmax", "mlp", "heat"])
def test_example(name):
    path = ROOT / "examples" / f"{name}.hlo"
    arguments = random_arguments(hlo.parse(hlo.read(path)))
    assert disagreement(hlocc.compile(path)(*arguments), hlocc.evaluate(path, *arguments)) is None


def run(function, arguments):
    return jax.tree.leaves(hlocc.compile(text_of(function, *arguments), cache=False)(*jax.tree.leaves(arguments)))


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_agrees_with_xla(name):
    workloads.rng = np.random.default_rng(0)
    with jax.enable_x64(name.endswith("_f64")):
        function, arguments = workloads.WORKLOADS[name](1)
        expected = [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(function)(*arguments))]
        assert compare.disagreement(run(function, arguments), expected, compare.LOOSE.get(name, 1e-3)) is None


@pytest.mark.parametrize("name", [name for name in reports.CASES if name.startswith("result/")])
def test_fault_reported_against_xla(name):
    with jax.enable_x64(name.endswith("_f64")):
        case = reports.CASES[name]()
        for got, expected in zip(run(case.fn, case.args), jax.tree.leaves(case.expected), strict=True):
            np.testing.assert_allclose(got, expected, case.rtol, case.atol)


def test_random_graphs_agree_with_the_evaluator():
    outcomes = list(differential.run(seed=0, count=400))
    assert len(outcomes) == 400
    assert [(outcome.seed, finding.problem) for outcome in outcomes for finding in outcome.findings] == []


@needs_shared
def test_a_sample_of_the_conformance_cases():
    spec = importlib.util.spec_from_file_location("conformance", SHARED / "conformance" / "run.py")
    sys.modules["conformance"] = conformance = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(conformance)
    cases = conformance.load_cases()[::7]
    problems = {case.name: conformance.mismatch(case, conformance.run(case, "hlocc", "cpu")) for case in cases}
    assert cases and not {name: problem for name, problem in problems.items() if problem}
