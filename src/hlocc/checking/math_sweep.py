"""Measures the errors of compiled math functions.

f32 and c64 are judged by the evaluator, working in f64; f64 and c128 by mpmath. An error is the distance from the
exact result, so a correctly rounded function has up to half an ulp of it. A complex result's ulp is its larger part's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hlocc import compiler
from hlocc.errors import MissingExtraError, UnsupportedError
from hlocc.hlo import ops
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import C64, C128, F32, F64, U32, U64, DType
from hlocc.hlo.graph import Instruction, Module
from hlocc.hlo.opcodes import OPCODES
from hlocc.hlo.shapes import Shape
from hlocc.reference import evaluate_module
from hlocc.reference.numbers import make_complex, type_of, widest

_CHUNK = 1 << 18  # inputs that are screened in one call


class Function(NamedTuple):
    name: str  # in jax.lax and, unless `exact` is given, in mpmath
    ulps: float = 2  # the bound that hlocc promises for real numbers
    exact: Callable[..., Any] | None = None  # takes the mpmath module, then the arguments


FUNCTIONS = {
    "exponential": Function("exp", 1),
    "log": Function("log", 1),
    "sine": Function("sin", 1),
    "cosine": Function("cos", 1),
    "exponential-minus-one": Function("expm1"),
    "log-plus-one": Function("log1p"),
    "logistic": Function("logistic", exact=lambda mp, x: mp.sigmoid(x)),
    "sqrt": Function("sqrt", 0.5),
    "rsqrt": Function("rsqrt", exact=lambda mp, x: 1 / mp.sqrt(x)),
    "cbrt": Function("cbrt", exact=lambda mp, x: -mp.cbrt(-x) if isinstance(x, float) and x < 0 else mp.cbrt(x)),
    "power": Function("pow", exact=lambda mp, x, y: mp.power(x, y)),
    **{name: Function(name) for name in ("tan", "tanh", "erf", "sinh", "cosh")},
    **{name: Function(name) for name in ("asin", "acos", "atan2", "asinh", "acosh", "atanh")},
}
COMPLEX_ULPS = 8
TYPES = {dtype.name: dtype for dtype in (F32, F64, C64, C128)}


def is_measured(opcode: str, dtype: DType) -> bool:
    """Complex functions of two arguments are not: they can magnify a rounding error without limit."""
    return not dtype.is_complex or ("complex" in OPCODES[opcode].kinds and OPCODES[opcode].arity[0] == 1)


def bound(opcode: str, dtype: DType) -> float:
    return COMPLEX_ULPS if dtype.is_complex else FUNCTIONS[opcode].ulps


def program(opcode: str, arguments: Sequence[Array]) -> Module:
    shapes = [Shape(type_of(x), x.shape) for x in arguments]
    return Module("sweep", ops.computation("main", shapes, lambda *xs: ops.elementwise(opcode, *xs)))


def run_on_xla(opcode: str, arguments: Sequence[Array]) -> Array | None:
    """What a JAX user gets, or None if JAX refuses the type. XLA:CPU needs JAX to expand some of these opcodes."""
    try:
        import jax
    except ImportError:
        raise MissingExtraError("running XLA", "jax") from None
    if opcode == "cbrt" and arguments[0].dtype.kind == "c":
        return None
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(jax.jit(getattr(jax.lax, FUNCTIONS[opcode].name))(*arguments))


# Inputs


def samples(opcode: str, dtype: DType, count: int, seed: int) -> list[Array]:
    """About `count` values for each argument, with special values, where the type is real."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        if dtype.is_complex:
            parts = [_moderate(rng, count).astype(dtype.real.numpy) for _ in range(2)]
            return [make_complex(*parts)]
        x, y = (_any_size(rng, dtype, count) for _ in range(2))
        if OPCODES[opcode].arity[0] == 1:
            return [np.concatenate([_special(dtype), x])]
        if opcode == "power":  # Most pairs overflow or underflow, so aim half of them at the range of results.
            y[::2] = rng.uniform(-1.05, 1.05, len(y[::2])) * math.log(np.finfo(x.dtype).max) / np.log(abs(x[::2]))
            y[::8] = np.rint(y[::8])
        pairs = np.meshgrid(_special(dtype), _special(dtype))
        return [np.concatenate([grid.ravel(), rest]) for grid, rest in zip(pairs, (x, y), strict=True)]


def _special(dtype: DType) -> Array:
    info = np.finfo(dtype.numpy)
    limits = [float(x) for x in (info.max, info.smallest_normal, info.smallest_subnormal)]
    # The last two come closer to a multiple of pi / 2 than any other f32 and f64.
    awkward = [2.0**info.nmant + 1, math.log(limits[0]) + math.log(2), 16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    sizes = np.array([0, 0.5, 1, 2, 3, math.inf, math.nan, *limits, *map(math.log, limits), *awkward], dtype.numpy)
    return np.concatenate([sizes, -sizes])


def _moderate(rng: np.random.Generator, count: int) -> Array:
    share = count // 4 + 1
    sizes = [
        rng.uniform(0, 1.2, share),
        rng.uniform(0, 6, share),
        2 ** rng.uniform(-30, 10, share),
        1 + rng.normal(size=share) * 2 ** rng.uniform(-30, 0, share),
    ]
    return np.asarray(rng.permutation(np.concatenate(sizes)) * rng.choice([-1, 1], 4 * share))


def _any_size(rng: np.random.Generator, dtype: DType, count: int) -> Array:
    share = count // 16 + 1
    any_bits = rng.integers(0, 1 << dtype.bits, 3 * share, f"u{dtype.bytes}").view(dtype.numpy)
    near_axes = np.rint(2 ** rng.uniform(0, 24, share)) * (math.pi / 2)
    to_the_limits = rng.uniform(-1.2, 1.2, share) * math.log(np.finfo(dtype.numpy).max)
    groups = [any_bits, near_axes, to_the_limits, _moderate(rng, 11 * share)]
    return rng.permutation(np.concatenate(groups, dtype=dtype.numpy))


def hardest_f32(opcode: str, stride: int, **options: object) -> Array:
    """Run every `stride`th f32 through a function of one argument, and keep those of each chunk that fare worst.

    For speed they are ranked in native code, against hlocc's own f64 function. `Reference` then judges them afresh.
    """
    body = ops.computation("main", [Shape(U32, ())], lambda first: _screen(opcode, first, stride))
    screen = compiler.compile(Module("screen", body), **options)  # type: ignore[arg-type]
    worst = [
        first + int(errors.argmax()) * stride  # NaN counts as the greatest.
        for first in range(0, 1 << 32, _CHUNK * stride)
        for errors in screen(np.array(first, np.uint32))
    ]
    return np.array(worst).astype(np.uint32).view(np.float32)


def _screen(opcode: str, first: Instruction, stride: int) -> Instruction:
    """For each input of a chunk, its error as a share of the result's binade, and of the result."""
    apply = ops.elementwise
    offsets = apply("multiply", ops.iota(U32, [_CHUNK], 0), stride)
    x = ops.bitcast_convert(apply("add", ops.broadcast(first, [_CHUNK], ()), offsets), F32)
    got, wide = apply(opcode, x), apply(opcode, ops.convert(x, F64))
    rounded = ops.convert(wide, F32)
    both_nan = apply("and", ops.compare("NE", got, got), ops.compare("NE", rounded, rounded))
    same_infinity = apply("and", ops.compare("EQ", got, rounded), ops.compare("EQ", apply("abs", got), math.inf))
    distance = apply("abs", apply("subtract", ops.convert(got, F64), wide))
    size = apply("maximum", apply("abs", wide), 2.0**-126)
    binade = ops.bitcast_convert(apply("and", ops.bitcast_convert(size, U64), 0x7FF << 52), F64)
    is_wrong = apply("not", apply("or", both_nan, same_infinity))
    shares = (ops.convert(apply("divide", distance, unit), F32) for unit in (binade, size))
    return ops.make_tuple(ops.select(is_wrong, share, 0) for share in shares)


# Judging


class Errors(NamedTuple):
    ulps: float  # infinite if a sign, a NaN or an infinity is wrong
    epsilons: float  # the relative error in units of the type's epsilon, where all numbers are normal
    at: tuple[Any, ...]  # the arguments that `ulps` comes from


class Reference:
    """The exact results for some arguments, each as `near * (1 + excess)`."""

    def __init__(self, opcode: str, arguments: Sequence[Array]) -> None:
        self.arguments, self.info = arguments, np.finfo(arguments[0].dtype)
        with np.errstate(all="ignore"):
            wide = [widest(x) for x in arguments]
            self.near = np.asarray(evaluate_module(program(opcode, wide), wide))
            self.rounded = self.near.astype(arguments[0].dtype)
        self.excess = self._by_mpmath(opcode) if self.info.bits == 64 else np.zeros_like(self.near)

    def _by_mpmath(self, opcode: str) -> Array:
        """Zeros, infinities and NaN stay as the evaluator has them, since mpmath has no signs for them."""
        try:
            import mpmath
        except ImportError:
            raise UnsupportedError("judging f64 and c128 needs mpmath", hint="pip install mpmath") from None
        excess = np.zeros_like(self.near)
        name, _, formula = FUNCTIONS[opcode]
        function = partial(formula, mpmath) if formula else getattr(mpmath, name)
        with mpmath.workprec(200):
            for k in np.flatnonzero(self._all_between(0, math.inf)):
                exact = function(*(x[k].item() for x in self.arguments))
                excess[k] = exact / self.near[k].item() - 1
        return excess

    def _all_between(self, low: float, high: float) -> Array:
        return np.asarray(np.all([(low < abs(x)) & (abs(x) < high) for x in (*self.arguments, self.rounded)], axis=0))

    def errors(self, got: Array, only_moderate: bool = False) -> Errors:
        """`only_moderate` leaves out numbers near underflow and overflow, which XLA does not claim to get right."""
        near, rounded, info = self.near, self.rounded, self.info
        with np.errstate(all="ignore"):
            size = np.maximum(abs(near.real), abs(near.imag))
            size = np.where(self.excess.real < 0, np.nextafter(size, 0), size)  # It may lie just below a power of two.
            binade = np.ldexp(0.5, np.frexp(np.maximum(size, info.smallest_normal))[1])
            ulps = abs((got - near) / binade - near / binade * self.excess) / info.eps
            epsilons = ulps / abs(near / binade)
            if got.dtype.kind == "c":
                ulps[~self._all_between(float(info.smallest_normal), float(info.max))] = 0
            else:
                ulps[
                    (np.signbit(got) != np.signbit(rounded)) | ((near == 0) & (abs(got) > info.smallest_subnormal))
                ] = np.inf
                ulps[(np.isnan(got) & np.isnan(rounded)) | (np.isinf(got) & (got == rounded))] = 0
            margin = 2.0**8 if only_moderate else 1
            is_normal = self._all_between(float(info.smallest_normal) * margin, float(info.max) / margin)
        ulps = np.where(is_normal | (not only_moderate), np.where(np.isnan(ulps), np.inf, ulps), 0)
        worst = ulps.argmax()
        return Errors(ulps[worst], epsilons[is_normal].max(initial=0), tuple(x[worst] for x in self.arguments))
