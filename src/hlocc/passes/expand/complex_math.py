"""Complex functions over pairs of real arrays.

No intermediate overflows or underflows where the result does not. Signed zeros pick the side of a branch cut, and
infinities follow Annex G of C99. The inverse functions and tanh use Kahan's formulas ("Branch cuts for complex
elementary functions").
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hlocc.hlo.dtypes import F64, DType
from hlocc.passes.expand.terms import Term


@dataclass(frozen=True, eq=False, slots=True)
class Complex:
    re: Term
    im: Term

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def scaled(self, factor: Term | float) -> Complex:
        return Complex(self.re * factor, self.im * factor)

    def shifted(self, amount: float) -> Complex:
        return Complex(self.re + amount, self.im)

    def conjugate(self) -> Complex:
        return Complex(self.re, -self.im)

    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)

    def plus_i_times(self, other: Complex) -> Complex:
        return Complex(self.re - other.im, self.im + other.re)

    def minus_i_times(self, other: Complex) -> Complex:
        return Complex(self.re + other.im, self.im - other.re)

    def over_i(self) -> Complex:
        return Complex(self.im, -self.re)

    def to(self, part_type: DType) -> Complex:
        return Complex(self.re.to(part_type), self.im.to(part_type))

    def like(self, re: Term | float, im: Term | float) -> Complex:
        return Complex(self.re.like(re), self.im.like(im))

    def unless(self, condition: Term, other: Complex) -> Complex:
        return Complex(self.re.unless(condition, other.re), self.im.unless(condition, other.im))

    def is_zero(self) -> Term:
        return self.re.equals(0) & self.im.equals(0)

    def is_infinite(self) -> Term:
        return self.re.is_infinite() | self.im.is_infinite()

    def is_finite(self) -> Term:
        return self.re.is_finite() & self.im.is_finite()

    def largest_part(self) -> Term:
        return abs(self.re).maximum(abs(self.im))


def compare(direction: str, z: Complex, w: Complex) -> Term:
    """The order is by real part, then by imaginary part."""
    if direction == "NE":
        return ~compare("EQ", z, w)
    if direction in ("GT", "GE"):
        return compare(direction.replace("G", "L"), w, z)
    tied = z.re.equals(w.re)
    if direction == "EQ":
        return tied & z.im.equals(w.im)
    return (z.re < w.re) | tied & (z.im < w.im if direction == "LT" else z.im <= w.im)


class _Modulus:
    """|z|, worked out on z times a power of four that keeps the squares in range."""

    def __init__(self, z: Complex) -> None:
        exponents = np.finfo(z.re.dtype.numpy).maxexp
        largest, threshold = z.largest_part(), 2.0 ** (exponents * 2 // 5)
        self.large, self.small = largest > threshold, largest < 1 / threshold
        self.step = 4.0 ** (exponents * 7 // 20)
        self.one = largest.like(1)
        self.z = z.scaled(self.undo(lambda scale: 1 / scale))
        squares = self.z.re * self.z.re + self.z.im * self.z.im
        self.scaled = squares.apply("sqrt").unless(z.is_infinite(), math.inf)

    def undo(self, function: Callable[[float], float]) -> Term:
        """`function` of the factor that takes the scaled modulus to the true one."""
        plain = self.one.like(function(1.0))
        return plain.unless(self.large, function(self.step)).unless(self.small, function(1 / self.step))


def modulus(z: Complex) -> Term:
    size = _Modulus(z)
    return size.scaled * size.undo(float)


def sign(z: Complex) -> Complex:
    size = _Modulus(z)
    return Complex(size.z.re / size.scaled, size.z.im / size.scaled).unless(z.is_zero(), z)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method: divide through by the larger part of `w`."""
    half_range = float(np.finfo(z.re.dtype.numpy).max) / 2
    one = z.re.like(1)
    z_scale, w_scale = (one.unless(v.largest_part() > half_range, 0.5) for v in (z, w))
    # Dividing both by i swaps the parts, so that one formula serves.
    swap = abs(w.re) < abs(w.im)
    top, bottom = z.unless(swap, z.over_i()).scaled(z_scale), w.unless(swap, w.over_i()).scaled(w_scale)
    ratio = bottom.im / bottom.re
    norm = bottom.re + bottom.im * ratio
    quotient = Complex((top.re + top.im * ratio) / norm, (top.im - top.re * ratio) / norm).scaled(w_scale / z_scale)

    lost = quotient.re.is_nan() & quotient.im.is_nan()
    quotient = quotient.unless(lost & w.is_zero(), z.scaled(one.like(math.inf).with_sign_of(w.re)))
    direction = _direction(z) * _direction(w).conjugate()
    quotient = quotient.unless(lost & z.is_infinite() & w.is_finite() & ~w.is_zero(), direction.scaled(math.inf))
    vanished = Complex(one.like(0).with_sign_of(direction.re), one.like(0).with_sign_of(direction.im))
    return quotient.unless(lost & z.is_finite() & w.is_infinite(), vanished)


def _direction(z: Complex) -> Complex:
    """A finite number as it is; an infinite one with 1 for its infinite parts and 0 for the other."""
    re, im = (part.is_infinite().to(part.dtype).with_sign_of(part) for part in (z.re, z.im))
    return z.unless(z.is_infinite(), Complex(re, im))


def sqrt(z: Complex) -> Complex:
    size = _Modulus(z)
    major = ((abs(size.z.re) + size.scaled) * 0.5).apply("sqrt") * size.undo(math.sqrt)
    minor = abs(z.im) / (major + major)
    root = Complex(major, minor).unless(z.re < 0, Complex(minor, major))
    root = Complex(root.re, root.im.with_sign_of(z.im))
    return root.unless(z.is_zero(), z.like(0, z.im)).unless(z.im.is_infinite(), z.like(math.inf, z.im))


def rsqrt(z: Complex) -> Complex:
    """conj(sqrt(z)) / |z|."""
    size, root = _Modulus(z), sqrt(z).conjugate()
    unscale = size.undo(lambda scale: 1 / scale)
    result = Complex(root.re / size.scaled, root.im / size.scaled).scaled(unscale)
    result = result.unless(z.is_zero(), z.like(math.inf, math.nan))
    return result.unless(z.is_infinite(), z.like(0, z.im.like(0).with_sign_of(-z.im)))


def cbrt(z: Complex) -> Complex:
    size, angle = _Modulus(z), z.im.apply("atan2", z.re) / 3
    return _unit(angle).scaled(size.scaled.apply("cbrt") * size.undo(math.cbrt))


def _unit(angle: Term) -> Complex:
    return Complex(angle.apply("cosine"), angle.apply("sine"))


def _overflow_point(x: Term) -> float:
    """Just below where exp(x) overflows."""
    return math.floor(math.log(np.finfo(x.dtype.numpy).max))


def _times_large_exp(factor: Term, x: Term) -> Term:
    """factor * exp(x), in two halves, since the product may be finite where exp(x) is not."""
    half = (x * 0.5).apply("exponential")
    return factor * half * half


def exp(z: Complex) -> Complex:
    unit = _unit(z.im)
    large = Complex(_times_large_exp(unit.re, z.re), _times_large_exp(unit.im, z.re))
    result = unit.scaled(z.re.apply("exponential")).unless(z.re > _overflow_point(z.re), large)
    no_angle = ~z.im.is_finite()
    result = result.unless(no_angle & z.re.equals(-math.inf), z.like(0, 0))
    result = result.unless(no_angle & z.re.equals(math.inf), z.like(math.inf, math.nan))
    return Complex(result.re, result.im.unless(z.im.equals(0), z.im))


def expm1(z: Complex) -> Complex:
    """Near zero the real part is expm1(x) cos(y) - 2 sin(y/2)^2, which keeps its digits."""
    plain, half_sine = exp(z).shifted(-1), (z.im * 0.5).apply("sine")
    near = z.re.apply("exponential-minus-one") * z.im.apply("cosine") - 2 * half_sine * half_sine
    return Complex(plain.re.unless(abs(z.re) < 1, near), plain.im)


def _exact_square(x: Term) -> tuple[Term, Term]:
    """x^2 and its rounding error, by Dekker's splitting."""
    spread = x * (2.0 ** ((np.finfo(x.dtype.numpy).nmant + 2) // 2) + 1)
    high = spread - (spread - x)
    low, square = x - high, x * x
    return square, (high * high - square) + (high + high) * low + low * low


def _exact_sum(x: Term, y: Term) -> tuple[Term, Term]:
    """x + y and its rounding error, by Knuth's two-sum."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _log(z: Complex, parts: Complex, offset: Term) -> Complex:
    """log(z), given that |z|^2 - 1 = |parts|^2 + offset. That sum cancels near the unit circle, so it is kept exact."""
    (re_square, re_error), (im_square, im_error) = _exact_square(parts.re), _exact_square(parts.im)
    partial, first_error = _exact_sum(offset, re_square)
    total, second_error = _exact_sum(partial, im_square)
    excess = total + ((first_error + second_error) + (re_error + im_error))
    size = _Modulus(z)
    far = size.scaled.apply("log") + size.undo(math.log)
    near = (excess > -0.5) & (excess < 3)
    return Complex(far.unless(near, excess.apply("log-plus-one") * 0.5), z.im.apply("atan2", z.re))


def log(z: Complex) -> Complex:
    return _log(z, z, z.re.like(-1))


def log1p(z: Complex) -> Complex:
    return _log(z.shifted(1), z, z.re + z.re)


def power(z: Complex, w: Complex) -> Complex:
    """exp(w log z). The exponential magnifies the product's rounding error, so that is always taken in f64."""
    result = exp(w.to(F64) * log(z.to(F64))).to(z.re.dtype)
    result = result.unless(z.is_zero() & (w.re > 0), z.like(0, 0))
    real_infinity = z.re.equals(math.inf) & z.im.equals(0) & w.im.equals(0)
    result = result.unless(real_infinity, z.like(z.re.apply("power", w.re), 0))
    return result.unless(w.is_zero() | z.shifted(-1).is_zero(), z.like(1, 0))


def logistic(z: Complex) -> Complex:
    """1 / (1 + exp(-z)), or exp(z) / (1 + exp(z)) in the left half plane: the exponential stays small."""
    left = z.re < 0
    w = (-z).unless(left, z)
    small, half_cosine = exp(w), (w.im * 0.5).apply("cosine")
    # Beside the poles 1 + exp(w) cancels. Its real part is also expm1(x) cos(y) + 2 cos(y/2)^2, which does not.
    near = w.re.apply("exponential-minus-one") * w.im.apply("cosine") + 2 * half_cosine * half_cosine
    return divide(z.like(1, 0).unless(left, small), Complex((small.re + 1).unless(abs(w.re) < 1, near), small.im))


def _times_cosh(factor: Term, x: Term) -> Term:
    product = (factor * x.apply("cosh")).unless(abs(x) > _overflow_point(x), _times_large_exp(factor * 0.5, abs(x)))
    return product.unless(factor.equals(0), factor)


def _times_sinh(factor: Term, x: Term) -> Term:
    signed = factor * x.like(1).with_sign_of(x)
    product = (factor * x.apply("sinh")).unless(abs(x) > _overflow_point(x), _times_large_exp(signed * 0.5, abs(x)))
    return product.unless(factor.equals(0) | x.equals(0), x.like(0).with_sign_of(signed))


def sinh(z: Complex) -> Complex:
    unit = _unit(z.im)
    re = _times_sinh(unit.re, z.re).unless(z.re.is_infinite() & unit.re.is_nan(), z.re)
    return Complex(re, _times_cosh(unit.im, z.re))


def cosh(z: Complex) -> Complex:
    unit = _unit(z.im)
    re = _times_cosh(unit.re, z.re).unless(z.re.is_infinite() & unit.re.is_nan(), math.inf)
    return Complex(re, _times_sinh(unit.im, z.re))


def tanh(z: Complex) -> Complex:
    tangent, growth = z.im.apply("tan"), z.re.apply("sinh")
    secant_squared = 1 + tangent * tangent
    denominator = 1 + secant_squared * growth * growth
    result = Complex(secant_squared * z.re.apply("cosh") * growth / denominator, tangent / denominator)
    # Once tanh(x) rounds to 1, sinh(x)^2 would only overflow.
    decay = (-abs(z.re)).apply("exponential")
    tail = (4 * tangent / secant_squared * decay * decay).unless(z.re.is_infinite() & tangent.is_nan(), 0)
    saturated = (abs(z.re) > np.finfo(z.re.dtype.numpy).nmant / 2) & (z.re.is_infinite() | tangent.equals(tangent))
    result = result.unless(saturated, Complex(z.re.like(1).with_sign_of(z.re), tail))
    return Complex(result.re.unless(z.re.equals(0), z.re), result.im.unless(z.im.equals(0), z.im))


def atan2(y: Complex, x: Complex) -> Complex:
    """-i log((x + iy) / sqrt(x^2 + y^2))."""
    return log(divide(x.plus_i_times(y), sqrt(x * x + y * y))).over_i()


def _asinh_of_sum(first: tuple[Term, Term], second: tuple[Term, Term], z: Complex) -> Term:
    """asinh(a b + c d) >= 0, where the sum is about |z|. For huge z that is log(2 |z|), and the sum may overflow."""
    size = _Modulus(z)
    far = size.scaled.apply("log") + size.undo(lambda scale: math.log(2 * scale))
    total = abs(first[0] * first[1]) + abs(second[0] * second[1])
    return total.apply("asinh").unless(size.large | z.is_infinite(), far)


def acos(z: Complex) -> Complex:
    below, above = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    angle = (2 * below.re.apply("atan2", above.re)).unless(z.is_infinite(), abs(z.im).apply("atan2", z.re))
    angle = angle.unless(z.re.equals(0), math.pi / 2)
    return Complex(angle, _asinh_of_sum((above.re, below.im), (above.im, below.re), z).with_sign_of(-z.im))


def asin(z: Complex) -> Complex:
    below, above = sqrt((-z).shifted(1)), sqrt(z.shifted(1))
    cosine = (below.re * above.re - below.im * above.im).unless(_Modulus(z).large | z.is_infinite(), abs(z.im))
    return Complex(z.re.apply("atan2", cosine).unless(z.re.equals(0), z.re), -acos(z).im)


def acosh(z: Complex) -> Complex:
    angle = acos(z)
    return Complex(abs(angle.im), angle.re.with_sign_of(z.im).unless(z.im.is_nan(), z.im))


def atanh(z: Complex) -> Complex:
    x = abs(z.re)
    distance = modulus(Complex(1 - x, z.im))
    re = (x / distance * 4 / distance).apply("log-plus-one") * 0.25
    re = re.unless(distance < 2**-20, (modulus(Complex(1 + x, z.im)).apply("log") - distance.apply("log")) * 0.5)
    im = (z.im.apply("atan2", 1 + x) + z.im.apply("atan2", 1 - x)) * 0.5
    im = im.unless(z.im.is_infinite(), x.like(math.pi / 2).with_sign_of(z.im))
    return Complex(re.unless(z.is_infinite() | x.equals(0), 0).with_sign_of(z.re), im)


FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "add": Complex.__add__,
    "subtract": Complex.__sub__,
    "multiply": Complex.__mul__,
    "divide": divide,
    "negate": Complex.__neg__,
    "maximum": lambda z, w: w.unless(compare("GE", z, w), z),
    "minimum": lambda z, w: w.unless(compare("LE", z, w), z),
    "clamp": lambda low, z, high: FUNCTIONS["minimum"](FUNCTIONS["maximum"](z, low), high),
    "sign": sign,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "cbrt": cbrt,
    "exponential": exp,
    "exponential-minus-one": expm1,
    "log": log,
    "log-plus-one": log1p,
    "power": power,
    "logistic": logistic,
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "sine": lambda z: sinh(z.times_i()).over_i(),
    "cosine": lambda z: cosh(z.times_i()),
    "tan": lambda z: tanh(z.times_i()).over_i(),
    "asin": asin,
    "acos": acos,
    "atan2": atan2,
    "asinh": lambda z: asin(z.times_i()).over_i(),
    "acosh": acosh,
    "atanh": atanh,
}
