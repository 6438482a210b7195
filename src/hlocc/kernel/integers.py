"""Integer operations whose corner cases LLVM leaves undefined and HLO does not.

Results may have stray bits above a sub-byte type's own, which `formats.wrap` removes.
"""

from __future__ import annotations

from hlocc.hlo.dtypes import DType
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F32, F64, I1, I32, Value
from hlocc.kernel.math.outline import out_of_line
from hlocc.kernel.math.power import repeated_product


def own_bits(x: Value, dtype: DType) -> Value:
    """Without the sign extension of a sub-byte type."""
    return x & ((1 << dtype.bits) - 1)


def shift(b: Builder, op: str, dtype: DType, x: Value, count: Value) -> Value:
    """LLVM gives poison past the width, where HLO shifts every bit out. Read as unsigned, negatives are past it too."""
    in_range = b.compare("ult", count, dtype.bits)
    if op == "ashr":  # It fills with the top bit even for unsigned types.
        spare = x.type.bits - dtype.bits
        return b.binary(op, x << spare, b.select(in_range, count, dtype.bits - 1) + spare)
    if count.type.lanes < x.type.lanes and count.number is None:  # A choice by a scalar would be a branch.
        kept = b.resize(in_range, count.type, signed=True)
        return b.binary(op, own_bits(x, dtype), count & (dtype.bits - 1)) & kept
    return b.select(in_range, b.binary(op, own_bits(x, dtype), count), 0)


def count_leading_zeros(b: Builder, dtype: DType, x: Value) -> Value:
    zero_is_poison = b.constant(I1, False)
    return b.pure("intrinsic", x.type, (own_bits(x, dtype), zero_is_poison), "ctlz") - (x.type.bits - dtype.bits)


def divide(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """Truncates. x / 0 has all bits set, and the one quotient that is too large wraps."""
    is_zero = b.compare("eq", y, 0)
    if not dtype.is_signed:
        return b.select(is_zero, -1, _quotient(b, dtype, x, b.select(is_zero, 1, y)))
    is_minus_one = b.compare("eq", y, -1)
    quotient = _quotient(b, dtype, x, b.select(is_zero | is_minus_one, 1, y))
    return b.select(is_zero, -1, b.select(is_minus_one, -x, quotient))


def remainder(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """It has the sign of x, and x % 0 is x."""
    return x - divide(b, dtype, x, y) * y


def _quotient(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    if y.number is not None or x.type.lanes == y.type.lanes == 1 or dtype.bits == 64:
        return b.binary("sdiv" if dtype.is_signed else "udiv", x, y)  # By a constant, LLVM multiplies instead.
    # Vectors have no integer division. A float with bits to spare never rounds a quotient up to a whole number.
    type = F64 if dtype.bits == 32 else F32
    above, below = (b.cast("sitofp" if dtype.is_signed else "uitofp", z, type) for z in (x, y))
    cast = "fptosi" if dtype.is_signed or dtype.bits < 32 else "fptoui"
    return b.resize(b.cast(cast, above / below, I32), x.type, dtype.is_signed)


def power(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """Wraps. A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1."""
    if y.number is None:
        result = _wrapping_power(b, x, y)
    else:
        result = repeated_product(x, y.number % (1 << y.type.bits)) if y.number else b.constant(x.type, 1)
    if not dtype.is_signed:
        return result
    return b.select(b.compare("slt", y, 0) & b.compare("ne", x, 1) & b.compare("ne", x, -1), 0, result)


@out_of_line
def _wrapping_power(b: Builder, x: Value, y: Value) -> Value:
    result, base, exponent = b.variable(b.constant(x.type, 1)), b.variable(x), b.variable(y)
    with b.while_loop(lambda: b.any(b.compare("ne", exponent.get(), 0))):
        factor, digits = base.get(), exponent.get()
        result.set(result.get() * b.select(b.compare("ne", digits & 1, 0), factor, 1))
        base.set(factor * factor)
        exponent.set(digits >> 1)
    return result.get()
