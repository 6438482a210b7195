"""The kernel IR: typed values in nested blocks. Only `Builder` makes it, and only `llvm.lower` gives it meaning.

Arithmetic, comparisons, casts and intrinsics go by LLVM's names. Values are in SSA form; what changes in a loop or
a branch lives in a variable, which is a small local buffer.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from hlocc.kernel.builder import Builder


class Type(NamedTuple):
    kind: str  # "i", "f", "bf" or "ptr"
    bits: int
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def scalar(self) -> Type:
        return Type(self.kind, self.bits)

    @property
    def as_integer(self) -> Type:
        return Type("i", self.bits, self.lanes)

    def with_lanes(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        name = self.kind if self.kind == "ptr" else f"{self.kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


I1, I8, I16, I32, I64 = (Type("i", bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
BF16 = Type("bf", 16)  # only as the operand of a dot-product instruction
POINTER = Type("ptr", 64)
VOID = Type("i", 0)
KERNEL_ALIGNMENT = 16


class Block:
    """Statements in order. While it is open, its values may be used and more may be added to it."""

    __slots__ = ("depth", "is_open", "statements")

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.is_open = True
        self.statements: list[Statement] = []


class Value:
    """An operation and its result. Python's operators build more; numbers take the other side's type.

    Integers have no sign of their own: `>>` is logical, and the builder has the operations that need a sign.
    """

    __slots__ = ("block", "builder", "detail", "op", "operands", "type")

    def __init__(
        self, builder: Builder, block: Block, op: str, type: Type, operands: tuple[Value, ...], detail: Any
    ) -> None:
        self.builder = builder
        self.block = block
        self.op = op
        self.type = type
        self.operands = operands
        self.detail = detail

    @property
    def number(self) -> Any:
        """The value of a constant that is the same in every lane, else None. Integers are read as signed."""
        return self.detail if self.op == "constant" else None

    def __add__(self, other: Operand) -> Value:
        return self.builder.binary("fadd" if self.type.is_float else "add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.binary("fsub" if self.type.is_float else "sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.constant(self.type, other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.builder.binary("fmul" if self.type.is_float else "mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.binary("fdiv", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.constant(self.type, other) / self

    def __neg__(self) -> Value:
        return self.builder.pure("fneg", self.type, (self,)) if self.type.is_float else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self.builder.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.binary("xor", self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.binary("lshr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | float


@dataclass(eq=False)
class Loop:
    """Runs `body` for each `counter` from `start` up to, but not including, `stop`."""

    counter: Value
    start: Value
    stop: Value
    body: Block


@dataclass(eq=False)
class While:
    """Runs `test`, and then `body` if `condition` came out true, until it does not."""

    test: Block
    condition: Value
    body: Block


@dataclass(eq=False)
class If:
    condition: Value
    then: Block
    otherwise: Block | None = None
    is_rare: bool = False


Statement = Value | Loop | While | If


class Aliasing(NamedTuple):
    """What is known about the memory behind one of a function's pointers."""

    scope: int | None = None  # pointers with different scopes never touch the same bytes
    is_input: bool = False  # an entry parameter: it may alias others of its kind, but nothing with a scope
    is_invariant: bool = False  # nothing writes it while the program runs


class Pointer(NamedTuple):
    """An array in memory."""

    address: Value
    element: Type
    aliasing: Aliasing = Aliasing()
    # Loads are pure once this value exists, so they may be merged and hoisted up to it. None pins each in place.
    settled: Value | None = None


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Value] = field(default_factory=list)
    body: Block = field(default_factory=lambda: Block(0))
    returns: Type = VOID
    locals: list[Value] = field(default_factory=list)
    scopes: frozenset[int] = frozenset()  # of all its pointers
    callees: dict[Function, None] = field(default_factory=dict)  # those that must be defined beside it
    is_inlined: bool = False
    subject: str = ""  # what a kernel computes, for messages
    size: int = 0  # about how many instructions it lowers to
    threads: int = 0  # in each block, if it is a GPU kernel; its pointers are then aligned to `KERNEL_ALIGNMENT`
    shared_bytes: int = 0  # of a GPU kernel's block
