"""Whole modules, from outside and from the fuzzer."""

import gzip
import json
import math

import pytest
from support import ROOT, SHARED, needs_shared

from hlocc import hlo
from hlocc.checking.parser_fuzz import check_round_trip, fuzz_parser

EVERY_OPCODE = (ROOT / "tests/hlo/every_opcode.hlo").read_text()


def check_all(programs):
    """Returns the count of modules."""
    modules = [module for program in programs for module in hlo.parse_all(hlo.read(program))]
    for module in modules:
        hlo.verify(module)
        check_round_trip(module)
    return len(modules)


@needs_shared
def test_files_that_others_wrote():
    assert check_all(sorted((SHARED / "hlo").glob("*.hlo"))) == 120


@needs_shared
def test_conformance_cases():
    with gzip.open(SHARED / "conformance/cases.jsonl.gz") as lines:
        assert check_all(json.loads(line)["hlo"] for line in lines) > 2000


def test_xla_reads_what_we_print():
    xla = pytest.importorskip("jaxlib._hlo")
    printed = hlo.to_text(hlo.parse(hlo.read(EVERY_OPCODE)))
    assert check_all([xla.hlo_module_from_text(printed).to_string()]) == 1


def test_mutated_text_gives_a_module_or_an_error():
    report = fuzz_parser(math.inf, 0, [EVERY_OPCODE], cases=400)
    assert report.failures == []
    assert report.accepted > 5
    assert report.refused > 200
