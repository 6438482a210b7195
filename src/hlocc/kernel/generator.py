"""Element generators: any instruction that fuses is a function from an index to a value."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce

from hlocc.errors import UnsupportedError
from hlocc.fusion import indexing
from hlocc.fusion.indexing import PIECEWISE, Read
from hlocc.fusion.staging import has_generator
from hlocc.hlo.dtypes import BF16, F32, F64, S32, S64
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import combining_opcode
from hlocc.index.expr import Index, Lookup
from hlocc.kernel import elementwise, formats
from hlocc.kernel.access import Memory, View
from hlocc.kernel.ir import Value
from hlocc.kernel.pair_products import add_pair_products

MAX_FOLDED_CONSTANT = 64  # elements of a constant whose values may be written into the code

Adjust = Callable[[Value, Value], Value]


def is_folded(array: Instruction) -> bool:
    return array.opcode == "constant" and array.size <= MAX_FOLDED_CONSTANT and array["literal"] is not None


class Generator:
    """Computes `members` from their operands, and loads every other array from its view.

    An index that holds a lane gives a vector, unless the value does not depend on it. Values are cached by
    instruction and index for as long as their block is open.
    """

    def __init__(self, memory: Memory, members: Container[Instruction], views: Mapping[Instruction, View]) -> None:
        self.memory, self.b = memory, memory.b
        self.members, self.views = members, views
        self._cache: dict[Read, Value] = {}

    def element(self, array: Instruction, index: Index) -> Value:
        cache, wanted = self._cache, Read(array, index)
        stack: list[tuple[Read, list[Read] | None]] = [(wanted, None)]
        while stack:
            read, needs = stack.pop()
            if needs is not None:
                cache[read] = self._compute(*read, [cache[need] for need in needs])
            elif (known := cache.get(read)) and known.block.is_open:
                pass
            elif is_folded(read.array) and not any(i.terms for i in read.at):
                number = read.array["literal"].array[tuple(i.offset for i in read.at)]
                cache[read] = formats.constant(self.b, read.array.dtype, number)
            elif read.array in self.members:
                needs = indexing.reads(*read)
                stack.append((read, needs))
                stack += [(need, None) for need in reversed(needs)]
            else:
                cache[read] = self.memory.load(self.views[read.array], read.at)
        return cache[wanted]

    def provide(self, read: Read, value: Value) -> None:
        """Use `value` for an element that the schedule has fetched in a better way."""
        self._cache[read] = value

    def look_up(self, lookup: Lookup) -> Value:
        return self.element(lookup.array, lookup.index)

    def _compute(self, instruction: Instruction, index: Index, operands: list[Value]) -> Value:
        b, opcode = self.b, instruction.opcode
        if opcode in ELEMENTWISE:
            return elementwise.emit(b, instruction, operands)
        if opcode == "iota":
            count = self.memory.indices.value(index[instruction["iota_dimension"]])
            dtype = S32 if count.type.bits == 32 else S64
            if instruction.dtype is BF16 and max(instruction.dims) <= 2**24:  # An f32 holds these, so skip the f64.
                count, dtype = elementwise.convert(b, count, dtype, F32), F32
            return elementwise.convert(b, count, dtype, instruction.dtype)
        if opcode in PIECEWISE:
            value = operands[-1]
            for case, source in reversed(list(zip(indexing.cases(instruction, index), operands[:-1], strict=False))):
                tests = (b.compare("sge", self.memory.indices.value(condition), 0) for condition in case.conditions)
                value = b.select(reduce(Value.__and__, tests), source, value)
            return value
        if opcode in indexing.REDUCTIONS:
            totals = self.start(instruction)
            for position in indexing.points(indexing.reduced_dims(instruction)):
                totals = self.accumulate(instruction, totals, index, position)
            return totals[0]
        return operands[-1]

    def apply(self, computation: Computation, arguments: Sequence[Value]) -> list[Value]:
        """Run a computation on scalars in every lane at once."""
        root = computation.root
        results = root.operands if root.opcode == "tuple" else (root,)
        members = computation.instructions[len(arguments) :]
        for member in members:
            if member.opcode != "tuple" and not has_generator(member):
                raise UnsupportedError(f"{member.opcode} cannot be used in a computation on elements", member.span)
        inner = Generator(self.memory, set(members), {})
        inner._cache = {Read(p, ()): value for p, value in zip(computation.parameters, arguments, strict=True)}
        return [inner.element(result, ()) for result in results]

    # Reductions, of which dots and convolutions are two

    def start(self, reduction: Instruction) -> list[Value]:
        """The totals before any term. If terms may be reordered, combining these in again changes nothing."""
        initial = [self.element(*read) for read in indexing.initial_values(reduction)]
        return initial or [self.b.constant(formats.register_type(reduction.dtype), 0)]

    def combine(self, reduction: Instruction, totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        if opcode := reducing_opcode(reduction):
            return [elementwise.binary(self.b, opcode, reduction.dtype, totals[0], terms[0])]
        return self.apply(reduction["to_apply"], [*totals, *terms])

    def accumulate(
        self,
        reduction: Instruction,
        totals: Sequence[Value],
        index: Index,
        position: Index,
        adjust: Adjust | None = None,
    ) -> list[Value]:
        """The totals after one more term. `adjust(value, neutral)` may replace lanes that hold no term."""
        needs = indexing.term(reduction, index, position)
        is_product = "to_apply" not in reduction.attributes
        is_float_sum = reduction.dtype in (F32, F64) and reducing_opcode(reduction) == "add"
        if is_float_sum and not is_product and needs[0].array.opcode == "multiply" and needs[0].array in self.members:
            needs, is_product = indexing.reads(*needs[0]), True
        values = [self.element(*read) for read in needs]
        if adjust:
            neutral = [*self.start(reduction), *([self.b.constant(values[0].type.scalar, 1)] if is_product else [])]
            values = [adjust(value, filler) for value, filler in zip(values, neutral, strict=True)]
        if "is_paired" in reduction.attributes:
            return [add_pair_products(self.b, values[0], values[1], totals[0])]
        if is_product and is_float_sum:
            return [self.b.multiply_add(values[0], values[1], totals[0])]
        if is_product:
            values = [elementwise.binary(self.b, "multiply", reduction.dtype, *values)]
        return self.combine(reduction, totals, values)


def reducing_opcode(reduction: Instruction) -> str | None:
    return combining_opcode(reduction["to_apply"]) if "to_apply" in reduction.attributes else "add"
