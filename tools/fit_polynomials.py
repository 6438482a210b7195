"""Fit the math library's polynomials: `python tools/fit_polynomials.py > src/hlocc/kernel/math/coefficients.py`.

Each is a weighted minimax fit. Coefficients are rounded from the constant term up, and the rest are fitted again
after each, so they make up for its rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.prec = 240
POINTS = 400


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable
    weight: Callable  # turns an error of the polynomial into a relative error of the result
    variants: dict[int, tuple[float, float, int]]  # by the bits of the result: the interval, and how many terms


def of_root(function):
    """A function of z = x**2, from one of x."""
    return lambda z: function(mp.sqrt(z))


FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.exp(r),
        {32: (-0.3467, 0.3467, 5), 64: (-0.3467, 0.3467, 10)},
    ),
    Fit(
        "COTH",
        "r coth(r) = 1 + r^2 P(r^2)",
        of_root(lambda r: (r * mp.coth(r) - 1) / r**2),
        lambda z: z,
        {32: (0, 0.26**2, 2), 64: (0, 0.26**2, 6)},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        lambda z: z / 2,
        {32: (0, 0.1716**2, 3), 64: (0, 0.1716**2, 7)},
    ),
    Fit(
        "LONG_LOG",
        "log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2 / 2,
        {32: (0, 0.1716**2, 3), 64: (0, 0.1716**2, 7)},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2), up to pi/2 for f32 and pi/4 for f64",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
        {32: (0, 1.571**2, 5), 64: (0, 0.7855**2, 6)},
    ),
    Fit(
        "COS",
        "cos(r) = 1 - r^2 / 2 + r^4 P(r^2)",
        of_root(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        of_root(lambda r: r**4 / mp.cos(r)),
        {64: (0, 0.7855**2, 6)},
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2)",
        of_root(lambda t: (mp.atan(t) - t) / t**3),
        lambda z: z,
        {32: (0, 0.25, 5), 64: (0, 0.25, 12)},
    ),
    Fit(
        "ASIN",
        "asin(t) = t + t^3 P(t^2)",
        of_root(lambda t: (mp.asin(t) - t) / t**3),
        lambda z: z,
        {32: (0, 0.25, 5), 64: (0, 0.25, 12)},
    ),
    Fit(
        "ERF_NEAR",
        "erf(x) = x + x P(x^2), below 1",
        of_root(lambda x: mp.erf(x) / x - 1),
        of_root(lambda x: x / mp.erf(x)),
        {32: (0, 1, 7), 64: (0, 1, 12)},
    ),
    Fit(
        "ERF_FAR",
        "erf(1 + t) = 1 - P(t)^4",
        lambda t: mp.erfc(1 + t) ** 0.25,
        lambda t: 4 * mp.erfc(1 + t) ** 0.75,
        {32: (0, 3, 9), 64: (0, 5, 21)},
    ),
]
EVALUATED_IN_F64 = {"LONG_LOG", "SIN", "ATAN"}  # even for f32 results


def orthonormal(columns):
    """Gram-Schmidt: a basis whose first k vectors span the first k columns."""
    basis = []
    for column in columns:
        for vector in basis:
            column = column - vector * (vector @ column)
        basis.append(column / mp.sqrt(column @ column))
    return np.array(basis)


def minimax(matrix, target):
    """Lawson's iteration: least squares, with ever more weight where the error is large."""
    weights = np.ones(len(target))
    for _ in range(200):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(matrix * root[:, None], target * root)[0]
        weights *= abs(matrix @ solution - target)
        weights /= weights.max()
    return solution


def solve(fit, low, high, terms, rounded):
    """The coefficients, constant term first, and the greatest weighted error."""
    points = [low + (high - low) * mp.sin(mp.pi * (k + 0.5) / (2 * POINTS)) ** 2 for k in range(POINTS)]
    residual = np.array([fit.function(x) * fit.weight(x) for x in points])
    columns = [np.array([x**power * fit.weight(x) for x in points]) for power in reversed(range(terms))]
    basis = orthonormal(columns)
    coefficients = []
    for column in reversed(columns):
        # Only what least squares leaves over goes through NumPy, so its 53 bits are enough.
        projection = basis @ residual
        step = minimax(basis.T.astype(float), (residual - projection @ basis).astype(float))
        coefficients.append(float(rounded((projection[-1] + step[-1]) / (basis[-1] @ column))))
        residual, basis = residual - column * coefficients[-1], basis[:-1]
    return coefficients, max(abs(residual))


def main():
    print('"""Written by tools/fit_polynomials.py. Keys are the bits of the result; constant terms come first."""')
    for fit in FITS:
        print(f"\n# {fit.meaning}\n{fit.name} = {{")
        for bits, variant in fit.variants.items():
            rounded = np.float64 if bits == 64 or fit.name in EVALUATED_IN_F64 else np.float32
            coefficients, error = solve(fit, *variant, rounded)
            print(f"    {bits}: (  # relative error 2^{float(mp.log(error, 2)):.1f}")
            print("".join(f"        {coefficient!r},\n" for coefficient in coefficients) + "    ),")
        print("}")


if __name__ == "__main__":
    main()
