import importlib.util
import sys

import pytest
from expanding import assert_core, run_expanded
from support import SHARED, needs_shared

from hlocc import hlo
from hlocc.errors import UnsupportedError
from hlocc.passes.expand import expand, physical_entry

pytestmark = needs_shared


def test_conformance_cases_pass_once_expanded():
    spec = importlib.util.spec_from_file_location("conformance", SHARED / "conformance" / "run.py")
    conformance = sys.modules["conformance"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(conformance)
    for case in conformance.load_cases():
        module = hlo.parse(hlo.read(case.hlo))
        if expand(module) is module:
            assert_core(module)
        else:
            assert conformance.mismatch(case, run_expanded(module, *case.arguments)) is None, case.name


def test_outside_modules_expand_unless_they_call_a_gpu_library():
    for path in sorted((SHARED / "hlo").glob("*.hlo")):
        for module in hlo.parse_all(hlo.read(path)):
            targets = [
                op.attributes.get("custom_call_target", "") for c in module.computations() for op in c.instructions
            ]
            if any(target.startswith(("__cublas", "te_")) for target in targets):
                with pytest.raises(UnsupportedError):
                    expand(module)
            else:
                assert_core(expand(physical_entry(module)))
