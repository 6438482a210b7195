"""Cholesky and triangular-solve, both as blocked forward substitution.

Each finds the rows of an unknown X in order, from  X[i] = finish(B[i] - sum over k < i of C[i, k] X[k]).  In a solve, C
is the matrix and `finish` divides by its diagonal. In Cholesky, X is the upper factor, C its adjoint, and `finish`
divides by the square root of the pivot. A few panels with static shapes hold most of the work, in dots. Inside a panel,
loops take ever smaller blocks; their sums run over the whole block, since rows not yet found are zero.

Arrays here are [outer batch, rows, columns, inner batch]. Many small matrices lie along the inner batch, where they
fill vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding, Range
from hlocc.hlo.dtypes import S32
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import counted_loop, index, part_of, read_along, working_type, write_along, zeros
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term

OUTER, ROWS, COLUMNS, INNER = range(4)
UNROLLED_ORDER = 8
SMALL_ORDER = 32
INNER_BATCH = 16


class Blocking(NamedTuple):
    order: int  # padded to a whole number of blocks
    panel: int
    blocks: tuple[int, ...]  # the rows that each nested loop takes in a turn

    @staticmethod
    def of(order: int) -> Blocking:
        if order <= UNROLLED_ORDER:
            return Blocking(order, 1, ())
        if order <= SMALL_ORDER:
            return Blocking(order, UNROLLED_ORDER, (1,))
        blocks = (16, 1) if order < 1024 else (64, 8, 1)
        count, panels = -(-order // blocks[0]), min(max(order // 128, 1), 8)
        return Blocking(count * blocks[0], -(-count // panels) * blocks[0], blocks)

    def panels(self) -> list[tuple[int, int]]:
        return [(start, min(start + self.panel, self.order)) for start in range(0, self.order, self.panel)]


class Method(NamedTuple):
    """What sets the two problems apart. A context says where a block of rows meets the diagonal."""

    name: str
    # (context, rows found, first row, row count) -> the coefficients of those rows, and their own context
    narrow: Callable[[Instruction, Instruction, Instruction, int], tuple[Instruction, Instruction]]
    finish: Callable[[Instruction, Instruction], Instruction]  # (one row's residual, its context) -> that row


def _substitute(method: Method, known: Instruction, context: Instruction, blocks: tuple[int, ...]) -> Instruction:
    if not blocks:
        return method.finish(known, context)

    def step(row: Instruction, found: Instruction, known: Instruction, context: Instruction) -> list[Instruction]:
        coefficients, inner_context = method.narrow(context, found, row, blocks[0])
        residual = _minus_product(read_along(known, ROWS, row, blocks[0]), coefficients, found)
        return [write_along(found, ROWS, row, _substitute(method, residual, inner_context, blocks[1:]))]

    rows = range(0, known.dims[ROWS], blocks[0])
    return counted_loop(method.name, rows, [zeros(known.shape)], [known, context], step)[0]


def _minus_product(x: Instruction, left: Instruction, right: Instruction) -> Instruction:
    if left.dims[COLUMNS] == 0:
        return x
    if left.dims[ROWS] == 1 or left.dims[INNER] > 1:
        dims = (*left.dims[:INNER], *right.dims[COLUMNS:])
        terms = Term(ops.broadcast(left, dims, (0, 1, 2, 4))) * Term(ops.broadcast(right, dims, (0, 2, 3, 4)))
        product = ops.reduce("add", terms.node, 0, [2])
    else:
        left, right = ops.reshape(left, left.dims[:INNER]), ops.reshape(right, right.dims[:INNER])
        product = ops.dot(left, right, ([COLUMNS], [ROWS]), ([OUTER], [OUTER]))
    return ops.elementwise("subtract", x, ops.reshape(product, x.dims))


def _block(x: Instruction, rows: tuple[int, int], columns: tuple[int, int]) -> Instruction:
    return ops.slice_of(x, [Range(0, x.dims[OUTER]), Range(*rows), Range(*columns), Range(0, x.dims[INNER])])


def _transposed(x: Instruction) -> Instruction:
    return ops.transpose(x, (OUTER, COLUMNS, ROWS, INNER))


def _conjugate(x: Instruction) -> Instruction:
    if not x.dtype.is_complex:
        return x
    return Instruction("complex", x.shape, [part_of("real", x), ops.elementwise("negate", part_of("imag", x))])


def _adjoint(x: Instruction) -> Instruction:
    return _conjugate(_transposed(x))


def _positions(x: Instruction) -> tuple[Term, Term]:
    return Term(ops.iota(S32, x.dims, ROWS)), Term(ops.iota(S32, x.dims, COLUMNS))


def _for_each_matrix(value: Instruction, x: Instruction) -> Term:
    """One value for each matrix, spread over the rows and columns of `x`."""
    return Term(ops.broadcast(ops.reshape(value, (x.dims[OUTER], x.dims[INNER])), x.dims, (OUTER, INNER)))


def _arranged(x: Instruction, is_small: bool) -> Instruction:
    *batch, rows, columns = x.dims
    count = math.prod(batch)
    inner = INNER_BATCH if is_small and count >= INNER_BATCH // 2 else 1
    outer = -(-count // inner)
    x = ops.reshape(ops.convert(x, working_type(x.dtype)), (count, rows, columns, 1))
    x = ops.reshape(_padded(x, rows, columns, outer * inner), (outer, inner, rows, columns))
    return ops.transpose(x, (0, 2, 3, 1))


def _restored(x: Instruction, shape: Shape) -> Instruction:
    x = ops.reshape(ops.transpose(x, (OUTER, INNER, ROWS, COLUMNS)), (x.dims[OUTER] * x.dims[INNER], *shape.dims[-2:]))
    return ops.convert(ops.reshape(ops.slice_along(x, 0, 0, math.prod(shape.dims[:-2])), shape.dims), shape.dtype)


def _padded(x: Instruction, rows: int, columns: int, outer: int = 0) -> Instruction:
    extra = (max(outer - x.dims[OUTER], 0), rows - x.dims[ROWS], columns - x.dims[COLUMNS], 0)
    return ops.pad(x, ops.full(x.dtype, (), 0), [Padding(0, n) for n in extra]) if any(extra) else x


def _with_unit_diagonal(x: Instruction, start: int) -> Instruction:
    """`x` with ones on its diagonal from row `start` on."""
    row, column = _positions(x)
    return x if start == x.dims[ROWS] else Term(x).unless(row.equals(column) & (row >= start), 1).node


def _narrow_solve(
    matrix: Instruction, _found: Instruction, row: Instruction, count: int
) -> tuple[Instruction, Instruction]:
    coefficients = read_along(matrix, ROWS, row, count)
    return coefficients, read_along(coefficients, COLUMNS, row, count)


def _finish_solve(residual: Instruction, diagonal: Instruction) -> Instruction:
    return (Term(residual) / _for_each_matrix(diagonal, residual)).node


def _narrow_cholesky(
    diagonal: Instruction, found: Instruction, row: Instruction, count: int
) -> tuple[Instruction, Instruction]:
    column = ops.elementwise("add", diagonal, row)
    return _adjoint(read_along(found, COLUMNS, column, count)), column


def _finish_cholesky(residual: Instruction, diagonal: Instruction) -> Instruction:
    pivot = Term(part_of("real", read_along(residual, COLUMNS, diagonal, 1)))
    root = _for_each_matrix(pivot.apply("sqrt").node, residual)
    _, column = _positions(residual)
    row = Term(residual) * (1 / root).to(residual.dtype)
    return row.unless(column.equals(Term(diagonal)), root.to(residual.dtype)).unless(column < Term(diagonal), 0).node


SOLVE = Method("triangular_solve", _narrow_solve, _finish_solve)  # The context is the block on the diagonal.
CHOLESKY = Method("cholesky", _narrow_cholesky, _finish_cholesky)  # The context is the diagonal's first column.


@EXPANSIONS.on("triangular-solve")
def expand_triangular_solve(solve: Instruction) -> Instruction:
    """Transposing and reversing bring every form to L X = B, with L lower triangular."""
    if solve.size == 0:
        return zeros(solve.shape)
    order = solve.operands[0].dims[-1]
    # Many right-hand sides fill vectors by themselves.
    sides = solve.dims[-1 if solve["left_side"] else -2]
    is_small = order <= SMALL_ORDER and sides < INNER_BATCH
    matrix, known = (_arranged(operand, is_small) for operand in solve.operands)
    left_side, lower = solve["left_side"], solve["lower"]
    if solve["transpose_a"] == "ADJOINT":
        matrix = _conjugate(matrix)
    if (solve["transpose_a"] in ("TRANSPOSE", "ADJOINT")) == left_side:
        matrix, lower = _transposed(matrix), not lower
    if not left_side:
        known = _transposed(known)
    if not lower:
        matrix, known = ops.reverse(matrix, (ROWS, COLUMNS)), ops.reverse(known, (ROWS,))
    found = _solve_lower(matrix, known, solve["unit_diagonal"])
    if not lower:
        found = ops.reverse(found, (ROWS,))
    return _restored(found if left_side else _transposed(found), solve.shape)


def _solve_lower(matrix: Instruction, known: Instruction, unit_diagonal: bool) -> Instruction:
    order, every_column = known.dims[ROWS], (0, known.dims[COLUMNS])
    blocking = Blocking.of(order)
    matrix = _padded(matrix, blocking.order, blocking.order)
    known = _padded(known, blocking.order, known.dims[COLUMNS])
    found = zeros(known.shape)
    for start, stop in blocking.panels():
        rows, earlier = (start, stop), (0, start)
        corner = _block(matrix, rows, rows)
        row, column = _positions(corner)
        corner = Term(corner).unless(column > row, 0).node
        corner = _with_unit_diagonal(corner, 0 if unit_diagonal else min(order, stop) - start)
        residual = _minus_product(
            _block(known, rows, every_column), _block(matrix, rows, earlier), _block(found, earlier, every_column)
        )
        found = write_along(found, ROWS, index(start), _substitute(SOLVE, residual, corner, blocking.blocks))
    return _block(found, (0, order), every_column)


@EXPANSIONS.on("cholesky")
def expand_cholesky(cholesky: Instruction) -> Instruction:
    """The other triangle is never read, and comes out zero. A matrix that is not positive definite gives all NaN."""
    if cholesky.size == 0:
        return zeros(cholesky.shape)
    order = cholesky.dims[-1]
    blocking = Blocking.of(order)
    matrix = _arranged(cholesky.operands[0], order <= SMALL_ORDER)
    # A = L L^H transposes to U^H U with U = L^T, so the lower form needs no conjugates.
    matrix = _transposed(matrix) if cholesky["lower"] else matrix
    matrix = _with_unit_diagonal(_padded(matrix, blocking.order, blocking.order), order)
    factor = zeros(matrix.shape)
    for start, stop in blocking.panels():
        rows, earlier, columns = (start, stop), (0, start), (start, blocking.order)
        residual = _minus_product(
            _block(matrix, rows, columns), _adjoint(_block(factor, earlier, rows)), _block(factor, earlier, columns)
        )
        panel = _substitute(CHOLESKY, residual, index(0), blocking.blocks)
        factor = ops.dynamic_update_slice(factor, panel, [index(0), index(start), index(start), index(0)])
    # A bad pivot spoils every later one, so the last tells.
    last = Term(part_of("real", _block(factor, (order - 1, order), (order - 1, order))))
    factor = _block(factor, (0, order), (0, order))
    factor = Term(factor).unless(_for_each_matrix((~(last > 0)).node, factor), math.nan).node
    return _restored(_transposed(factor) if cholesky["lower"] else factor, cholesky.shape)
