"""Extreme modules compile or are refused, under a cap on memory and time."""

import dataclasses
import html.parser
import os
import re
import subprocess

import extremes
import numpy as np
import pytest
from extremes import X, entry, listed, on_a_huge_array
from isolation import alone, cap
from support import ROOT, require_tools

import hlocc
from hlocc import hlo
from hlocc.compiler import Compilation
from hlocc.errors import UnsupportedError
from hlocc.hlo import limits, sources
from hlocc.libraries import building
from hlocc.options import MAX_DEVICES, MAX_THREADS, Options
from hlocc.passes.arithmetic import MAX_FOLDED
from hlocc.report.page import page

ARGUMENT = np.array([1, -2, 3, 0.5], np.float32)


def run(text, argument=ARGUMENT):
    return hlocc.compile(text, cache=False, threads=2)(argument)


@alone
def test_beyond_a_limit_is_refused_at_once(tmp_path):
    with open(tmp_path / "large.hlo", "wb") as sparse:
        sparse.truncate(limits.MAX_SOURCE_BYTES + 1)
    prime = 2**55 - 55
    programs = [
        tmp_path / "large.hlo",
        extremes.high_rank(limits.MAX_RANK + 1, 0),
        on_a_huge_array(size=1 << 60),
        entry("x = s8[<=4,1000000000] parameter(0)"),
        extremes.doubling_concatenates(60),
        extremes.nested_tuples(5000),
        entry(f"x = {'(' * 100_000}{')' * 100_000} parameter(0)"),
        entry(X, f"row = tuple({listed(['x'] * 1000)})", f"square = tuple({listed(['row'] * 1000)})"),
        extremes.doubling_calls(21),
        extremes.nested_conditionals(21, is_doubling=True),
        *(make(2000) for make in (extremes.nested_loops, extremes.nested_conditionals, extremes.nested_maps)),
        on_a_huge_array(f"y = fft(big), fft_type=RFFT, fft_length={{{prime}}}", size=prime),
    ]
    run(extremes.chain(1))
    cap(100 << 20, more_seconds=5)
    for program in programs:
        with pytest.raises(UnsupportedError, match=r"(more|larger) than \d"):
            hlocc.compile(program)


def test_a_file_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "MAX_SOURCE_BYTES", 1 << 22)
    with pytest.raises(UnsupportedError, match="larger than"):
        hlocc.compile("/dev/zero")


@alone
def test_the_size_of_an_array_costs_the_compiler_nothing():
    size, square = 1 << 40, "m = f32[1048576,1048576] reshape(big)"
    programs = [
        on_a_huge_array("y = reduce(big, zero), dimensions={0}, to_apply=add", size=limits.MAX_ELEMENTS),
        on_a_huge_array("y = exponential(big)", size=limits.MAX_ELEMENTS),
        on_a_huge_array(f"y = reduce-window(big, zero), window={{size={size} pad={size - 1}_0}}, to_apply=add"),
        on_a_huge_array("y = topk(big), k=1000000000"),
        on_a_huge_array(square, "y = dot(m, m), lhs_contracting_dims={1}, rhs_contracting_dims={0}"),
        on_a_huge_array(f"y = pad(big, zero), padding=0_0_{size}", size=4),
        entry("c = f32[4] constant({1,2,3,4})", f"b = f32[{size},4] broadcast(c), dimensions={{1}}", "y = sine(b)"),
        entry(f"c = f32[{size}] constant({{...}})", "y = negate(c)"),
        extremes.doubling_concatenates(30),
        extremes.padded_on_all_sides(30),
        extremes.high_rank(60, 50),
    ]
    run(extremes.chain(1))
    cap(500 << 20, more_seconds=20)
    for program in programs:
        assert len(hlocc.compile(program, cache=False, threads=2).llvm_ir) < 2_000_000


@pytest.mark.parametrize(("size", "is_folded"), [(MAX_FOLDED, True), (MAX_FOLDED + 1, False)])
def test_only_small_constants_are_folded(size, is_folded):
    executable = hlocc.compile(on_a_huge_array("y = multiply(big, big)", size=size))
    assert ("multiply" not in executable.hlo) == is_folded
    np.testing.assert_array_equal(executable(), np.arange(size, dtype=np.float32) ** 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(extremes.nested_loops(limits.MAX_CALL_DEPTH - 1), 8 * ARGUMENT, id="loops"),
        pytest.param(extremes.nested_conditionals(limits.MAX_CALL_DEPTH - 1), 2 * ARGUMENT, id="conditionals"),
        pytest.param(extremes.nested_maps(limits.MAX_CALL_DEPTH - 1), -ARGUMENT, id="maps"),
        pytest.param(extremes.doubling_calls(10), ARGUMENT + 1024, id="calls"),
    ],
)
def test_deep_nesting(text, expected):
    np.testing.assert_array_equal(run(text), expected)


def test_deep_tuples():
    result = run(extremes.nested_tuples(limits.MAX_TUPLE_DEPTH))
    for _ in range(limits.MAX_TUPLE_DEPTH):
        (result,) = result
    np.testing.assert_array_equal(result, -ARGUMENT)


def test_high_ranks():
    x = np.arange(1024, dtype=np.float32).reshape([2] * 10 + [1] * (limits.MAX_RANK - 10))
    np.testing.assert_array_equal(run(extremes.high_rank(limits.MAX_RANK, 10), x), x.T.sum(-1))
    one = np.ones([1] * 10, np.float32)
    np.testing.assert_array_equal(run(extremes.padded_on_all_sides(10), one), np.pad(one, 1))


def test_indices_that_never_simplify():
    expected = x = np.arange(30, dtype=np.float32)
    for n in range(100):
        expected = expected.reshape((2, 5, 3)[n % 3], -1).T.ravel()
    np.testing.assert_array_equal(run(extremes.shuffles(100), x), expected)
    table = np.array([1, 2, 3, 0], np.int32)
    np.testing.assert_array_equal(run(extremes.chained_gathers(601), table), table[table])


@pytest.mark.parametrize("count", [140, pytest.param(10_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("opcode", ["concatenate", "tuple"])
def test_many_operands(opcode, count):
    expected = np.arange(2, count + 2)[:, None] * ARGUMENT
    np.testing.assert_array_equal(np.reshape(run(extremes.wide(opcode, count)), (count, 4)), expected)


@pytest.mark.parametrize("length", [5000, pytest.param(100_000, marks=pytest.mark.long)])
def test_a_long_chain(length):
    np.testing.assert_array_equal(run(extremes.chain(length + 2)), -3 * ARGUMENT)


def test_the_page_of_limits_is_current():
    text = (ROOT / "docs/limits.md").read_text()
    stated = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    for value in (*stated, MAX_FOLDED, MAX_DEVICES, MAX_THREADS):
        assert re.search(
            rf"\| ({value:,}|2\^{value.bit_length() - 1})\b" if value & value - 1 == 0 else rf"\| {value:,}", text
        )


# Names. HLO text allows few characters in one, but its strings, and a module that is built in Python, may hold any.

BREAKOUT = '../../x" */ }\n#error out\n??/\n</script><b id=out> %s {0} \\'
QUOTED = BREAKOUT.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


@pytest.fixture
def oddly_named():
    metadata = f'metadata={{op_name="{QUOTED}" source_file="{QUOTED}" source_line=1}}'
    lines = "hlocc_main = f32[4] parameter(0)", f"llvm.trap = add(hlocc_main, hlocc_main), {metadata}"
    return dataclasses.replace(hlo.parse(hlo.read(entry(*lines))), name=BREAKOUT)


def test_names_stay_inside_the_ir_and_the_dump_folder(oddly_named, tmp_path):
    folder = tmp_path / "a/b/dumps"
    executable = hlocc.compile(oddly_named, dump_to=folder)
    np.testing.assert_array_equal(executable(ARGUMENT), 2 * ARGUMENT)
    assert "\n#error" not in executable.llvm_ir + executable.assembly
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {folder}
    assert all(re.fullmatch(r"hlocc_0000\.[\w.-]+", name) for name in os.listdir(folder))


def test_names_stay_inside_a_header(oddly_named):
    require_tools("cc")
    header = building.build(oddly_named, Options.resolve("cpu", {}), "model").header
    command = ["cc", "-std=c99", "-pedantic", "-Wall", "-Werror", "-fsyntax-only", "-x", "c", "-"]
    subprocess.run(command, input=header, text=True, check=True)


def test_names_stay_inside_a_page(oddly_named):
    def tags(module):
        parser, found = html.parser.HTMLParser(), []
        parser.handle_starttag = lambda tag, attributes: found.append((tag, attributes))
        parser.handle_endtag = found.append
        parser.feed(page(Compilation(module, Options.resolve("cpu", {}))))
        return found

    assert tags(oddly_named) == tags(hlo.parse(hlo.read(extremes.chain(0))))
