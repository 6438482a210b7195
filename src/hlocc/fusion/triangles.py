"""Dots of which only a triangle is needed: a matrix times its own transpose, and scores under a causal mask.

Such a dot gets the attribute `triangle`. A schedule may leave anything in the elements outside it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from hlocc.fusion import indexing
from hlocc.fusion.indexing import Read
from hlocc.fusion.stage import loop_variable
from hlocc.hlo import ops
from hlocc.hlo.attributes import Array
from hlocc.hlo.dtypes import S32, S64
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import splat_value
from hlocc.index.expr import Expr, Index, constant
from hlocc.passes.arithmetic import known_value
from hlocc.reference import evaluate_instruction

MIN_SIDE = 64  # below this, few blocks lie wholly outside a triangle
MIN_MIRRORED_TERMS = 128  # from here on, half a product saves more than mirroring it costs
MAX_DEPTH = 6  # of the instructions that make a mask, and of those between it and its dot
MAX_SHIFT = 1 << 24  # of a counter, so that it cannot overflow


class Triangle(NamedTuple):
    """The elements where index[lesser] <= index[greater] + shift."""

    lesser: int
    greater: int
    shift: int = 0


def _index_of(x: Instruction) -> Index:
    return tuple(loop_variable(position, n).expr for position, n in enumerate(x.dims))


def is_symmetric(dot: Instruction) -> bool:
    """Whether a large dot multiplies each of a batch of matrices by its own transpose."""
    if dot.opcode != "dot" or len(dot["lhs_batch_dims"]) != len(dot.dims) - 2 or dot.dims[-1] != dot.dims[-2]:
        return False
    if dot.dims[-1] < MIN_SIDE or indexing.term_count(dot) < MIN_MIRRORED_TERMS:
        return False
    *batch, row, column = _index_of(dot)
    terms = tuple(loop_variable(len(dot.dims) + k, n).expr for k, n in enumerate(indexing.reduced_dims(dot)))
    (left, _), (_, right) = (indexing.term(dot, (*batch, *at), terms) for at in ((row, column), (column, row)))
    return indexing.source_of(left) == indexing.source_of(right)


def mirrored(dot: Instruction) -> Instruction:
    """A symmetric product, from one triangle of it."""
    *batch, rows, columns = range(dot.shape.rank)
    half = dot.with_attributes(triangle=Triangle(rows, columns))
    is_computed = ops.compare("LE", ops.iota(S32, dot.dims, rows), ops.iota(S32, dot.dims, columns))
    return ops.select(is_computed, half, ops.transpose(half, (*batch, columns, rows)))


def masked_dots(computation: Computation) -> dict[Instruction, Triangle]:
    """The dots whose every use passes through a select that keeps only a triangle."""
    selects = [x for x in computation.instructions if x.opcode == "select" and x.size >= MIN_SIDE**2]
    uses = Counter(x for user in computation.instructions for x in user.operands) if selects else Counter()
    found = {}
    for select in selects:
        condition, *sides = indexing.reads(select, _index_of(select))
        for side, is_kept in zip(sides, (True, False), strict=True):
            if (dot := _only_for(side, uses, MAX_DEPTH)) and (mask := _two_valued(condition, MAX_DEPTH)):
                test = mask.test if mask.values[0] == is_kept else -1 - mask.test
                places = {weight: dot.at.index(atom.expr) for atom, weight in test.terms if atom.expr in dot.at}
                if len(test.terms) == 2 and places.keys() == {-1, 1} and mask.values[0] != mask.values[1]:
                    found[dot.array] = Triangle(places[-1], places[1], test.offset)
    return found


def _only_for(read: Read, uses: Counter[Instruction], depth: int) -> Read | None:
    """The element of a dot that is needed for this one and for no other."""
    if uses[read.array] != 1 or not depth:
        return None
    if read.array.opcode == "dot":
        return read
    is_one_for_one = read.array.opcode in ELEMENTWISE or read.array.opcode in ("reshape", "transpose")
    sources = (_only_for(each, uses, depth - 1) for each in (indexing.reads(*read) if is_one_for_one else ()))
    return next(filter(None, sources), None)


class _TwoValued(NamedTuple):
    test: Expr
    values: Array  # where `test` is not negative, and where it is


def _two_valued(read: Read, depth: int) -> _TwoValued | None:
    """An element that depends on nothing but one comparison of counters."""
    x, at = indexing.source_of(read)
    if x.opcode not in ELEMENTWISE or not depth:
        return None
    operands = indexing.reads(x, at)
    if x.opcode == "compare" and x["direction"] in ("GE", "GT", "LE", "LT"):
        greater, lesser = (_count(each, depth) for each in operands[:: 1 if x["direction"][0] == "G" else -1])
        if greater is not None and lesser is not None:
            return _TwoValued(greater - lesser - int(x["direction"][1] == "T"), np.array([True, False]))
    varying = [each for each in operands if splat_value(each.array) is None]
    if len(varying) != 1 or not (inner := _two_valued(varying[0], depth - 1)):
        return None
    values = [inner.values if each in varying else np.full(2, splat_value(each.array)) for each in operands]
    pair = Instruction(x.opcode, x.shape._replace(dims=(2,)), list(map(ops.constant, values)), x.attributes)
    return _TwoValued(inner.test, np.asarray(evaluate_instruction(pair, values)))


def _count(read: Read, depth: int) -> Expr | None:
    x, at = indexing.source_of(read)
    if x.dtype not in (S32, S64) or not depth:
        return None
    if x.opcode == "iota" and max(x.dims) <= MAX_SHIFT:
        return at[int(x["iota_dimension"])]
    if (shift := splat_value(x)) is not None:
        return constant(int(shift)) if abs(int(shift)) <= MAX_SHIFT else None
    if (values := known_value(x)) is not None and x.size == max(x.dims):  # a short iota that has been folded
        return at[x.dims.index(x.size)] if np.array_equal(values.reshape(-1), np.arange(x.size)) else None
    if x.opcode != "add":
        return None
    first, second = (_count(each, depth - 1) for each in indexing.reads(x, at))
    return None if first is None or second is None else first + second
