"""The error function."""

from __future__ import annotations

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import Value
from hlocc.kernel.math.coefficients import ERF_FAR, ERF_NEAR
from hlocc.kernel.math.floats import absolute, at_most, polynomial, with_sign_of

_SATURATION = {32: 4, 64: 6}  # erf rounds to 1 from here on


def erf(b: Builder, x: Value) -> Value:
    bits = x.type.bits
    size = at_most(b, absolute(b, x), _SATURATION[bits])
    near = b.multiply_add(size, polynomial(b, size * size, ERF_NEAR[bits]), size)
    # The fourth root of 1 - erf falls gently enough for a polynomial, so no exponential is needed.
    root = polynomial(b, size - 1, ERF_FAR[bits])
    far = b.multiply_add(-(root * root), root * root, 1)
    return with_sign_of(b, b.select(b.compare("olt", size, 1), near, far), x)
