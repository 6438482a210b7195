"""The evaluator against results that it had no part in."""

import runpy

import numpy as np
import pytest
from support import SHARED, needs_shared

from hlocc import hlo
from hlocc.checking.agreement import EXACT, disagreement
from hlocc.checking.xla import XlaProgram
from hlocc.reference import evaluate_module


@needs_shared
def test_conformance_cases():
    suite = runpy.run_path(str(SHARED / "conformance" / "run.py"))
    problems = {
        case.name: suite["mismatch"](case, evaluate_module(hlo.parse(hlo.read(case.hlo)), case.arguments))
        for case in suite["load_cases"]()
    }
    assert problems
    assert {name: problem for name, problem in problems.items() if problem} == {}


@pytest.mark.parametrize(("algorithm", "words"), [("rng_three_fry", 2), ("rng_philox", 3), ("rng_default", 2)])
def test_random_bits_are_those_of_xla(algorithm, words):
    pytest.importorskip("jax")
    results = [f"(u64[{words}], {shape})" for shape in ("u32[3,5,3]", "u8[3,4]", "u64[5]", "u16[]")]
    draws = [f"r{k} = {result} rng-bit-generator(s), algorithm={algorithm}" for k, result in enumerate(results)]
    lines = [f"s = u64[{words}] parameter(0)", *draws, f"ROOT r = ({', '.join(results)}) tuple(r0, r1, r2, r3)"]
    module = hlo.parse(hlo.read("HloModule m\nENTRY main {\n" + "\n".join(lines) + "\n}"))
    state = np.array([0x0123456789ABCDEF, 2**64 - 2, 7][:words], np.uint64)  # The counter is about to carry.
    assert disagreement(evaluate_module(module, [state]), XlaProgram(module)(state), [EXACT] * 8) is None
