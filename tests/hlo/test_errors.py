"""Each mistake gives an error that says what is wrong, and points at it."""

import re

import pytest

from hlocc import hlo
from hlocc.errors import Error, ParseError, ShapeError, Source, UnsupportedError
from hlocc.hlo import limits

PRELUDE = """sum { a = f32[] parameter(0) b = f32[] parameter(1) c = f32[] add(a, b) }
ENTRY main {
  x = f32[4,6] parameter(0)
  v = f32[6] parameter(1)
  i = s32[] parameter(2)
  s = f32[] parameter(3)
  k = s32[3,1] parameter(4)
"""
GATHER = "gather(x, k), collapsed_slice_dims={0}, index_vector_dim=1"

# In each, @ marks where the error points.
BAD_TEXT = [
    ("y = f32[6] @addd(v, v)", "did you mean add"),
    ("y = @f33[6] add(v, v)", "unknown element type f33"),
    ("y = f32[6] add(v, @w)", "w is not defined"),
    ("y = f32[6] add(v @v)", "expected ',' or ')'"),
    ("y = f32[6] add@(v, v", "never closed"),
    ("y @f32[6] add(v, v)", "expected '='"),
    ("y = f32[6,@] add(v, v)", "expected a dimension's size"),
    ("y = f32[6]@{1} add(v, v)", "layout must list"),
    ("y = @reshape(v)", "expected a shape"),
    ("@x = f32[6] add(v, v)", "defined twice"),
    ("ROOT y = f32[] copy(s) ROOT @z = f32[] copy(s)", "second ROOT"),
    ("@y = f32[] parameter(6)", "no parameter 5"),
    ("@y = f32[] parameter(4)", "used twice"),
    ("y = f32[6] reverse(v), @dimension={0}", "did you mean dimensions"),
    ("y = f32[6] @reverse(v)", "reverse needs dimensions"),
    ("y = f32[6] reverse(v), dimensions=@0", "integers such as {0,1}"),
    ("y = f32[6] reverse(v), dimensions={0}, @dimensions={0}", "given twice"),
    ("y = pred[] compare(s, s), direction=@LESS", "one of EQ, NE"),
    ("y = f32[] call(s), to_apply=@main", "no computation named main"),
    ("y = f32[2] constant(@{1, 2, 3})", "expected 2 values, found 3"),
    ("y = f32[2,2] constant(@{{1}, {2, 3, 4}})", "braces do not nest"),
    ("y = u8[] constant(@256)", "outside the range of u8"),
    ("y = f16[] constant(@1e6)", "outside the range of f16"),
    ("y = s32[] constant(@1.5)", "found '1.5'"),
    ('y = f32[] custom-call(), custom_call_target=@"a', "string is never closed"),
    ("@/* y", "comment is never closed"),
]
BAD_SHAPES = [
    ("y = f32[4,6] add(x, @v)", "operands of add differ: f32[4,6] and f32[6]"),
    ("y = f32[6] add(v, f32[7] @v)", "v is f32[6], not f32[7]"),
    ("@y = f32[7] add(v, v)", "gives f32[6], not f32[7]"),
    ("@y = f32[6] add(v)", "takes 2 operands, not 1"),
    ("y = s32[] sine(@i)", "sine does not take s32[]"),
    ("y = f32[] select(@i, s, s)", "must be pred[]"),
    ("@y = pred[] compare(i, i), direction=LT, type=FLOAT", "cannot compare s32"),
    ("y = f64[] bitcast-convert(@v)", "last dimension of 2"),
    ("@y = f32[5] reshape(v)", "6 elements are not 5"),
    ("y = f32[6,4] broadcast(@v), dimensions={1}", "does not match"),
    ("@y = f32[4,4] transpose(x), dimensions={0,0}", "names a dimension twice"),
    ("@y = f32[6] reverse(v), dimensions={-1}", "no dimension -1"),
    ("@y = f32[7] slice(v), slice={[0:7]}", "within a dimension of size 6"),
    ("@y = f32[0] pad(v, s), padding=-7_0", "cannot take the padding"),
    ("y = f32[10,6] concatenate(x, @v), dimensions={0}", "cannot concatenate"),
    ("@y = f32[7] dynamic-slice(v, i), dynamic_slice_sizes={7}", "does not fit"),
    ("@y = f32[4,6] dynamic-update-slice(x, x, i)", "expected 2, found 1"),
    (f"@y = f32[3,6] {GATHER}, offset_dims={{2}}, start_index_map={{0}}, slice_sizes={{1,6}}", "no dimension 2"),
    (f"@y = f32[3,6] {GATHER}, offset_dims={{1}}, start_index_map={{0,1}}, slice_sizes={{1,6}}", "start_index_map"),
    (f"@y = f32[3,6] {GATHER}, offset_dims={{1}}, start_index_map={{0}}, slice_sizes={{2,6}}", "at most 1"),
    ("y = f32[] reduce(v, @i), dimensions={0}, to_apply=sum", "initial value"),
    ("@y = s32[] reduce(k, i), dimensions={0,1}, to_apply=sum", "passes s32[] to parameter 0 of sum"),
    ("@y = f32[6] reduce-window(v, s), window={size=1 stride=0}, to_apply=sum", "must be positive"),
    ("@y = f32[6] sort(v), dimensions={0}, to_apply=sum", "to give pred[]"),
    ("@y = f32[6] dot(x, v), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "differ in size: [4] and [6]"),
    ("y = f32[4,6] convolution(x, @k), dim_labels=bf_io->bf", "has 6 features"),
    ("y = f32[4,6] cholesky(@x)", "square matrices"),
    ("t = (f32[]) tuple(s) y = f32[] get-tuple-element(@t), index=1", "no index 1"),
    ("@y = f32[] while(s), condition=sum, body=sum", "which takes 2"),
    ('@y = f32[] custom-call(v), custom_call_target="f", output_to_operand_aliasing={{}: (0, {})}', "differ in size"),
]


def load(text):
    hlo.verify(hlo.parse(Source("model.hlo", text)))


@pytest.mark.parametrize(
    ("kind", "line", "message"), [(ParseError, *c) for c in BAD_TEXT] + [(ShapeError, *c) for c in BAD_SHAPES]
)
def test_mistake(kind, line, message):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        load(f"{PRELUDE}{line.replace('@', '')}\n}}")
    assert str(caught.value).startswith(f"model.hlo:8:{line.index('@') + 1}: error: ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("// nothing", "found no code"),
        ("HloModule m", "expected a computation, found the end"),
        ("m { }", "is empty"),
        ("m { x = f32[] constant(0)", "expected an instruction or '}'"),
        ("m { x = f32[] constant(0) }\n// -----\nm { x = f32[] constant(0) }", "expected one module, found 2"),
        ("m () -> s32[] { x = f32[] constant(0) }", "the signature of m says s32[]"),
        ("HloModule m, entry_computation_layout={()->s32[]} m { x = f32[] constant(0) }", "layout says s32[]"),
        ("HloModule m, input_output_alias={ {}: (0, {}) } m { x = f32[] constant(0) }", "no such input"),
    ],
)
def test_mistake_in_the_module(text, message):
    with pytest.raises(Error, match=re.escape(message)):
        load(text)


def nested_calls(depth):
    calls = (f"f{n + 1} {{ x = f32[] call(), to_apply=f{n} }}\n" for n in range(depth - 1))
    return "f0 { x = f32[] constant(0) }\n" + "".join(calls)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: f"m {{ x = f32[{','.join('1' * n)}] parameter(0) }}", limits.MAX_RANK),
        (lambda n: f"m {{ x = f32[0,{n}] parameter(0) }}", limits.MAX_ELEMENTS),
        (lambda n: f"m {{ x = {'(' * n}{')' * n} parameter(0) }}", limits.MAX_TUPLE_DEPTH),
        (nested_calls, limits.MAX_CALL_DEPTH),
    ],
)
def test_limits(make, limit):
    load(make(limit))
    with pytest.raises(UnsupportedError, match="more than"):
        load(make(limit + 1))


def test_calls_cannot_multiply_without_limit():
    twice = "x = f32[] call(), to_apply=f{0} y = f32[] call(), to_apply=f{0} z = add(x, y)"
    with pytest.raises(UnsupportedError, match="once its calls are inlined"):
        load("f0 { x = f32[] constant(0) }" + "".join(f"f{n + 1} {{ {twice.format(n)} }}" for n in range(40)))


def test_inferred_tuples_cannot_grow_without_limit():
    steps = "".join(f"x{n + 1} = tuple({', '.join([f'x{n}'] * 200)})\n" for n in range(30))
    with pytest.raises(UnsupportedError, match="tuple has more than"):
        load(f"m {{ x0 = f32[] parameter(0)\n{steps}}}")
