"""Each rare op means the same once it is expanded."""

import ml_dtypes
import numpy as np
import pytest
from expanding import assert_core, assert_same_meaning, entry, parsed, random_array, run_expanded

from hlocc import hlo
from hlocc.errors import UnsupportedError
from hlocc.hlo import ops
from hlocc.hlo.dtypes import S8, S32, S64, U32, U64
from hlocc.hlo.graph import Alias, Module
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand import boundary_shapes, expand, physical_entry
from hlocc.reference import evaluate_module

CALLEES = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] add(a, b) }
cadd { a = c64[] parameter(0)  b = c64[] parameter(1)  c = c64[] add(a, b) }
cmul { a = c64[] parameter(0)  b = c64[] parameter(1)  c = c64[] multiply(a, b) }
negate { a = f32[] parameter(0)  b = f32[] negate(a) }
same { a = f32[] parameter(0) }
double { a = f32[4] parameter(0)  b = f32[4] add(a, a) }
branching {
  a = f32[] parameter(0)  b = f32[] parameter(1)
  p = pred[] compare(a, b), direction=LT
  c = f32[] conditional(p, b, a), true_computation=same, false_computation=same
  d = f32[] call(c), to_apply=same
}
small {
  a = f32[] parameter(0)  k = f32[] constant(9)  s = f32[] multiply(a, a)  p = pred[] compare(s, k), direction=LT
}
twice { a = f32[] parameter(0)  b = f32[] add(a, a) }
looping { a = f32[] parameter(0)  b = f32[] while(a), condition=small, body=twice }
looping_reducer { a = f32[] parameter(0)  b = f32[] parameter(1)  c = f32[] while(a), condition=small, body=twice }
step { x = f32[3] parameter(0)  c = f32[3] parameter(1)  s = f32[3] subtract(x, c)  t = (f32[3], f32[3]) tuple(c, s) }
by_real {
  a = c64[] parameter(0)  b = c64[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
  x = f32[] real(a)  y = f32[] real(b)  p = pred[] compare(x, y), direction=LT
}
near { z = c64[] parameter(0)  r = f32[] abs(z)  k = f32[] constant(9)  p = pred[] compare(r, k), direction=LT }
spin { z = c64[] parameter(0)  k = c64[] constant((1, 2))  w = c64[] multiply(z, k) }
"""
VECTOR = "x = f32[4] parameter(0)\n"

EXACT = {
    "fusion": VECTOR + "y = f32[4] fusion(x), kind=kLoop, calls=double",
    "barriers": VECTOR
    + """t = token[] after-all()
        a = f32[4] add-dependency(x, t)  b = f32[4] opt-barrier(a)  c = f32[4] copy(b)
        d = f32[4] custom-call(c), custom_call_target="Sharding" """,
    "async": VECTOR
    + """s = ((f32[4]), f32[4], s32[]) async-start(x), calls=double
        u = ((f32[4]), f32[4], s32[]) async-update(s)  d = f32[4] async-done(u)
        c = (f32[4], f32[4], u32[]) copy-start(d)  e = f32[4] copy-done(c)""",
    "collectives": VECTOR
    + """a = f32[4] all-reduce(x), replica_groups={{0}}, to_apply=add
        s = (f32[4], f32[4]) all-gather-start(a), dimensions={0}, replica_groups=[1,1]<=[1]
        g = f32[4] all-gather-done(s)
        p = f32[4] collective-permute(g), source_target_pairs={{0,0}}
        q = f32[4] collective-permute(g), source_target_pairs={}
        i = u32[] replica-id()  t = (f32[4], f32[4], u32[]) tuple(p, q, i)""",
    "ragged exchange": """x = f32[6,2] parameter(0)  y = f32[7,2] parameter(1)
        a = s32[2] constant({0, 3})  n = s32[2] constant({2, 3})  b = s32[2] constant({5, 1})
        r = f32[7,2] ragged-all-to-all(x, y, a, n, b, n), replica_groups={{0}}""",
    "map": VECTOR + "y = f32[4] parameter(1)  z = f32[4] map(x, y), dimensions={0}, to_apply=branching",
    "map with a loop": "x = f32[2,3] parameter(0)  z = f32[2,3] map(x), dimensions={0,1}, to_apply=looping",
    "branching reducer": VECTOR
    + "i = f32[] constant(-inf)  r = f32[] reduce(x, i), dimensions={0}, to_apply=branching",
    "scan": """x = f32[3,5] parameter(0)  c = f32[3] parameter(1)
        s = (f32[3,5], f32[3]) scan(x, c), dimensions={1}, num_carries=1, is_reverse=true, to_apply=step""",
    "smallest": "x = s8[3,40] parameter(0)  y = (s8[3,7], s32[3,7]) topk(x), k=7, largest=false",
    "TopK": 'x = f32[3,9] parameter(0)  y = (f32[3,2], s32[3,2]) custom-call(x), custom_call_target="TopK"',
    "bitcast": "x = f32[2,3,4]{0,2,1} parameter(0)  y = s32[8,3]{0,1} bitcast(x)",
    "bitcast from complex": "x = c64[3] parameter(0)  y = u16[12] bitcast(x)",
    "bitcast to complex": "x = f64[3] parameter(0)  y = c64[3] bitcast(x)",
    "bitcast to bytes": "x = f32[2,3]{0,1} parameter(0)  y = u8[4,6] bitcast(x)",
    **{
        f"{source} to {target}": f"x = {source} parameter(0)  y = {target} bitcast-convert(x)"
        for pair in [
            ("f64[3]", "s16[3,4]"),
            ("s8[3]", "s4[3,2]"),
            ("u16[]", "u2[8]"),
            ("c128[3]", "c64[3,2]"),
        ]
        for source, target in (pair, pair[::-1])
    },
    "stochastic": "x = f32[99] parameter(0)  r = u32[99] parameter(1)  y = s8[99] stochastic-convert(x, r)",
    "reversed kernel": """x = s32[2,5,6,3] parameter(0)  k = s32[2,3,3,4] parameter(1)
        y = s32[2,4,4,4] convolution(x, k), window={size=2x3 rhs_reversal=0x1}, dim_labels=b01f_01io->b01f""",
    **{
        f"batch groups in {labels}": f"""x = s32{dims} parameter(0)  k = s32[2,3,4] parameter(1)
            y = s32[3,4,4] convolution(x, k), window={{size=2}}, dim_labels={labels}_0io->b0f, batch_group_count=2"""
        for labels, dims in [("b0f", [6, 5, 3]), ("f0b", [3, 5, 6])]
    },
    "ragged rows": """x = s32[2,7,3] parameter(0)  y = s32[3,2,3,4] parameter(1)
        g = s32[2,3] constant({{2,0,4},{1,5,1}})
        r = s32[2,7,4] ragged-dot(x, y, g), lhs_batch_dims={0}, rhs_batch_dims={1}, lhs_contracting_dims={2},
            rhs_contracting_dims={2}, lhs_ragged_dims={1}, rhs_group_dims={0}""",
    "ragged sum": """x = s32[5,7] parameter(0)  y = s32[7,4] parameter(1)  g = s32[3] constant({2,0,4})
        r = s32[3,5,4] ragged-dot(x, y, g), lhs_contracting_dims={1}, rhs_contracting_dims={0}, lhs_ragged_dims={1}""",
    "complex sort": """z = c64[9] parameter(0)  i = s32[9] parameter(1)
        s = (c64[9], s32[9]) sort(z, i), dimensions={0}, to_apply=by_real""",
    **{
        f"{algorithm} {state} {shape}": f"""s = u64[{state}] parameter(0)
            r = (u64[{state}], {shape}) rng-bit-generator(s), algorithm={algorithm}"""
        for algorithm, state in [("rng_three_fry", 2), ("rng_philox", 2), ("rng_philox", 3), ("rng_default", 2)]
        for shape in ["u32[]", "u32[3,4,5]", "u8[3,7,5]", "u64[3,3]", "u16[0]"]
    },
}

FEATURES = "x = f32[4,3,5] parameter(0)  a = f32[3] parameter(1)  b = f32[3] parameter(2)  v = f32[3] multiply(b, b)\n"
CLOSE = {
    "training": FEATURES
    + "y = (f32[4,3,5], f32[3], f32[3]) batch-norm-training(x, a, b), epsilon=0.1, feature_index=1",
    "inference": FEATURES + "y = f32[4,3,5] batch-norm-inference(x, a, b, a, v), epsilon=0.1, feature_index=1",
    "gradient": FEATURES
    + """g = f32[4,3,5] parameter(3)
        y = (f32[4,3,5], f32[3], f32[3]) batch-norm-grad(x, a, b, v, g), epsilon=0.1, feature_index=1""",
    "narrow result": """x = f64[3,4] parameter(0)
        y = f32[3,3] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}""",
    "complex loop": "z = c64[] parameter(0)  w = c64[] while(z), condition=near, body=spin",
    "complex convolution": """x = c64[2,5,3] parameter(0)  k = c64[2,3,4] parameter(1)
        y = c64[2,4,4] convolution(x, k), window={size=2}, dim_labels=b0f_0io->b0f""",
    **{
        f"complex scatter by {combiner}": f"""z = c64[5] parameter(0)  u = c64[3] parameter(1)
            i = s32[3] constant({{1,4,1}})
            s = c64[5] scatter(z, i, u), update_window_dims={{}}, inserted_window_dims={{0}},
                scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply={combiner}"""
        for combiner in ("cadd", "cmul")
    },
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_expansion(name):
    assert_same_meaning(entry(EXACT[name], CALLEES))


@pytest.mark.parametrize("name", CLOSE)
def test_expansion_within_rounding(name):
    assert_same_meaning(entry(CLOSE[name], CALLEES), tolerance=1e-6)


def test_scalar_bounds_and_conditions_are_broadcast():
    body = (
        VECTOR
        + "l = f32[] parameter(1)  p = pred[] parameter(2)  c = f32[4] clamp(l, x, x)  s = f32[4] select(p, c, x)"
    )
    assert_same_meaning(hlo.parse(hlo.read(f"ENTRY main {{ {body} }}")))


def test_a_core_module_is_returned_as_it_is():
    module = entry(VECTOR + "i = f32[] constant(0)  r = f32[] reduce(x, i), dimensions={0}, to_apply=add", CALLEES)
    assert expand(module) is module


@pytest.mark.parametrize("dtype", [S8, U32, S32, U64, S64])
def test_mulhi_gives_the_high_half_of_the_product(dtype):
    x, y = (random_array(200, dtype.numpy, seed) for seed in (0, 1))
    main = ops.computation("main", [Shape(dtype, (200,))] * 2, lambda a, b: ops.elementwise("mulhi", a, b))
    (high,) = run_expanded(Module("m", main), x, y)
    assert high.tolist() == [a * b >> dtype.bits for a, b in zip(x.tolist(), y.tolist(), strict=True)]


def test_the_philox_counter_carries():
    module = entry("s = u64[3] parameter(0)  r = (u64[3], u32[21]) rng-bit-generator(s), algorithm=rng_philox")
    assert_same_meaning(module, np.array([5, 2**64 - 2, 7], np.uint64))


@pytest.mark.parametrize(
    ("dtype", "distribution", "mean", "deviation"),
    [
        ("f32", "uniform", 4, 4 / 12**0.5),
        ("bf16", "uniform", 4, 4 / 12**0.5),
        ("s32", "uniform", 3.5, 1.25**0.5),
        ("f64", "normal", 2, 6),
    ],
)
def test_rng_has_its_distribution_and_never_repeats_itself(dtype, distribution, mean, deviation):
    draw = f"{dtype}[20000] rng(a, b), distribution=rng_{distribution}"
    shape = f"({dtype}[20000], {dtype}[20000])"
    body = f"a = {dtype}[] constant(2)  b = {dtype}[] constant(6)  x = {draw}  y = {draw}  t = {shape} tuple(x, y)"
    x, y = (array.astype(float) for array in run_expanded(entry(body)))
    assert x.mean() == pytest.approx(mean, abs=deviation / 30)
    assert x.std() == pytest.approx(deviation, rel=0.03)
    assert abs(np.corrcoef(x, y)[0, 1]) < 0.03
    assert distribution == "normal" or (x.min() >= 2 and x.max() < 6)


def test_rng_draws_afresh_on_each_turn_of_a_loop():
    callees = """
    draw { a = f32[] constant(0)  b = f32[] constant(1)  r = f32[1] rng(a, b), distribution=rng_uniform }
    body {
      s = (s32[], f32[9]) parameter(0)  i = s32[] get-tuple-element(s), index=0
      x = f32[9] get-tuple-element(s), index=1
      r = f32[1] call(), to_apply=draw  y = f32[9] dynamic-update-slice(x, r, i)
      one = s32[] constant(1)  j = s32[] add(i, one)  t = (s32[], f32[9]) tuple(j, y)
    }
    more {
      s = (s32[], f32[9]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(9)
      p = pred[] compare(i, n), direction=LT
    }"""
    module = entry("s = (s32[], f32[9]) parameter(0)  w = (s32[], f32[9]) while(s), condition=more, body=body", callees)
    assert len(set(run_expanded(module, (0, np.zeros(9, np.float32)))[1])) == 9


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("t = token[] after-all()\n i = (f32[], token[]) infeed(t)", "infeed"),
        (VECTOR + 'y = f32[2] custom-call(x), custom_call_target="xla.sdy.GlobalToLocalShape"', "GlobalToLocal"),
        (VECTOR + 'y = f32[4] custom-call(x), custom_call_target="__cudnn$convForward"', "__cudnn$convForward"),
        (VECTOR + "i = f32[] constant(0) y = f32[] reduce(x, i), dimensions={0}, to_apply=looping_reducer", "reduce"),
        ("x = c64[<=4] parameter(0)\n y = c64[<=4] fft(x), fft_type=FFT, fft_length={4}", "fft"),
    ],
)
def test_a_refusal_names_the_op_and_its_place(body, named):
    with pytest.raises(UnsupportedError) as caught:
        expand(entry(body, CALLEES))
    assert named in caught.value.message
    assert caught.value.at.line == CALLEES.count("\n") + 4


def test_the_physical_entry_takes_and_gives_memory():
    module = parsed("""
    HloModule m, input_output_alias={ {1,0}: (0, {1}, may-alias) },
      entry_computation_layout={((token[], c64[2,3]{0,1}))->(s4[2,3,4]{1,0,2}, (c64[2,3]{0,1}))}
    ENTRY main {
      p = (token[], c64[2,3]) parameter(0)  z = c64[2,3] get-tuple-element(p), index=1  w = c64[2,3] negate(z)
      i = s4[2,3,4] iota(), iota_dimension=2  u = (c64[2,3]) tuple(w)  t = (s4[2,3,4], (c64[2,3])) tuple(i, u)
    }""")
    physical = expand(physical_entry(module))
    assert_core(physical)
    assert physical.aliases == (Alias((1,), 1),)
    assert boundary_shapes(module) == module.entry_layout
    memory = random_array((3, 2, 2), np.float32)
    counts, negated = evaluate_module(physical, [np.zeros(0, bool), memory])
    np.testing.assert_array_equal(negated, -memory)
    np.testing.assert_array_equal(counts, np.arange(4).repeat(6).reshape(4, 2, 3).astype(ml_dtypes.int4))


def test_a_bitcast_of_a_parameter_reads_its_memory():
    physical = expand(physical_entry(entry("x = f32[2,3]{0,1} parameter(0)  y = f32[6] bitcast(x)")))
    memory = random_array((3, 2), np.float32)
    np.testing.assert_array_equal(evaluate_module(physical, [memory])[0], memory.ravel())


def test_native_calls_get_physical_arrays_and_keep_their_effects():
    module = entry("""z = c64[2,3] parameter(0)  t = token[] after-all()
        a = (f32[4,5]{0,1}, token[]) custom-call(z, t), custom_call_target="first", custom_call_has_side_effect=true,
            operand_layout_constraints={c64[2,3]{0,1}, token[]}
        b = () custom-call(), custom_call_target="second", custom_call_has_side_effect=true
        ROOT w = c64[2,3] negate(z)""")
    expanded = expand(expand(physical_entry(module)))
    assert_core(expanded)
    first, second = expanded.entry.effects
    assert [str(operand.shape) for operand in first.operands] == ["f32[3,2,2]", "pred[0]"]
    assert str(first.shape) == "(f32[5,4], pred[0])"
    original = module.entry.effects[0]
    assert first["declared"] == (original["operand_layout_constraints"], original.shape)
    assert second["custom_call_target"] == "second"
