"""The text forms that the parser takes, and that printing undoes."""

import numpy as np
import pytest
from support import ROOT

from hlocc import hlo
from hlocc.checking.parser_fuzz import check_round_trip
from hlocc.errors import Source
from hlocc.hlo import ops
from hlocc.hlo.attributes import ConvolutionLabels, Padding, Range, WindowDimension
from hlocc.hlo.dtypes import F32
from hlocc.hlo.graph import Alias, Module
from hlocc.hlo.inference.rules import RULES
from hlocc.hlo.opcodes import ELEMENTWISE, OPCODES
from hlocc.hlo.shapes import Layout, Shape

EVERY_OPCODE = ROOT / "tests/hlo/every_opcode.hlo"


def load(text):
    module = hlo.parse(hlo.read(text))
    hlo.verify(module)
    check_round_trip(module)
    return module


def instructions(module):
    return [op for computation in module.computations() for op in computation.instructions]


def test_every_opcode_has_a_rule_and_an_example():
    assert set(RULES) == set(OPCODES)
    assert {op.opcode for op in instructions(load(EVERY_OPCODE))} >= set(OPCODES) - ELEMENTWISE


def test_attribute_values():
    module = load(EVERY_OPCODE)
    found = {op.opcode: op for op in instructions(module)}
    assert module.aliases == (Alias((0,), 0, (), must=True),)
    assert found["slice"]["slice"] == (Range(1, 3), Range(0, 6, 2))
    assert found["pad"]["padding"] == (Padding(1, 0), Padding(-1, 0, 1))
    assert found["convolution"]["window"] == (WindowDimension(2, 1, 1, 2, 2, 2, True),)
    assert found["convolution"]["dim_labels"] == ConvolutionLabels(0, 2, (1,), 1, 2, (0,), 0, 2, (1,))
    assert found["convolution"]["batch_group_count"] == 1
    assert found["dot"]["lhs_batch_dims"] == ()
    assert found["copy"].shape.layout == Layout((0, 1), ((2, 2),), "S(1)")
    assert found["set-dimension-size"].shape.dynamic == (0,)
    assert found["custom-call"]["backend_config"] == '{"n": [1, {}]}'
    assert found["custom-call"]["output_to_operand_aliasing"] == (Alias((), 0),)
    assert found["infeed"]["infeed_config"].encode(errors="surrogateescape") == b'a"b\\c\n\xff'
    for op in found.values():
        hash(tuple(op.attributes.values()))


@pytest.mark.parametrize(
    "text",
    [
        "main { x = f32[8] parameter(0) y = f32[8] add(x, x) }",
        "main { x = f32[8] parameter(0) y = add(x, x) }",
        "HloModule m:\n%main (x: f32[8]) -> f32[8]{\n%x = f32[8]{0} parameter(0)\nROOT y = f32[8] add(f32[8] %x, x)\n}",
        "// a\nmain /* { */ {\n\tx = f32[ 8 ] parameter( 0 ) // }\n y = f32[8]\n add(x,\n /*index=1*/x)\n}",
        "\ufeffmain {\r\n\r\nx = f32[8] parameter(0)\r\nROOT y = f32[8] add(x, x)\r\ndead = f32[] constant(0)\r\n}\r\n",
        "main { // old line ends\rx = f32[8] parameter(0)\ry = f32[8] add(x, x)\r}",
        "ENTRY main { x = f32[8] parameter(0) y = f32[8] add(x, x) } later { z = f32[] constant(1) }",
        'HloModule m\nFileNames\n1 "a}"\nStackFrames\n1 {a=1}\nmain { x = f32[8] parameter(0) y = f32[8] add(x, x) }',
    ],
)
def test_spellings_of_one_module(text):
    body = hlo.to_text(load(text)).split("ENTRY")[1]
    assert body == " main {\n  x = f32[8] parameter(0)\n  ROOT y = f32[8] add(x, x)\n}\n"


def test_names_may_be_keywords_and_parameters_out_of_order():
    entry = load("add { add = f32[] parameter(1) %ROOT = s32[] parameter(0) ROOT %f32 = f32[] add(add, add) }").entry
    assert [parameter.name for parameter in entry.parameters] == ["ROOT", "add"]


def test_annotations_are_kept_as_written():
    text = r"""m { x = f32[] parameter(0), metadata={op_name="a//b/*\'}"}
        , sharding={devices=[2,2]<=[2,2]T(1,0)}, backend_config={a: {b: [1]}} }"""
    assert dict(load(text).entry.root.origin.annotations) == {
        "metadata": r"""{op_name="a//b/*\'}"}""",
        "sharding": "{devices=[2,2]<=[2,2]T(1,0)}",
        "backend_config": "{a: {b: [1]}}",
    }


def test_settings_that_start_alike_are_not_confused():
    text = """less { a = f32[] parameter(0) b = f32[] parameter(1)
      c = pred[] compare(a, b), direction=LT
      d = pred[] compare(a, b), direction=LT,
        type=TOTALORDER
      e = pred[] compare(a, b), direction=LT
      ROOT f = tuple(c, d, e) }"""
    assert [op["type"] for op in load(text).entry.root.operands] == [None, "TOTALORDER", None]


def test_branches_on_a_pred_are_in_the_order_true_false():
    text = """yes { x = f32[] parameter(0) } no { x = f32[] parameter(0) }
      main { p = pred[] parameter(0) x = f32[] parameter(1)
      y = f32[] conditional(p, x, x), false_computation=no, true_computation=yes }"""
    assert [branch.name for branch in load(text).entry.root["branch_computations"]] == ["yes", "no"]


def test_effects_are_kept_in_order_though_nothing_reads_them():
    text = """log { x = f32[] parameter(0)
      a = () custom-call(x), custom_call_target="log", custom_call_has_side_effect=true }
      main { ROOT x = f32[] parameter(0)
      first = () call(x), to_apply=log
      pure = () custom-call(x), custom_call_target="log"
      start = token[] after-all()
      second = token[] outfeed(x, start) }"""
    assert [op.name for op in load(text).entry.effects] == ["first", "second"]


def test_async_sugar_becomes_a_wrapper():
    text = """main { x = f32[2] parameter(0)
      a = ((f32[2]), f32[2], s32[]) reverse-start(x), dimensions={0}
      b = f32[2] reverse-done(a) }"""
    done = load(text).entry.root
    assert (done.opcode, done.operands[0].opcode) == ("async-done", "async-start")
    assert done.operands[0]["calls"].root["dimensions"] == (0,)


def test_modules_split_by_dashes():
    text = "// top\n// -----\na { x = f32[] constant(1) }\n// -----\nHloModule b\na { x = f32[] constant(2) }\n"
    assert [module.name for module in hlo.parse_all(Source("two", text))] == ["a", "b"]


def test_a_built_graph_prints_with_unique_names():
    def body(x):
        return ops.elementwise("add", ops.reduce("add", x, 0, [0]), ops.reduce("add", x, np.nan, [1]))

    module = Module("9 lives", ops.computation("add", [Shape(F32, (3, 3))], body))
    hlo.verify(module)
    check_round_trip(module)


def test_a_long_chain_needs_no_recursion():
    steps = "".join(f"x{n + 1} = f32[] negate(x{n})\n" for n in range(5000))
    assert len(load(f"main {{ x0 = f32[] parameter(0)\n{steps}}}").entry.instructions) == 5001


def test_an_empty_constant_with_many_rows_is_short():
    text = "ENTRY e { ROOT c = f32[1000000,1000000,0] constant({}) }"
    assert "constant({})" in hlo.to_text(hlo.parse(hlo.read(text)))
