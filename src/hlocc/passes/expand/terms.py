"""Python's operators on instructions, so that an expansion reads as the formula it builds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hlocc.hlo import ops
from hlocc.hlo.dtypes import DTYPES, DType
from hlocc.hlo.graph import Instruction


def unsigned(bits: int) -> DType:
    return DTYPES[f"u{bits}"]


def _operator(opcode: str) -> Callable[[Term, Term | float], Term]:
    return lambda x, y: x.apply(opcode, y)


def _reflected(opcode: str) -> Callable[[Term, float], Term]:
    return lambda x, y: x.like(y).apply(opcode, x)


def _comparison(direction: str) -> Callable[[Term, Term | float], Term]:
    return lambda x, y: Term(ops.compare(direction, x.node, x.like(y).node))


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    """An array. The other operand of an operator may be a number or a scalar, which is broadcast."""

    node: Instruction

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def like(self, value: Term | float) -> Term:
        """`value` with the dimensions of this term and, if it is a number, its type."""
        if not isinstance(value, Term):
            return Term(ops.full_like(self.node, value))
        return value if value.node.dims else Term(ops.broadcast(value.node, self.node.dims, ()))

    def apply(self, opcode: str, *others: Term | float) -> Term:
        return Term(ops.elementwise(opcode, self.node, *(self.like(other).node for other in others)))

    def to(self, dtype: DType) -> Term:
        return Term(ops.convert(self.node, dtype))

    def view(self, dtype: DType) -> Term:
        return Term(ops.bitcast_convert(self.node, dtype))

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __mod__ = _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift-left"), _operator("shift-right-logical")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("LT", "LE", "GT", "GE"))
    equals, differs = _comparison("EQ"), _comparison("NE")
    maximum, minimum = _operator("maximum"), _operator("minimum")

    def __neg__(self) -> Term:
        return self.apply("negate")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __invert__(self) -> Term:
        return self.apply("not")

    def unless(self, condition: Term, other: Term | float) -> Term:
        """This term, but `other` where the condition holds."""
        return Term(ops.select(self.like(condition).node, self.like(other).node, self.node))

    def is_nan(self) -> Term:
        return self.differs(self)

    def is_infinite(self) -> Term:
        return abs(self).equals(float("inf"))

    def is_finite(self) -> Term:
        return abs(self) < float("inf")

    def with_sign_of(self, other: Term) -> Term:
        bits, sign = unsigned(self.dtype.bits), 1 << self.dtype.bits - 1
        return (self.view(bits) & sign - 1 | other.view(bits) & sign).view(self.dtype)
