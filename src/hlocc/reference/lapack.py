"""What the LAPACK custom calls mean, by SciPy's Python wrappers. Pivots and signs depend on the type, so it is kept.

Each meaning takes the problem and one member of the batch, which it may overwrite, and gives the results in order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.hlo import lapack
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.hlo.lapack import Problem
from hlocc.reference.custom_calls import custom_call
from hlocc.reference.values import Value, nest

Results = Sequence[Any]
NOT_FINITE = -4

_MEANINGS: dict[str, Callable[..., Results]] = {}


def _routine(function: Callable[..., Results]) -> Callable[..., Results]:
    _MEANINGS[function.__name__] = function
    return function


@custom_call(*lapack.TARGETS)
def call_lapack(op: Instruction, *operands: Array) -> Value:
    problem = lapack.problem_of(op)
    assert problem
    results = {name: np.zeros(problem.batch + s.dims, s.dtype.numpy) for name, s in problem.results.items()}
    for member in np.ndindex(problem.batch):
        arrays = {name: np.array(x[member], order="F") for name, x in zip(problem.operands, operands, strict=True)}
        for name, value in _solved(problem, arrays).items():
            if name in results and name not in problem.skipped:
                results[name][member] = value
    return nest(op.shape, results.values())


def _solved(problem: Problem, arrays: dict[str, Array]) -> dict[str, Any]:
    if not next(iter(arrays.values())).size and problem.family != "geqp3":
        return arrays
    if problem.family in ("gesdd", "gesvd", "geev") and not np.isfinite(arrays["a"]).all():
        nans = {name: complex("nan+nanj") if s.dtype.is_complex else np.nan for name, s in problem.results.items()}
        return nans | arrays | {"info": NOT_FINITE}
    return dict(zip(problem.results, _MEANINGS[problem.family](problem, *arrays.values()), strict=True))


def _wrapper(p: Problem, name: str | None = None) -> Callable[..., Any]:
    from scipy.linalg import blas, lapack  # slow to load, and most programs never need it

    name = p.function[0] + name if name else p.function
    wrapper: Callable[..., Any] = getattr(blas if p.family == "trsm" else lapack, name)
    return wrapper


@_routine
def potrf(p: Problem, a: Array) -> Results:
    return tuple(_wrapper(p)(a, lower=p.s.uplo == "L", clean=False))


@_routine
def getrf(p: Problem, a: Array) -> Results:
    factors, pivots, info = _wrapper(p)(a)
    return factors, pivots + 1, info


@_routine
def geqrf(p: Problem, a: Array) -> Results:
    return tuple(_wrapper(p)(a)[:2])


@_routine
def geqp3(p: Problem, a: Array, jpvt: Array) -> Results:
    """Columns marked in `jpvt` are moved to the front and factored as they stand. The others are pivoted."""
    order, marked = np.arange(p.s.n), np.flatnonzero(jpvt)
    for place, column in enumerate(marked):
        order[place], order[column] = order[column], order[place]
    a, tau, fixed = a[:, order], np.zeros(p.s.k, a.dtype), min(len(marked), p.s.k)
    if fixed:
        a[:, :fixed], tau[:fixed] = _wrapper(p, "geqrf")(a[:, :fixed])[:2]
        a[:, fixed:] = _reflected(a, tau[:fixed], a[:, fixed:], is_adjoint=True)
    if fixed < p.s.k:
        a[fixed:, fixed:], chosen, tau[fixed:] = _wrapper(p)(a[fixed:, fixed:])[:3]
        a[:fixed, fixed:], order[fixed:] = a[:fixed, fixed + chosen - 1], order[fixed + chosen - 1]
    return a, order + 1, tau


def _reflected(a: Array, tau: Array, c: Array, is_adjoint: bool = False) -> Array:
    """Q c or Q* c, where Q is the product of the reflectors that `geqrf` left in `a` and `tau`."""
    c = c.copy()
    for j in range(len(tau)) if is_adjoint else reversed(range(len(tau))):
        v = np.concatenate([[1], a[j + 1 :, j]])
        c[j:] -= np.outer(v, (tau[j].conj() if is_adjoint else tau[j]) * (v.conj() @ c[j:]))
    return c


@_routine
def orgqr(p: Problem, a: Array, tau: Array) -> Results:
    return [_reflected(a, tau, np.eye(p.s.m, p.s.n, dtype=a.dtype))]


@_routine
def ormqr(p: Problem, a: Array, tau: Array, c: Array) -> Results:
    if p.s.left:
        return [_reflected(a, tau, c, p.s.transpose)]
    return [_reflected(a, tau, c.conj().T, not p.s.transpose).conj().T]


@_routine
def trsm(p: Problem, a: Array, b: Array) -> Results:
    flags = {"side": p.s.side == "R", "lower": p.s.uplo == "L", "diag": p.s.diag == "U"}
    return [_wrapper(p)(1, a, b, trans_a="NTC".index(p.s.trans_x), **flags) if b.size else b]


@_routine
def gtsv(p: Problem, dl: Array, d: Array, du: Array, b: Array) -> Results:
    if p.s.n == 1:  # the wrapper takes no empty bands
        return dl, d, du, b / d, d[0] == 0
    padded = np.pad(b, [(0, 0), (0, 1)])  # nor an empty `b`
    dl[1:], d, du[:-1], x, info = _wrapper(p)(dl[1:], d, du[:-1], padded)
    return dl, d, du, x[:, :-1], info


@_routine
def perturbed_gtsv(p: Problem, dl: Array, d: Array, du: Array, b: Array) -> Results:
    """Elimination with scaled pivoting, where a pivot that would overflow a quotient is moved off zero."""
    n, limits = p.s.n, np.finfo(d.dtype)
    du[-1] = 0
    rows = np.stack([dl, d, du], axis=1)  # each from its first entry that is not yet eliminated
    rows[0] = d[0], du[0], 0
    scales = abs(rows).sum(axis=1)
    for i in range(n - 1):
        upper, lower = abs(rows[i : i + 2, 0]) / scales[i : i + 2]
        if swaps := rows[i + 1, 0] != 0 and not lower <= upper:
            rows[[i, i + 1]], b[[i, i + 1]] = rows[[i + 1, i]], b[[i + 1, i]]
        factor = rows[i + 1, 0] / (rows[i, 0] or 1)
        rows[i + 1] = *(rows[i + 1, 1:] - factor * rows[i, 1:]), 0
        b[i + 1] -= factor * b[i]
        if swaps:
            scales[i + 1] = abs(rows[i + 1]).sum()
    least = max(limits.tiny, limits.eps * abs(rows).max())
    for i in reversed(range(n)):
        b[i] -= rows[i, 1 : n - i] @ b[i + 1 : i + 3]
        pivot, nudge = rows[i, 0], np.copysign(least, rows[i, 0].real)
        while abs(pivot) < 1 and (pivot == 0 or abs(b[i]).max(initial=0) * limits.tiny > abs(pivot)):
            pivot, nudge = pivot + nudge, 2 * nudge
        b[i] /= pivot
    return [b]


@_routine
def syevd(p: Problem, a: Array) -> Results:
    values, vectors, info = _wrapper(p)(a, compute_v=p.s.mode == "V", lower=p.s.uplo == "L")
    return vectors, values, info


@_routine
def sytrd(p: Problem, a: Array) -> Results:
    return tuple(_wrapper(p)(a, lower=p.s.uplo == "L"))


@_routine
def gehrd(p: Problem, a: Array) -> Results:
    return tuple(_wrapper(p)(a, lo=p.s.low - 1, hi=p.s.high - 1))


@_routine
def gesdd(p: Problem, a: Array) -> Results:
    u, values, vt, info = _wrapper(p)(a, compute_uv=p.s.mode != "N", full_matrices=p.s.mode == "A", overwrite_a=True)
    return a, values, u, vt, info


_MEANINGS["gesvd"] = gesdd


@_routine
def geev(p: Problem, a: Array) -> Results:
    wanted = {"compute_vl": p.s.compute_left == "V", "compute_vr": p.s.compute_right == "V"}
    work, _ = _wrapper(p, "geev_lwork")(p.s.n, **wanted)  # its length sways the order of the eigenvalues
    *values, left, right, info = _wrapper(p)(a, lwork=int(work.real), **wanted)
    if not p.dtype.is_complex:
        left, right = _unpacked(left, values[1]), _unpacked(right, values[1])
    return *values, left, right, info


def _unpacked(packed: Array, imaginary: Array) -> Array:
    """For eigenvalues that are conjugates, two columns hold the real and imaginary parts of the first one's vector."""
    vectors, firsts = packed + 0j, np.flatnonzero(imaginary[:-1] > 0)
    vectors[:, firsts] += 1j * packed[:, firsts + 1]
    vectors[:, firsts + 1] = vectors[:, firsts].conj()
    return vectors


@_routine
def gees(p: Problem, a: Array) -> Results:
    schur = functools.partial(_wrapper(p), lambda *_: False, a, compute_v=p.s.mode == "V")
    *_, work, _ = schur(lwork=-1)
    form, selected, *values, vectors, _, info = schur(lwork=int(work[0].real))
    return form, vectors, *values, selected, info
