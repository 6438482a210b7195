"""Makers of elementwise ops."""

from __future__ import annotations

from functools import partial

from hlocc.checking.graphs.scope import Scope, build, maker
from hlocc.hlo import ops
from hlocc.hlo.dtypes import C64, C128, DTYPES, F32, F64, PRED
from hlocc.hlo.graph import Instruction
from hlocc.hlo.opcodes import FLOATS, INTEGERS, OPCODES, REALS
from hlocc.hlo.shapes import Shape

# Ops that an error in an operand passes through without growing much.
_SMOOTH = {
    "add": 9,
    "multiply": 7,
    "subtract": 4,
    "maximum": 2.5,
    "minimum": 1.5,
    "divide": 2,
    "negate": 1.5,
    "abs": 1,
    "exponential": 1.2,
    "tanh": 0.6,
    "log": 0.5,
    "sqrt": 0.6,
    "rsqrt": 0.4,
    "real": 0.2,
    "imag": 0.2,
    **dict.fromkeys(["exponential-minus-one", "log-plus-one", "logistic", "erf", "sine", "cosine"], 0.25),
}
_ABRUPT = {
    **dict.fromkeys(["and", "or", "xor", "not", "remainder", "power", "sign"], 0.5),
    **dict.fromkeys(["shift-left", "shift-right-logical", "shift-right-arithmetic"], 0.4),
    **dict.fromkeys(["floor", "ceil", "round-nearest-even", "round-nearest-afz", "is-finite"], 0.25),
    **dict.fromkeys(["popcnt", "count-leading-zeros", "atan2"], 0.2),
    **dict.fromkeys(["cbrt", "tan", "asin", "acos", "sinh", "cosh", "asinh", "acosh", "atanh"], 0.08),
}


def _plain(opcode: str, scope: Scope) -> Instruction:
    row, exact = OPCODES[opcode], opcode in _ABRUPT
    x = scope.pick(row.kinds, exact=exact)
    operands = [x, *(scope.like(x.dtype, x.dims, exact) for _ in range(row.arity[0] - 1))]
    scope.random.shuffle(operands)
    dtype = PRED if opcode == "is-finite" else x.dtype.real if opcode in ("abs", "real", "imag") else x.dtype
    return build(opcode, Shape(dtype, x.dims), *operands)


for _opcode, _weight in (_SMOOTH | _ABRUPT).items():
    maker(_weight, _opcode)(partial(_plain, _opcode))


@maker(1.5, "compare")
def compare(scope: Scope) -> Instruction:
    x = scope.pick(exact=True)
    direction = scope.random.choice(["EQ", "NE"] if x.dtype.is_complex else ["EQ", "NE", "LT", "LE", "GT", "GE"])
    is_total = x.dtype.is_float and scope.chance(0.15)
    return ops.compare(direction, x, scope.like(x.dtype, x.dims, exact=True), is_total)


@maker(3, "select")
def select(scope: Scope) -> Instruction:
    x = scope.pick()
    if scope.chance(0.6):
        tested = scope.like(scope.dtype(REALS), x.dims, exact=True)
        condition = ops.compare(scope.random.choice(["LT", "GE", "EQ"]), tested, scope.like(tested.dtype, x.dims, True))
    else:
        condition = scope.like(PRED, x.dims, exact=True)
    return ops.select(condition, *scope.random.sample([x, scope.like(x.dtype, x.dims)], 2))


@maker(0.7, "clamp")
def clamp(scope: Scope) -> Instruction:
    x = scope.pick(REALS)
    low, high = (scope.like(x.dtype, x.dims) for _ in range(2))
    return build("clamp", Shape(x.dtype, x.dims), low, x, high)


@maker(3.5, "convert")
def convert(scope: Scope) -> Instruction | None:
    dtype = scope.dtype()
    x = scope.pick(exact=not dtype.is_float)
    if x.dtype is dtype:
        dtype = scope.random.choice([*scope.theme.types, F32, PRED])
    return scope.adapt(x, dtype, x.dims) if x.dtype is not dtype else None


@maker(0.3, "complex")
def make_complex(scope: Scope) -> Instruction | None:
    x = scope.pick(FLOATS)
    if x.dtype not in (F32, F64) or not any(dtype.is_complex for dtype in scope.theme.types):
        return None
    return build("complex", Shape(C64 if x.dtype is F32 else C128, x.dims), x, scope.like(x.dtype, x.dims))


@maker(0.8, "bitcast-convert")
def bitcast_convert(scope: Scope) -> Instruction | None:
    x = scope.pick(REALS, exact=True)
    candidates = [*scope.theme.types, DTYPES[f"u{x.dtype.bits}"], DTYPES[f"s{x.dtype.bits}"]]
    dtype = scope.random.choice([t for t in candidates if t.kind in REALS])
    if dtype.bits > x.dtype.bits:
        dims = x.dims[:-1]
        x = scope.like(x.dtype, (*dims, dtype.bits // x.dtype.bits), exact=True)
    else:
        dims = x.dims if dtype.bits == x.dtype.bits else (*x.dims, x.dtype.bits // dtype.bits)
    return build("bitcast-convert", Shape(dtype, dims), x) if scope.fits(dims) else None


@maker(0.25, "reduce-precision")
def reduce_precision(scope: Scope) -> Instruction | None:
    x = scope.pick(FLOATS, exact=True)
    if x.dtype.bits < 16:
        return None
    exponent, mantissa = scope.random.choice([(5, 10), (8, 7), (4, 3), (5, 2), (8, 23), (2, 1), (11, 30)])
    return build("reduce-precision", Shape(x.dtype, x.dims), x, exponent_bits=exponent, mantissa_bits=mantissa)


@maker(0.05, "stochastic-convert")
def stochastic_convert(scope: Scope) -> Instruction | None:
    x, dtype = scope.pick(FLOATS, exact=True), scope.dtype(INTEGERS)
    if x.dtype.bits < 16 or not dtype.is_signed:
        return None
    return build("stochastic-convert", Shape(dtype, x.dims), x, scope.like(DTYPES[f"u{x.dtype.bits}"], x.dims, True))
