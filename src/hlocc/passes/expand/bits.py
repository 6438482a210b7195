"""Ops on the bits of numbers: casts between widths, the high half of a product, and stochastic rounding."""

from __future__ import annotations

import functools
import operator

from hlocc.hlo import ops
from hlocc.hlo.dtypes import PRED, U8, U64, DType
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import part_of, pick, stack, working_type
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term, unsigned


def _width(dtype: DType) -> int:
    return 8 if dtype is PRED else dtype.bits


def _as_bits(x: Instruction) -> Term:
    return Term(x).to(U8) if x.dtype is PRED else Term(x).view(unsigned(x.dtype.bits))


def _from_bits(bits: Term, dtype: DType) -> Instruction:
    return (bits.to(PRED) if dtype is PRED else bits.view(dtype)).node


@EXPANSIONS.on("bitcast-convert")
def expand_change_of_width(cast: Instruction) -> Instruction | None:
    """The narrow side has one more dimension, which holds the pieces of a wide element, low bits first."""
    (x,) = cast.operands
    source, target = _width(x.dtype), _width(cast.dtype)
    if x.dtype.is_complex or cast.dtype.is_complex:
        return _cast_complex(x, cast.shape)
    if source == target and PRED not in (x.dtype, cast.dtype):
        return None
    bits = _as_bits(x)
    if source > target:
        shifts = Term(ops.iota(bits.dtype, cast.dims, len(x.dims))) * target
        bits = (Term(ops.broadcast(bits.node, cast.dims, range(len(x.dims)))) >> shifts).to(unsigned(target))
    elif source < target:
        pieces = (Term(pick(bits.node, len(cast.dims), k)).to(unsigned(target)) for k in range(target // source))
        bits = functools.reduce(operator.or_, (piece << k * source for k, piece in enumerate(pieces)))
    return _from_bits(bits, cast.dtype)


def _cast_complex(x: Instruction, shape: Shape) -> Instruction:
    """A complex number's bits are those of its real part, then those of its imaginary part."""
    if x.dtype is shape.dtype:
        return x
    if x.dtype.is_complex:
        return reinterpret(interleaved(x), shape)
    return from_interleaved(reinterpret(x, Shape(shape.dtype.real, (*shape.dims, 2))), shape.dtype)


def interleaved(z: Instruction) -> Instruction:
    """A complex array as it lies in memory: real, with a last dimension of 2."""
    return stack([part_of(part, z) for part in ("real", "imag")], len(z.dims))


def from_interleaved(x: Instruction, dtype: DType) -> Instruction:
    return Instruction("complex", Shape(dtype, x.dims[:-1]), [pick(x, len(x.dims) - 1, part) for part in (0, 1)])


def reinterpret(x: Instruction, shape: Shape) -> Instruction:
    """The bits of a row-major array as another of as many bits."""
    source, target = _width(x.dtype), _width(shape.dtype)
    if x.dtype is shape.dtype:
        return ops.reshape(x, shape.dims)
    if source != target and x.size == shape.size:  # Unpacked sub-byte elements, a byte each.
        return _from_bits(_as_bits(ops.reshape(x, shape.dims)).to(unsigned(target)), shape.dtype)
    if source > target:
        cast = Instruction("bitcast-convert", Shape(shape.dtype, (*x.dims, source // target)), [x])
        return ops.reshape(cast, shape.dims)
    pieces = ops.reshape(x, shape.dims if source == target else (*shape.dims, target // source))
    return Instruction("bitcast-convert", shape, [pieces])


@EXPANSIONS.on("bitcast")
def expand_bitcast(bitcast: Instruction) -> Instruction:
    """Both sides are row-major by now."""
    return reinterpret(bitcast.operands[0], bitcast.shape)


@EXPANSIONS.on("mulhi")
def expand_high_product(product: Instruction) -> Instruction:
    x, y = map(Term, product.operands)
    if product.dtype.bits < 64:
        wide = unsigned(max(2 * product.dtype.bits, 8))
        return (x.to(wide) * y.to(wide) >> product.dtype.bits).to(product.dtype).node
    mask = 2**32 - 1
    (x_low, x_high), (y_low, y_high) = ((v.view(U64) & mask, v.view(U64) >> 32) for v in (x, y))
    first = x_high * y_low + (x_low * y_low >> 32)
    second = x_low * y_high + (first & mask)
    high = (x_high * y_high + (first >> 32) + (second >> 32)).view(product.dtype)
    if product.dtype.is_signed:  # Read as unsigned, a negative factor is 2^64 too large.
        high = high - y.unless(x >= 0, 0) - x.unless(y >= 0, 0)
    return high.node


@EXPANSIONS.on("stochastic-convert")
def expand_stochastic_convert(convert: Instruction) -> Instruction:
    """To an integer: away from zero if the random bits, read as a fraction, are below the fraction that is dropped."""
    x, noise = map(Term, convert.operands)
    x = x.to(working_type(x.dtype))
    whole = abs(x).apply("floor")
    threshold = ((abs(x) - whole) * 2.0**noise.dtype.bits).to(noise.dtype)
    return whole.unless(noise < threshold, whole + 1).with_sign_of(x).to(convert.dtype).node
