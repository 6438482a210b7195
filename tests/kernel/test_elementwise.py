"""Every exact elementwise op on every real type gives the evaluator's bits."""

import platform

import ml_dtypes
import numpy as np
import pytest

import hlocc
from hlocc.checking.math_sweep import FUNCTIONS
from hlocc.hlo import ops
from hlocc.hlo.dtypes import BF16, DTYPES, F16, F32, F64, PRED, S8, S32, S64, U8, U32, U64
from hlocc.hlo.graph import Instruction, Module
from hlocc.hlo.opcodes import ELEMENTWISE, OPCODES
from hlocc.hlo.shapes import Shape
from hlocc.reference import evaluate_module
from hlocc.reference.numbers import from_bits, to_bits, type_of

REAL = [dtype for dtype in DTYPES.values() if dtype.kind in ("pred", "signed", "unsigned", "float")]
FLOATS = [dtype for dtype in REAL if dtype.is_float]
EXACT = [
    *("abs", "add", "divide", "multiply", "negate", "remainder", "sign", "sqrt", "subtract", "real", "imag"),
    *("ceil", "floor", "round-nearest-afz", "round-nearest-even", "clamp", "maximum", "minimum"),
    *("and", "not", "or", "xor", "count-leading-zeros", "popcnt", "mulhi"),
    *("shift-left", "shift-right-arithmetic", "shift-right-logical"),
]
# The oldest x86-64 has no FMA, no rounding instruction and no f16 conversion.
OLDEST = "x86-64" if platform.machine() == "x86_64" else "generic"


def targets(dtypes, also_on_oldest):
    return pytest.mark.parametrize(
        ("dtype", "cpu"), [(dtype, None) for dtype in dtypes] + [(dtype, OLDEST) for dtype in also_on_oldest], ids=str
    )


def corners(dtype):
    if dtype.bits <= 4:
        return from_bits(np.arange(1 << dtype.bits), dtype)
    if dtype.is_integer:
        least, greatest = dtype.limits
        numbers = [0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, least, least + 1, greatest]
        return from_bits(np.array([number % 2**64 for number in numbers], np.uint64), dtype)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.5, 0.5 - float(info.epsneg) / 2, 1, 1.5, 2.5, 3, 2.0**info.nmant + 1, np.inf, np.nan]
    sizes = np.array(sizes + [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.max)])
    return np.concatenate([sizes, -sizes]).astype(dtype.numpy)


def random(dtype, count, seed):
    """Half any bits at all, half small numbers."""
    rng = np.random.default_rng(seed)
    anything = from_bits(rng.integers(0, 2**64, count, np.uint64), dtype)
    small = rng.normal(0, 9, count) if dtype.is_float else rng.integers(-9, 70, count)
    return np.where(rng.random(count) < 0.5, anything, small.astype(dtype.numpy))


def every_value(dtype):
    """Or, for wide types, the corners and all that lies at or beside a tie or a limit of a narrower type."""
    if dtype.bits <= 16:
        return from_bits(np.arange(1 << dtype.bits), dtype)
    if dtype.is_float:
        leading = np.arange(512, 1024) / 512
        centres = np.ldexp(leading, np.r_[-135:-124, -27:34, 62:66, 126:128][:, None]).ravel()
        centres = np.concatenate([centres, 1 + np.arange(8) / 2**11, [65520, 2.0**-14 - 2.0**-25]])
    else:
        centres = (np.arange(256, 512, dtype=np.uint64) << np.arange(dtype.bits - 8, dtype=np.uint64)[:, None]).ravel()
    centres = centres.astype(dtype.numpy)
    beside = [from_bits(to_bits(centres) + step - 1, dtype) for step in range(3)]
    return np.concatenate([corners(dtype), random(dtype, 500, 0), *beside, *(-x for x in beside)])


def operands(dtype, count):
    """Arrays that hold every pair of corners, and random values."""
    grid = [x.ravel() for x in np.meshgrid(corners(dtype), corners(dtype))]
    return [np.concatenate([grid[k % 2][:: -1 if k == 2 else 1], random(dtype, 1501, k)]) for k in range(count)]


def check(build, arrays, cpu=None, nan_bits_count=False):
    """`build` takes parameters and gives instructions by name."""
    named = {}

    def body(*parameters):
        named.update(build(*parameters))
        return ops.make_tuple(named.values())

    module = Module("test", ops.computation("main", [Shape(type_of(x), x.shape) for x in arrays], body))
    results = hlocc.compile(module, cpu=cpu, cache=False)(*arrays)
    for name, got, expected in zip(named, results, evaluate_module(module, arrays), strict=True):
        is_wrong = got.view(to_bits(got).dtype) != to_bits(expected)
        if not nan_bits_count:
            is_wrong &= (got == got) | (expected == expected)
        at = np.flatnonzero(is_wrong)[:4]
        assert not len(at), f"{name} of {[x[at] if x.ndim else x for x in arrays]} is {got[at]}, not {expected[at]}"


def exact_opcodes(dtype):
    return [name for name in EXACT + ["power"] * dtype.is_integer if dtype.kind in OPCODES[name].kinds]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def test_no_opcode_goes_untested():
    of_types = ["bitcast-convert", "convert", "reduce-precision", "stochastic-convert"]
    split_by_a_pass = ["complex"]
    assert {*EXACT, *FUNCTIONS, *of_types, *split_by_a_pass, "compare", "is-finite", "select"} == ELEMENTWISE


@targets(REAL, [F16, BF16, F32, F64, S32, U32, U64])
def test_exact_ops(dtype, cpu):
    def build(*xs):
        named = {name: ops.elementwise(name, *xs[: OPCODES[name].arity[0]]) for name in exact_opcodes(dtype)}
        named |= {direction: ops.compare(direction, *xs[:2]) for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")}
        if dtype.is_float:
            named |= {f"total {way}": ops.compare(way, *xs[:2], total_order=True) for way in ("EQ", "LT", "GE")}
            named["is-finite"] = Instruction("is-finite", Shape(PRED, xs[0].dims), xs[:1])
        return named

    check(build, operands(dtype, 3), cpu)


@pytest.mark.parametrize("dtype", [DTYPES["s4"], U8, S32, U32, S64, BF16, F32, F64], ids=str)
def test_constant_operands(dtype):
    numbers = [0.0, -0.0, 0.25, 3, -np.inf, np.nan] if dtype.is_float else [0, 1, -1, 3, dtype.bits, dtype.limits[0]]
    names = [name for name in exact_opcodes(dtype) if name.startswith(("max", "min", "div", "rem", "pow", "shift"))]

    def build(x):
        constants = [ops.full_like(x, np.array(number).astype(dtype.numpy)) for number in numbers]
        return {(name, k): ops.elementwise(name, x, y) for name in names for k, y in enumerate(constants)}

    check(build, operands(dtype, 1))


@pytest.mark.parametrize("dtype", [DTYPES["s4"], U32, S64, F32], ids=str)
def test_one_operand_for_all_lanes(dtype):
    names = [name for name in exact_opcodes(dtype) if OPCODES[name].arity[0] == 2]

    def build(x, *scalars):
        spread = [ops.broadcast(scalar, x.dims, ()) for scalar in scalars]
        named = {(name, k): ops.elementwise(name, x, y) for name in names for k, y in enumerate(spread)}
        return named | {name: ops.elementwise(name, spread[0], x) for name in names}

    check(build, [*operands(dtype, 1), *(np.array(number).astype(dtype.numpy) for number in (3, -1))])


@targets(REAL, [F16, F32, F64, U64])
def test_convert(dtype, cpu):
    check(lambda x: {target: ops.convert(x, target) for target in REAL}, [every_value(dtype)], cpu)


@targets(FLOATS, [F16])
def test_moving_a_float_keeps_every_bit(dtype, cpu):
    unsigned = DTYPES[f"u{dtype.bits}"]

    def build(x, bits, condition):
        chosen = ops.select(condition, x, ops.bitcast_convert(bits, dtype))
        named = {"select": chosen, "bits": ops.bitcast_convert(chosen, unsigned)}
        signalling = from_bits(to_bits(np.array([-np.inf]).astype(dtype.numpy)) | 1, dtype)[0]
        return named | {"constant": ops.select(condition, x, ops.full_like(x, signalling))}

    x = np.tile(every_value(dtype), 2)
    check(build, [x, from_bits(to_bits(x), unsigned), np.arange(len(x)) < len(x) // 2], cpu, nan_bits_count=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reduce_precision(dtype):
    def build(x):
        sizes = [(8, 7), (5, 10), (4, 3), (5, 2), (2, 1), (3, 0), (11, 52), (8, 23)]
        return {
            (e, m): Instruction("reduce-precision", x.shape, [x], {"exponent_bits": e, "mantissa_bits": m})
            for e, m in sizes
        }

    check(build, [every_value(dtype)])


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_stochastic_convert(dtype):
    def build(x, bits):
        return {to: Instruction("stochastic-convert", Shape(to, x.dims), [x, bits]) for to in (S8, S32, S64)}

    (x,) = operands(dtype, 1)
    check(build, [x, random(DTYPES[f"u{dtype.bits}"], len(x), 5)])
