"""An implementation that takes every liberty in the numerical contract stays within the slack."""

import numpy as np
import pytest

from hlocc.checking.cases import Case
from hlocc.checking.differential import Contestant
from hlocc.checking.graphs import random_case
from hlocc.hlo.dtypes import F32, F64
from hlocc.reference import MEANINGS, contraction, elementwise, evaluate_module, functions, leaves, reduction, windows
from hlocc.reference.numbers import convert, native, widest


def off_by_two_ulps(meaning, generator):
    def apply(op, *operands):
        result = np.asarray(meaning(op, *operands))
        if op.dtype not in (F32, F64):
            return result
        nudged = result
        toward = generator.choice([-np.inf, np.inf], result.shape).astype(result.dtype)
        for _ in range(2):
            nudged = np.nextafter(nudged, toward)
        return np.where(np.isfinite(result) & (result != 0), nudged, result)

    return apply


def with_other_nans(meaning):
    def apply(op, *operands):
        result = np.asarray(meaning(op, *operands))
        return np.where(np.isnan(result), convert(-widest(result), op.dtype), result) if op.dtype.is_float else result

    return apply


def run_liberally(case):
    generator, exact_accumulator = np.random.default_rng(0), contraction._accumulator
    with pytest.MonkeyPatch.context() as patch:
        for module in (reduction, windows, elementwise):
            patch.setattr(module, "widest", native)
        patch.setattr(
            contraction,
            "_accumulator",
            lambda op: F32 if op.dtype.is_float and op.dtype is not F64 else exact_accumulator(op),
        )
        for opcode in functions.FUNCTIONS.keys() - {"sqrt"}:
            patch.setitem(MEANINGS, opcode, off_by_two_ulps(MEANINGS[opcode], generator))
        for opcode in ("add", "multiply", "maximum", "log"):
            patch.setitem(MEANINGS, opcode, with_other_nans(MEANINGS[opcode]))
        return leaves(evaluate_module(Case(case.text, []).module, case.arguments))


def test_liberties_raise_no_alarm():
    liberal = Contestant("a liberal evaluator", run_liberally)
    for seed in range(400):
        case = random_case(seed)
        assert liberal.problem(case) is None, case.text
