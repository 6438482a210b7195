"""Fourier transforms as a few passes of small matrix products.

A pass of radix r multiplies [2r, 2r] real matrices, which hold its twiddle factors too, into many columns at once. With
the columns innermost, each pass leaves its result as the next one reads it, and one transpose at the end puts the
digits of the frequency in order. A long transform with few columns splits in two, each half giving the other its
columns. A length with a large prime factor becomes a convolution (Bluestein).

Arrays here are [outer, n, inner], and are transformed along n.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlocc.hlo import ops
from hlocc.hlo.attributes import Array, Padding
from hlocc.hlo.dtypes import S32, DType
from hlocc.hlo.graph import Instruction
from hlocc.passes.expand.building import part_of, pick, stack, zeros
from hlocc.passes.expand.complex_math import Complex
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term

LARGEST_RADIX = 32
LARGEST_DIRECT = 64  # One matrix does a whole transform up to this length, or a pass of this prime radix.
LONGEST_IN_PASSES = 4096  # The last pass's matrices grow with the length.
FEWEST_COLUMNS = 16


def _roots(turns: Array, n: int) -> Array:
    """exp(-2 pi i turns / n), exact at quarter turns."""
    quarters, rest = np.divmod(4 * (turns % n) + n // 2, n)
    return np.asarray(np.exp(-0.5j * np.pi * (rest - n // 2) / n) * np.array([1, -1j, -1, 1j])[quarters % 4])


def _prime_factors(n: int) -> list[int]:
    """Largest first."""
    factors, candidate = [], 2
    while candidate * candidate <= n:
        if n % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            n //= candidate
    return [n, *reversed(factors)]


def _balanced_factors(n: int, count: int) -> list[int]:
    factors = [1] * count
    for prime in _prime_factors(n):
        factors[factors.index(min(factors))] *= prime
    return factors


def _radices(n: int) -> list[int]:
    """The fewest passes whose radices are small or prime."""
    primes = _prime_factors(n)
    choices = (_balanced_factors(n, count) for count in range(1, len(primes) + 1))
    return next(radices for radices in choices if all(r <= LARGEST_RADIX or r in primes for r in radices))


def _each(z: Complex, change: Callable[[Instruction], Instruction]) -> Complex:
    return Complex(Term(change(z.re.node)), Term(change(z.im.node)))


def _reshape(z: Complex, dims: Sequence[int]) -> Complex:
    return _each(z, lambda x: ops.reshape(x, dims))


def _slice(z: Complex, start: int, limit: int) -> Complex:
    return _each(z, lambda x: ops.slice_along(x, 1, start, limit))


def _reversed(z: Complex) -> Complex:
    return _each(z, lambda x: ops.reverse(x, [1]))


def _concatenate(*parts: Complex) -> Complex:
    re, im = [z.re.node for z in parts], [z.im.node for z in parts]
    return Complex(Term(ops.concatenate(re, 1)), Term(ops.concatenate(im, 1)))


def _stacked(z: Complex, dimension: int) -> Instruction:
    return stack([z.re.node, z.im.node], dimension)


def _unstacked(x: Instruction, dimension: int) -> Complex:
    return Complex(Term(pick(x, dimension, 0)), Term(pick(x, dimension, 1)))


def _constant(array: Array, dtype: DType) -> Instruction:
    return ops.constant(np.ascontiguousarray(array, dtype.numpy))


def _times(z: Complex, factors: Array) -> Complex:
    """`z` times constants that vary along n."""
    parts = (_constant(part.ravel(), z.re.dtype) for part in (factors.real, factors.imag))
    return z * Complex(*(Term(ops.broadcast(part, z.re.node.dims, [1])) for part in parts))


def _real_form(matrices: Array) -> Array:
    """Complex [..., k, j] as real [..., k, part of the result, part of the operand, j]."""
    re, im = matrices.real, matrices.imag
    return np.stack([np.stack([re, -im], -2), np.stack([im, re], -2)], -3)


def _dft_matrix(n: int) -> Array:
    return _roots(np.outer(np.arange(n), np.arange(n)), n)


def _forward(z: Complex) -> Complex:
    outer, n, inner = z.re.node.dims
    if n == 1:
        return z
    if n <= LARGEST_DIRECT and inner == 1:
        matrix = _real_form(_dft_matrix(n)).transpose(3, 2, 0, 1).reshape(2 * n, 2 * n)
        return _unstacked(ops.reshape(_rows_times(_stacked(z, 2), matrix), (outer, n, 2, 1)), 2)
    largest_prime = _prime_factors(n)[0]
    if largest_prime > LARGEST_DIRECT:
        return _by_convolution(z) if largest_prime == n or n <= LONGEST_IN_PASSES else _in_halves(z)
    if n > LONGEST_IN_PASSES or (outer * inner < FEWEST_COLUMNS and n > LARGEST_DIRECT):
        return _in_halves(z)
    return _in_passes(z)


def _backward(z: Complex) -> Complex:
    """The inverse, not yet divided by n: the forward transform with the parts swapped before and after."""
    swapped = _forward(Complex(z.im, z.re))
    return Complex(swapped.im, swapped.re)


def _rows_times(x: Instruction, matrix: Array) -> Instruction:
    return ops.dot(ops.reshape(x, (x.dims[0], len(matrix))), _constant(matrix, x.dtype), ([1], [0]))


def _in_passes(z: Complex) -> Complex:
    outer, n, inner = z.re.node.dims
    radices, table = _radices(n), _roots(np.arange(n), n)
    x = _stacked(_each(z, lambda part: ops.transpose(part, (1, 0, 2))), 0)
    frequencies = np.zeros(1, np.int64)  # the low digits of the frequency, for each transform that is left
    for radix in radices:
        done = len(frequencies)
        frequencies = frequencies[:, None] + done * np.arange(radix)
        turns = frequencies[:, :, None] * np.arange(radix) * (n // (done * radix))
        matrices = _real_form(table[turns % n]).reshape(done, 2 * radix, 2 * radix)
        x = ops.reshape(x, (done, 2 * radix, x.size // (done * 2 * radix)))
        x = ops.dot(_constant(matrices, x.dtype), x, ([2], [1]), ([0], [0]))
        frequencies = frequencies.ravel()
    count = len(radices)
    digits = _unstacked(ops.reshape(x, (*radices, 2, outer, inner)), count)
    ordered = _each(digits, lambda part: ops.transpose(part, (count, *reversed(range(count)), count + 1)))
    return _reshape(ordered, (outer, n, inner))


def _in_halves(z: Complex) -> Complex:
    """Bailey's four steps: transform the columns of an [a, b] matrix, twiddle, transpose, and transform again."""
    outer, n, inner = z.re.node.dims
    a, b = _balanced_factors(n, 2)
    z = _reshape(_forward(_reshape(z, (outer, a, b * inner))), (outer, n, inner))
    z = _reshape(_times(z, _twiddles(a, b)), (outer, a, b, inner))
    z = _each(z, lambda part: ops.transpose(part, (0, 2, 1, 3)))
    return _reshape(_forward(_reshape(z, (outer, b, a * inner))), (outer, n, inner))


def _twiddles(a: int, b: int) -> Array:
    """exp(-2 pi i k j / (a b)) at [k, j], as a product of two small tables: sines and cosines are slow."""
    k, step = np.arange(a)[:, None], math.isqrt(b)
    coarse, fine = _roots(k * np.arange(0, b, step), a * b), _roots(k * np.arange(step), a * b)
    return (coarse[:, :, None] * fine[:, None, :]).reshape(a, -1)[:, :b]


def _by_convolution(z: Complex) -> Complex:
    """jk = (j^2 + k^2 - (k - j)^2) / 2 makes the transform a convolution with a chirp, at any length from 2n - 1."""
    n = z.re.node.dims[1]
    length = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = _roots(np.arange(n) ** 2, 2 * n)
    kernel = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    padding = [Padding(0, 0), Padding(0, length - n), Padding(0, 0)]
    padded = _each(_times(z, chirp), lambda part: ops.pad(part, ops.full(part.dtype, (), 0), padding))
    convolved = _backward(_times(_forward(padded), np.fft.fft(kernel) / length))
    return _times(_slice(convolved, 0, n), chirp)


def _real_forward(x: Instruction) -> Complex:
    """The first n/2 + 1 frequencies of the rows of a real [rows, n]."""
    rows, n = x.dims
    half = n // 2
    if n <= LARGEST_DIRECT:
        matrix = _dft_matrix(n)[:, : half + 1]
        product = _rows_times(x, np.stack([matrix.real, matrix.imag], -1).reshape(n, -1))
        return _unstacked(ops.reshape(product, (rows, half + 1, 2, 1)), 2)
    if n % 2:
        re = Term(ops.reshape(x, (rows, n, 1)))
        spectrum = _slice(_forward(Complex(re, re.like(0))), 0, half + 1)
        return _with_real_ends(spectrum, n)
    # Even and odd samples ride as the two parts of one transform of half the length; symmetry parts them again.
    z = _forward(_unstacked(ops.reshape(x, (rows, half, 2, 1)), 2))
    z = _concatenate(z, _slice(z, 0, 1))
    mirrored = _reversed(z).conjugate()
    return (z + mirrored).scaled(0.5) + _times(z - mirrored, -0.5j * _roots(np.arange(half + 1), n))


def _with_real_ends(spectrum: Complex, n: int) -> Complex:
    """A real signal has no imaginary part at frequencies 0 and n/2."""
    frequency = Term(ops.iota(S32, spectrum.im.node.dims, 1))
    return Complex(spectrum.re, spectrum.im.unless(frequency.equals(0) | (frequency * 2).equals(n), 0))


def _real_backward(z: Complex, n: int) -> Instruction:
    """Undo `_real_forward`, save for dividing by n."""
    rows, half = z.re.node.dims[0], n // 2
    z = _with_real_ends(z, n)
    if n <= LARGEST_DIRECT:
        counts = np.where(2 * np.arange(half + 1) % n == 0, 1, 2)
        matrix = _dft_matrix(n)[: half + 1] * counts[:, None]
        return _rows_times(_stacked(z, 2), np.stack([matrix.real, matrix.imag], 1).reshape(-1, n))
    if n % 2:
        return _backward(_concatenate(z, _reversed(_slice(z, 1, half + 1)).conjugate())).re.node
    z, mirrored = _slice(z, 0, half), _reversed(_slice(z, 1, half + 1)).conjugate()
    packed = z + mirrored + _times(z - mirrored, 1j * _roots(-np.arange(half), n))
    return ops.reshape(_stacked(_backward(packed), 2), (rows, n))


def _along(z: Complex, dimensions: range, transform: Callable[[Complex], Complex]) -> Complex:
    dims = z.re.node.dims
    for d in dimensions:
        z = transform(_reshape(z, (math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :]))))
    return _reshape(z, dims)


@EXPANSIONS.on("fft")
def expand_fft(fft: Instruction) -> Instruction:
    (x,), kind, lengths = fft.operands, fft["fft_type"], fft["fft_length"]
    if fft.size == 0 or x.size == 0:
        return zeros(fft.shape)
    rank, rows = len(x.dims), math.prod(x.dims[:-1])
    leading = range(rank - len(lengths), rank - 1)
    z = Complex(Term(part_of("real", x)), Term(part_of("imag", x)))
    scale = 1 / math.prod(lengths)
    if kind == "FFT":
        z = _along(z, range(leading.start, rank), _forward)
    elif kind == "IFFT":
        z = _along(z, range(leading.start, rank), _backward).scaled(scale)
    elif kind == "RFFT":
        z = _along(_reshape(_real_forward(ops.reshape(z.re.node, (rows, lengths[-1]))), fft.dims), leading, _forward)
    else:
        spectrum = _reshape(_along(z, leading, _backward), (rows, x.dims[-1], 1))
        return (Term(ops.reshape(_real_backward(spectrum, lengths[-1]), fft.dims)) * scale).node
    return Instruction("complex", fft.shape, [z.re.node, z.im.node])
