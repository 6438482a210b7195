"""Builds kernel IR, and optimises as it goes.

Constants fold, equal values are made once, and each pure value lands in the outermost block that its operands
allow. A scalar that meets a vector is splat, so the same code serves every width and uniform work stays scalar.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlocc.hlo.attributes import Array, Literal
from hlocc.kernel.ir import I1, I32, I64, POINTER, VOID, Block, Function, If, Loop, Operand, Pointer, Type, Value, While
from hlocc.machine import Machine

MIN_BYPASSING_BYTES = 16
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_FOLDS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "ashr": 0, "mul": 1, "and": -1}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_subroutines: dict[Hashable, Function] = {}


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, builder: Builder, initial: Value) -> None:
        self._builder, self.type = builder, initial.type
        self._slot = builder.local(initial.type, 1)
        self.set(initial)

    def get(self) -> Value:
        value, block = self._latest  # no loop or branch has changed it, if it was last set in this very block
        return value if block is self._builder.block else self._builder.effect("get", self.type, (self._slot.address,))

    def set(self, value: Value) -> None:
        value = self._builder.splat(value, self.type.lanes)
        self._latest = value, self._builder.effect("set", VOID, (self._slot.address, value)).block

    def update(self, mask: Value, value: Value) -> None:
        """Only in the lanes of `mask`."""
        self.set(self._builder.select(mask, value, self.get()))


class Builder:
    def __init__(self, name: str, machine: Machine, index_type: Type = I64) -> None:
        self.machine, self.index_type = machine, index_type
        self.function = Function(name)
        self._blocks = [self.function.body]
        self._floor = self.function.body  # nothing is hoisted out of a branch
        self._known: dict[Hashable, Value] = {}

    @property
    def block(self) -> Block:
        """Where the next effect goes."""
        return self._blocks[-1]

    # Making values

    def leaf(self, op: str, type: Type, detail: Any) -> Value:
        """A value that needs no instruction."""
        return Value(self, self.function.body, op, type, (), detail)

    def parameter(self, name: str, type: Type) -> Value:
        self.function.parameters.append(self.leaf("parameter", type, name))
        return self.function.parameters[-1]

    def constant(self, type: Type, number: Any) -> Value:
        """The same number in every lane. Integers wrap to the type."""
        if type.is_float:
            number = float(number)
            key: Hashable = (type, number.hex())
        else:
            half = 1 << type.bits - 1
            number = (int(number) + half) % (2 * half) - half
            key = (type, number)
        if key not in self._known:
            self._known[key] = self.leaf("constant", type, number)
        return self._known[key]

    def vector(self, type: Type, numbers: Sequence[float]) -> Value:
        """A constant with a number for each lane."""
        if len(numbers) == 1:
            return self.constant(type.scalar, numbers[0])
        lanes = tuple(self.constant(type.scalar, number) for number in numbers)
        return self._known.setdefault(lanes, self.leaf("vector", type.with_lanes(len(lanes)), lanes))

    def pure(self, op: str, type: Type, operands: tuple[Value, ...], detail: Hashable = None) -> Value:
        key = (op, type, operands, detail)
        value = self._known.get(key)
        if value is None or not value.block.is_open:
            block = self._floor
            for operand in operands:
                if operand.block.depth > block.depth:
                    block = operand.block
            value = self._known[key] = Value(self, block, op, type, operands, detail)
            block.statements.append(value)
            self.function.size += 1
        return value

    def effect(self, op: str, type: Type, operands: tuple[Value, ...], detail: Any = None) -> Value:
        """An operation that happens here, each time."""
        block = self._blocks[-1]
        value = Value(self, block, op, type, operands, detail)
        block.statements.append(value)
        self.function.size += 1
        return value

    # Arithmetic

    def unify(self, *operands: Operand) -> tuple[Value, ...]:
        """Give numbers the type of the last value among them, and everything the same number of lanes."""
        lanes, type = 1, self.index_type
        for operand in operands:
            if isinstance(operand, Value):
                lanes, type = max(lanes, operand.type.lanes), operand.type
        type = type.with_lanes(lanes)
        return tuple([self.splat(x, lanes) if isinstance(x, Value) else self.constant(type, x) for x in operands])

    def binary(self, op: str, x: Value, y: Operand) -> Value:
        if not isinstance(y, Value):
            y = self.constant(x.type, y)
        elif x.type != y.type:
            x, y = self.unify(x, y)
            assert x.type == y.type, f"{op} of {x.type} and {y.type}"
        if y.op == "constant":
            if x.op == "constant" and op in _FOLDS:
                return self.constant(x.type, _FOLDS[op](x.detail, y.detail))
            if _RIGHT_IDENTITY.get(op) == y.detail and x.type.bits > 1:
                return x
        return self.pure(op, x.type, (x, y))

    def compare(self, predicate: str, x: Value, y: Operand) -> Value:
        """By LLVM's predicates: `slt`, `uge`, `eq` on integers; `olt`, `une`, `uno` on floats."""
        x, y = self.unify(x, y)
        result = I1.with_lanes(x.type.lanes)
        if x.op == y.op == "constant" and not x.type.is_float:
            left, right = (v.detail % (1 << x.type.bits) if predicate[0] == "u" else v.detail for v in (x, y))
            return self.constant(result, _RELATIONS[predicate[-2:]](left, right))
        return self.pure("fcmp" if x.type.is_float else "icmp", result, (x, y), predicate)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        """At least one of `x` and `y` is a value."""
        x, y = self.unify(x, y)
        if condition.op == "constant" or x is y:
            return x if condition.number else y
        if condition.type.lanes > 1:
            condition, x, y = self.unify(condition, x, y)
        return self.pure("select", x.type, (condition, x, y))

    def cast(self, op: str, x: Value, type: Type) -> Value:
        """`sext`, `fptosi` and the like. The result has the lanes of `x`."""
        type = type.with_lanes(x.type.lanes)
        return x if type == x.type else self.pure(op, type, (x,))

    def bitcast(self, x: Value, type: Type) -> Value:
        if x.op == "bitcast" and x.operands[0].type == type.with_lanes(x.type.lanes):
            return x.operands[0]
        return self.cast("bitcast", x, type)

    def resize(self, x: Value, type: Type, signed: bool) -> Value:
        """An integer at another width."""
        if x.op == "constant":
            return self.constant(type.with_lanes(x.type.lanes), x.detail if signed else x.detail % (1 << x.type.bits))
        return self.cast("trunc" if type.bits < x.type.bits else "sext" if signed else "zext", x, type)

    def intrinsic(self, name: str, *operands: Operand, returns: Type | None = None) -> Value:
        """A pure `llvm.NAME` on operands of one type, which is the result's too unless `returns` says otherwise."""
        values = self.unify(*operands)
        type = values[0].type
        return self.pure("intrinsic", returns.with_lanes(type.lanes) if returns else type, values, name)

    def multiply_add(self, x: Operand, y: Operand, z: Operand) -> Value:
        """x * y + z, rounded once if the machine can."""
        if self.machine.has_fma:
            return self.intrinsic("fma", x, y, z)
        x, y, z = self.unify(x, y, z)
        return x * y + z

    # Lanes

    def splat(self, x: Value, lanes: int) -> Value:
        if x.type.lanes == lanes:
            return x
        assert x.type.lanes == 1, f"{x.type} where {lanes} lanes are wanted"
        type = x.type.with_lanes(lanes)
        return self.constant(type, x.detail) if x.op == "constant" else self.pure("splat", type, (x,))

    def extract(self, x: Value, lane: int | Value) -> Value:
        if x.type.lanes == 1:
            return x
        return self.pure("extractelement", x.type.scalar, (x, *self.unify(lane)))

    def assemble(self, scalars: Sequence[Value]) -> Value:
        """A vector of these values."""
        if len(set(scalars)) == 1:
            return self.splat(scalars[0], len(scalars))
        return self.pure("assemble", scalars[0].type.with_lanes(len(scalars)), tuple(scalars))

    def shuffle(self, x: Value, lanes: Sequence[int], y: Value | None = None) -> Value:
        """The given lanes of `x` followed by `y`."""
        if len(lanes) == 1 and y is None:
            return self.extract(x, lanes[0])
        if x.type.lanes == 1:
            return self.assemble([y if lane and y else x for lane in lanes])
        if list(lanes) == list(range(x.type.lanes)):
            return x
        return self.pure("shuffle", x.type.with_lanes(len(lanes)), (x, y or x), tuple(lanes))

    def any(self, mask: Value) -> Value:
        return mask if mask.type.lanes == 1 else self.pure("intrinsic", I1, (mask,), "vector.reduce.or")

    # Memory

    def local(self, element: Type, count: int) -> Pointer:
        """A small array on the stack. LLVM keeps it in registers if every access is at a constant offset."""
        self.function.locals.append(self.leaf("local", POINTER, (element, count)))
        return Pointer(self.function.locals[-1], element)

    def table(self, numbers: Array) -> Pointer:
        """A small constant array, written into the code."""
        element = Type("f" if numbers.dtype.kind == "f" else "i", 8 * numbers.dtype.itemsize)
        literal = Literal(numbers)
        address = self._known.setdefault(literal, self.leaf("table", POINTER, literal))
        return Pointer(address, element, settled=address)

    def advance(self, pointer: Pointer, elements: Value | int) -> Pointer:
        step = self.constant(I64, elements) if isinstance(elements, int) else elements
        if step.number == 0:
            return pointer
        address = self.pure("offset", POINTER.with_lanes(step.type.lanes), (pointer.address, step), pointer.element)
        return Pointer(address, pointer.element, pointer.aliasing, pointer.settled)

    def load(self, pointer: Pointer, at: Value | int = 0, lanes: int = 1) -> Value:
        """`lanes` consecutive elements or, if `at` is a vector, one for each of its lanes."""
        address = self.advance(pointer, at).address
        op = "load" if address.type.lanes == 1 else "gather"
        type = pointer.element.with_lanes(max(lanes, address.type.lanes))
        if pointer.settled:
            return self.pure(op, type, (address, pointer.settled), pointer.aliasing)
        return self.effect(op, type, (address,), pointer.aliasing)

    def store(self, pointer: Pointer, at: Value | int, value: Value) -> None:
        assert value.type.scalar == pointer.element, f"store of {value.type} to {pointer.element}"
        self.effect("store", VOID, (self.advance(pointer, at).address, value), pointer.aliasing)

    def store_past_caches(self, pointer: Pointer, value: Value) -> None:
        """Straight to memory, if the store is aligned. Other threads are sure to see it only after `drain_stores`."""
        size = value.type.lanes * value.type.bits // 8
        piece = math.gcd(size, self.machine.vector_bytes)
        if piece < MIN_BYPASSING_BYTES:
            self.store(pointer, 0, value)
            return
        with self.when(self.compare("eq", self.cast("ptrtoint", pointer.address, I64) & piece - 1, 0)):
            lanes = 8 * piece // value.type.bits
            for first in range(0, value.type.lanes, lanes):
                part = self.shuffle(value, range(first, first + lanes))
                self.effect("bypass", VOID, (self.advance(pointer, first).address, part), piece)
        with self.otherwise():
            self.store(pointer, 0, value)

    def drain_stores(self) -> None:
        self.call("llvm.x86.sse.sfence")

    def prefetch(self, pointer: Pointer, is_for_writing: bool, level: int = 1) -> None:
        """Into the cache of that level. Any address will do."""
        flags = (self.constant(I32, flag) for flag in (is_for_writing, 4 - level, 1))  # the last says data
        self.call("llvm.prefetch.p0", pointer.address, *flags)

    def settle(self, pointer: Pointer) -> Pointer:
        """Promise that what is read through the result does not change from here on."""
        return pointer._replace(settled=Value(self, self._blocks[-1], "settled", VOID, (), None))

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    # Control flow

    @contextmanager
    def _block(self, is_branch: bool = False) -> Iterator[Block]:
        block, floor = Block(len(self._blocks)), self._floor
        self._blocks.append(block)
        self._floor = block if is_branch else floor
        self.function.size += 6
        yield block
        self._blocks.pop().is_open = False
        self._floor = floor

    @contextmanager
    def loop(self, name: str, start: Value | int, stop: Value | int) -> Iterator[Value]:
        first, last = self.unify(start, stop)
        with self._block() as body:
            counter = Value(self, body, "counter", first.type, (), name)
            yield counter
        self._blocks[-1].statements.append(Loop(counter, first, last, body))

    @contextmanager
    def while_loop(self, test: Callable[[], Value]) -> Iterator[None]:
        with self._block() as header:
            condition = test()
            with self._block(is_branch=True) as body:
                yield
        self._blocks[-1].statements.append(While(header, condition, body))

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        with self._block(is_branch=True) as then:
            yield
        self._blocks[-1].statements.append(If(condition, then, is_rare=is_rare))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Goes straight after a `when`."""
        branch = self._blocks[-1].statements[-1]
        assert isinstance(branch, If)
        with self._block(is_branch=True) as branch.otherwise:
            yield

    @contextmanager
    def beside(self, *values: Value) -> Iterator[None]:
        """Build in the outermost block where `values` exist, ahead of the loops that are open inside it."""
        depth = max(self._floor.depth, *(value.block.depth for value in values))
        blocks, self._blocks = self._blocks, self._blocks[: depth + 1]
        yield
        self._blocks = blocks

    def patch(self, usual: Value, mask: Value, rare: Callable[[], Value], is_long: bool = False) -> Value:
        """`select(mask, rare(), usual)`, where `rare` runs only if some lane needs it.

        It may use no value from a deeper block than `usual` and `mask` are in. Unless it `is_long`, it always runs
        on a machine that wants no branches.
        """
        if self.machine.is_branch_free and not is_long:
            return self.select(mask, rare(), usual)
        with self.beside(usual, mask):
            result = self.variable(usual)
            with self.when(self.any(mask), is_rare=True):
                result.set(self.select(mask, rare(), usual))
            return result.get()

    # Calls

    def call(self, callee: Function | str, *arguments: Value, returns: Type = VOID) -> Value:
        """Call a function of this module, or an outside one by its symbol."""
        if isinstance(callee, Function):
            self.function.callees[callee] = None
            self.function.size += callee.size if callee.is_inlined else 0
            returns = callee.returns
        return self.effect("call", returns, arguments, callee)

    def subroutine(self, body: Callable[..., Value], *arguments: Value) -> Value:
        """`body(builder, *arguments)` as a call of a pure function, which is built once for these types."""
        callee = self._built_once(body, (), arguments)
        return self.pure("call", callee.returns, arguments, callee)

    def procedure(self, body: Callable[..., None], variant: tuple[Hashable, ...], *arguments: Value) -> None:
        """`body(builder, variant, *arguments)` as a call of a function that may read and write memory."""
        self.call(self._built_once(body, variant, arguments), *arguments)

    def _built_once(
        self, body: Callable[..., Any], variant: tuple[Hashable, ...], arguments: Sequence[Value]
    ) -> Function:
        types = [argument.type for argument in arguments]
        key = (body, variant, self.machine, *types)
        if key not in _subroutines:
            inner = Builder(".".join([body.__name__, *map(str, variant or types)]), self.machine)
            parameters = [inner.parameter("x", type) for type in types]
            inner.finish(body(inner, variant, *parameters) if variant else body(inner, *parameters))
            _subroutines.setdefault(key, inner.function)  # another thread may have been quicker
        self.function.callees[_subroutines[key]] = None
        return _subroutines[key]

    def finish(self, result: Value | None) -> None:
        """Return from the function."""
        self.function.returns = result.type if result else VOID
        self.effect("return", VOID, (result,) if result else ())
