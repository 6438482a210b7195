"""Calls of SciPy's LAPACK and BLAS, one member of the batch at a time."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from hlocc import natives
from hlocc.cpu.copies import copy_bytes
from hlocc.cpu.lapack.task import Task, scalars
from hlocc.errors import UnsupportedError
from hlocc.hlo.dtypes import S32
from hlocc.hlo.lapack import MAX_INTEGER, Problem, variant
from hlocc.hlo.shapes import Shape
from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import I1, I32, I64, Pointer, Value

CALL_CYCLES = 300
NOT_FINITE = -4  # the `info` that JAX gives for such a matrix


class Call(NamedTuple):
    """Fortran's arguments: arrays, sizes and flags by name, `ldX` for the rows of X, and `lX` for the length of X.

    The library is asked for the length of `work`. `spaces` has those of `iwork` and `rwork`, and the least for `work`
    where the answer may be too small, or overflow.
    """

    arguments: str
    weight: float = 1  # about how many cycles it takes for each step of an elimination of this size
    spaces: Callable[[Any], Mapping[str, int]] = lambda s: {}
    needs_finite: bool = False  # it may never return, or complain on standard output, if `a` holds inf or NaN


def _eigh_spaces(s: Any) -> dict[str, int]:
    square = 2 * s.n**2 * (s.mode == "V")
    return {"work": 1 + 6 * s.n + square, "rwork": 1 + 5 * s.n + square, "iwork": 3 + 5 * s.n}


def _svd_spaces(s: Any) -> dict[str, int]:
    k = s.k * (s.mode != "N")
    return {"work": 4 * k * k, "rwork": 7 * s.k + max(5 * k * k, 2 * k * (s.m + s.n)), "iwork": 8 * s.k}


def _with_rwork(before: str, after: str = "info") -> str:
    return f"{before} {after} | {before} rwork {after}"


_SVD = "m n a lda s u ldu vt ldvt work lwork"
CALLS = {
    "potrf": Call("uplo n a lda info", 0.1),
    "getrf": Call("m n a lda ipiv info", 0.2),
    "geqrf": Call("m n a lda tau work lwork info"),
    "geqp3": Call(_with_rwork("m n a lda jpvt tau work lwork"), 1, lambda s: {"work": 3 * s.n + 1, "rwork": 2 * s.n}),
    "orgqr": Call("m n k a lda tau work lwork info"),
    "ormqr": Call("side trans m n k a lda tau c ldc work lwork info"),
    "trsm": Call("side uplo trans_x diag m n one a lda b ldb", 0.2),
    "trsv": Call("uplo trans_x diag m a lda b step"),
    "gtsv": Call("n r dl d du b ldb info", 0),
    "sytrd": Call("uplo n a lda d e tau work lwork info"),
    "gehrd": Call("n low high a lda tau work lwork info", 1, lambda s: {"work": s.n}),
    "syevd": Call(
        "mode uplo n a lda w work lwork iwork liwork info"
        "| mode uplo n a lda w work lwork rwork lrwork iwork liwork info",
        20, _eigh_spaces,
    ),
    "gesdd": Call(_with_rwork(f"mode {_SVD}", "iwork info"), 30, _svd_spaces, needs_finite=True),
    "gesvd": Call(_with_rwork(f"mode mode {_SVD}"), 30, lambda s: {"rwork": 5 * s.k}, needs_finite=True),
    "geev": Call(
        "compute_left compute_right n a lda wr wi vl ldvl vr ldvr work lwork info"
        "| compute_left compute_right n a lda w vl ldvl vr ldvr work lwork rwork info",
        40, lambda s: {"rwork": 2 * s.n}, needs_finite=True,
    ),
    "gees": Call(
        "mode sort select n a lda sdim wr wi vs ldvs work lwork bwork info"
        "| mode sort select n a lda sdim w vs ldvs work lwork rwork bwork info",
        40, lambda s: {"rwork": s.n},
    ),
}  # fmt: skip


def cycles(problem: Problem) -> int:
    """For one member of the batch."""
    matrix = max(problem.operands.values(), key=lambda shape: (shape.rank, shape.size))
    per_element = 10 + CALLS[problem.family].weight * (10 + min(matrix.dims))
    return CALL_CYCLES + int(scalars(matrix) * per_element)


def solve(task: Task, member: Value) -> None:
    b, problem = task.b, task.problem
    is_for_vector = problem.family == "trsm" and problem.s.side == "L" and problem.s.n == 1  # which trsm packs in vain
    call = CALLS["trsv" if is_for_vector else problem.family]
    names = variant(call.arguments, problem.dtype).split()
    arrays = _arrays(task, member)
    given = _adjusted(task, arrays)
    numbers = _numbers(problem) | {"step": 1}
    for name, space in _spaces(task, names, numbers).items():
        given[name], numbers[f"l{name}"] = task.reserve(space), space.size
    given["one"] = b.table(np.array([1, 0], problem.dtype.real.numpy))
    # Fortran takes numbers by address. A letter is the first byte of its number.
    table = b.table(np.array(list(numbers.values()), "<i4"))
    given |= {name: b.advance(table, k) for k, name in enumerate(numbers)}
    unused = task.reserve(Shape(S32))  # for an `info` that is not a result, and for what only sorting would read
    task.imports.append(natives.LAPACK_PREFIX + (f"{problem.function[0]}trsv" if is_for_vector else problem.function))

    def run() -> None:
        b.call(task.imports[-1], *(given.get(name, unused).address for name in names))
        if problem.family == "sytrd":
            _copy(b, arrays["tau"], given["tau"], problem.results["tau"])
        for name in ("vl", "vr"):
            if name in arrays and given[name] is not arrays[name]:
                _unpack_eigenvectors(b, problem.s.n, arrays["wi"], given[name], arrays[name])

    if not call.needs_finite:
        return run()
    with b.when(_is_finite(b, arrays["a"], scalars(problem.operands["a"]))):
        run()
    with b.otherwise():
        b.store(arrays["info"], 0, b.constant(I32, NOT_FINITE))
        for name, shape in problem.results.items():
            if name not in ("a", "info", *problem.skipped):
                with b.loop("i", 0, scalars(shape)) as i:
                    b.store(arrays[name], i, b.constant(arrays[name].element, math.nan))


def _arrays(task: Task, member: Value) -> dict[str, Pointer]:
    """LAPACK works in place, so an operand that it writes to, if only for a moment, is copied first."""
    b, problem = task.b, task.problem
    arrays = {name: task.result(name, member) for name in problem.results}
    for name, shape in problem.operands.items():
        source = task.operand(name, member)
        if name not in arrays:
            arrays[name] = task.reserve(shape) if name == "a" and problem.family != "trsm" else source
        if arrays[name] is not source:
            with b.when(b.compare("ne", source.address, arrays[name].address)):
                _copy(b, arrays[name], source, shape)
    return arrays


def _copy(b: Builder, target: Pointer, source: Pointer, shape: Shape) -> None:
    copy_bytes(b, target.address, source.address, b.constant(I64, shape.bytes))


def _adjusted(task: Task, arrays: Mapping[str, Pointer]) -> dict[str, Pointer]:
    """The arrays that LAPACK is given, where its conventions are not JAX's."""
    problem, given = task.problem, dict(arrays)
    if problem.family == "gtsv":
        given["dl"] = task.b.advance(arrays["dl"], scalars(Shape(problem.dtype)))
        if problem.s.r == 0:  # it writes to the first column of `b` even so
            given["b"] = task.reserve(problem.operands["d"])
    elif problem.family == "sytrd":  # OpenBLAS's zhetrd reads one element past its end
        given["tau"] = task.reserve(Shape(problem.dtype, (problem.s.n + 1,)))
    elif problem.family == "geev" and not problem.dtype.is_complex:
        given |= {name: task.reserve(problem.operands["a"]) for name in ("vl", "vr") if name not in problem.skipped}
    return given


def _numbers(problem: Problem) -> dict[str, int]:
    values = dict(vars(problem.s))
    if problem.family == "ormqr":
        transposed = "C" if problem.dtype.is_complex else "T"
        values |= {"side": "L" if problem.s.left else "R", "trans": transposed if problem.s.transpose else "N"}
    shapes = {**problem.operands, **problem.results}
    values |= {f"ld{name}": max(shape.dims[0], 1) for name, shape in shapes.items() if shape.rank == 2}
    return {name: ord(value) if isinstance(value, str) else int(value) for name, value in values.items()}


def _spaces(task: Task, names: list[str], numbers: Mapping[str, int]) -> dict[str, Shape]:
    problem = task.problem
    lengths = {name: length for name, length in CALLS[problem.family].spaces(problem.s).items() if name in names}
    if "work" in names and max(lengths.values(), default=0) <= MAX_INTEGER:
        lengths["work"] = max(lengths.get("work", 0), _best_work(problem, names, numbers))
    if max(lengths.values(), default=0) > MAX_INTEGER:
        raise UnsupportedError(f"{problem.function} counts in 32 bits, which is too few for its workspace", task.span)
    dtypes = {"work": problem.dtype, "rwork": problem.dtype.real, "iwork": S32}
    return {name: Shape(dtypes[name], (max(length, 1),)) for name, length in lengths.items()}


def _best_work(problem: Problem, names: list[str], numbers: Mapping[str, int]) -> int:
    """Given a length of -1, a routine does nothing but write the one that it wants to the start of `work`."""
    numbers = {**numbers, "lwork": -1, "lrwork": -1, "liwork": -1}
    cells = {name: np.array([numbers.get(name, 0), 0, 0, 0], np.int32) for name in names}
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(names))(natives.lapack_address(problem.function))
    routine(*(cells[name].ctypes.data for name in names))
    return int(np.nextafter(cells["work"].view(problem.dtype.real.numpy)[0], math.inf))  # f32 may have rounded down


def _is_finite(b: Builder, array: Pointer, count: int) -> Value:
    is_finite = b.variable(b.constant(I1, 1))
    with b.loop("i", 0, count) as i:
        is_finite.set(is_finite.get() & b.compare("olt", b.intrinsic("fabs", b.load(array, i)), math.inf))
    return is_finite.get()


def _unpack_eigenvectors(b: Builder, n: int, imaginary: Pointer, packed: Pointer, vectors: Pointer) -> None:
    """For eigenvalues that are conjugates, two columns hold the real and imaginary parts of the first one's vector."""
    with b.loop("column", 0, n) as column:
        part = b.load(imaginary, column)
        is_first, is_second = b.compare("ogt", part, 0), b.compare("olt", part, 0)
        real_column = b.select(is_second, b.intrinsic("smax", column - 1, 0), column)
        imaginary_column = b.intrinsic("smin", real_column + 1, n - 1)
        with b.loop("row", 0, n) as row:
            other, at = b.load(packed, imaginary_column * n + row), (column * n + row) * 2
            b.store(vectors, at, b.load(packed, real_column * n + row))
            b.store(vectors, at + 1, b.select(is_first, other, b.select(is_second, -other, 0)))
