"""LAPACK custom calls: compiled code and the evaluator against stock JAX, which calls its own handlers."""

import ctypes
import itertools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import linalg

import hlocc
from hlocc.hlo.dtypes import F32
from hlocc.hlo.lapack import TARGETS, variant
from hlocc.runtime import cache

DTYPES = ["float32", "float64", "complex64", "complex128"]
PREFIXES = dict(zip(DTYPES, "sdcz", strict=True))


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def random(dtype, *dims):
    rng = np.random.default_rng([7, *dims])
    x = rng.standard_normal(dims) + (1j * rng.standard_normal(dims) if "complex" in dtype else 0)
    return np.asarray(x, dtype)


def positive(a):
    return (a @ a.conj().mT / a.shape[-1] + np.eye(a.shape[-2])).astype(a.dtype)


def lowered(function, *arguments):
    """The HLO, and what XLA makes of it."""
    module = jax.jit(lambda *xs: jax.tree.leaves(function(*xs)), keep_unused=True).lower(*arguments)
    stock = module.compile({"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False})
    return module.compiler_ir("hlo").as_hlo_text(print_large_constants=True), list(map(np.asarray, stock(*arguments)))


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def check(function, *arguments):
    (text, expected), before = lowered(function, *arguments), [x.copy() for x in arguments]
    assert "custom-call" in text
    compiled = hlocc.compile(text, cache=False)
    for results in (compiled(*arguments), hlocc.evaluate(text, *arguments)):
        for actual, wanted in zip(as_list(results), expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind in "fc":
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=500 * np.finfo(wanted.dtype).eps * scale)
            else:
                np.testing.assert_array_equal(actual, wanted)
    for argument, old in zip(arguments, before, strict=True):
        np.testing.assert_array_equal(argument, old)


def raw(name, results, *operands, **flags):
    """A call with all its results, `info` among them, and without aliases. Results are dimensions and a type."""
    rank = max(x.ndim for x in operands)
    shapes = [jax.ShapeDtypeStruct(*result) for result in results]

    def layout(x):
        return (*range(rank - 2), rank - 1, rank - 2) if len(x.shape) == rank else None

    target = f"lapack_{PREFIXES[operands[0].dtype.name]}{name}_ffi"
    jax._src.lib.lapack.prepare_lapack_call(name, operands[0].dtype)
    call = jax.ffi.ffi_call(
        target, shapes, input_layouts=list(map(layout, operands)), output_layouts=list(map(layout, shapes))
    )
    return call(*operands, **{key: np.uint8(ord(x)) if isinstance(x, str) else x for key, x in flags.items()})


# One matrix, lanes with a ragged end, and sizes that the library takes.
@pytest.mark.parametrize(
    ("dtype", "batch", "m", "n"),
    [
        ("float32", (), 3, 5),
        ("float32", (3, 7), 7, 4),
        ("float32", (), 40, 21),
        ("float64", (700,), 6, 6),
        ("float64", (2,), 23, 30),
        ("complex64", (19,), 4, 5),
        ("complex64", (), 20, 20),
        ("complex128", (3,), 3, 1),
        ("complex128", (2,), 25, 18),
    ],
)
def test_factorisations(dtype, batch, m, n):
    def function(a, square):
        qr = jax._src.lax.linalg.geqrf(a)
        return linalg.cholesky(square), linalg.lu(a), qr, linalg.qr(a), linalg.qr(a, pivoting=True, full_matrices=False)

    a = random(dtype, *batch, m, n)
    check(function, a, positive(a))


@pytest.mark.parametrize(
    ("dtype", "batch", "k", "sides"),
    [
        ("complex64", (5,), 3, 4),
        ("complex128", (), 12, 4),
        ("float32", (), 2, 4),
        ("complex64", (2,), 30, 1),
        ("float64", (), 30, 1),
    ],
)
def test_every_triangular_solve(dtype, batch, k, sides):
    def function(a, b):
        for left, lower, (transpose, conjugate) in itertools.product((0, 1), (0, 1), ((0, 0), (1, 0), (1, 1))):
            flags = {"left_side": left, "lower": lower, "transpose_a": transpose, "conjugate_a": conjugate}
            flags["unit_diagonal"] = left ^ lower ^ conjugate
            yield linalg.triangular_solve(a, b if left else b.mT, **{name: bool(x) for name, x in flags.items()})

    a = (random(dtype, *batch, k, k) / k + 2 * np.eye(k)).astype(dtype)
    check(lambda a, b: list(function(a, b)), a, random(dtype, *batch, k, sides))


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigenproblems_and_reductions(dtype):
    def function(a):
        return (
            [linalg.eigh(a, lower=lower, symmetrize_input=False) for lower in (True, False)],
            [linalg.tridiagonal(a, lower=lower) for lower in (True, False)],
            linalg.hessenberg(a),
            [linalg.schur(a, compute_schur_vectors=wanted) for wanted in (True, False)],
            [linalg.eig(a, compute_left_eigenvectors=x, compute_right_eigenvectors=x) for x in (True, False)],
        )

    check(function, random(dtype, 9, 5, 5))


@pytest.mark.parametrize(("dtype", "m", "n"), list(zip(DTYPES, (3, 9, 12, 4), (8, 4, 3, 4), strict=True)))
def test_singular_values(dtype, m, n):
    def function(a):
        return [
            linalg.svd(a, full_matrices=full, compute_uv=vectors, algorithm=algorithm)
            for full, vectors in ((True, True), (False, True), (True, False))
            for algorithm in (None, linalg.SvdAlgorithm.QR)
        ]

    check(function, random(dtype, 2, m, n))


@pytest.mark.parametrize("dtype", DTYPES)
def test_reflectors(dtype):
    def function(a, c, marked):
        factors, tau = jax._src.lax.linalg.geqrf(a)
        products = [
            linalg.ormqr(factors, tau[:, :3], c if left else c.mT, left=left, transpose=transpose)
            for left, transpose in itertools.product((True, False), repeat=2)
        ]
        return products, linalg.householder_product(factors, tau[:, :2]), jax._src.lax.linalg.geqp3(a, marked)

    check(function, random(dtype, 2, 6, 4), random(dtype, 2, 6, 3), np.int32([[0, 0, 9, 0], [0, 1, 0, -1]]))


@pytest.mark.parametrize(
    ("dtype", "batch", "n", "columns"),
    [
        ("float32", 19, 6, 2),
        ("float64", 1, 1, 3),
        ("float64", 1, 1100, 1),
        ("complex64", 3, 2, 1),
        ("complex128", 1, 9, 70),
        ("float32", 1, 40, 21),
        ("float64", 3, 1, 8),
    ],
)
def test_tridiagonal_solves(dtype, batch, n, columns):
    def function(*operands):
        results = [*((x.shape, dtype) for x in operands), ((batch,), "int32")]
        return raw("gtsv", results, *operands), linalg.tridiagonal_solve(*operands, perturb_singular=True)

    dl, d, du = random(dtype, 3, batch, n)
    check(function, dl, d + 4 * (n > 100), du, random(dtype, batch, n, columns))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_singular_tridiagonal_systems(dtype):
    def function(*operands):
        info = raw("gtsv", [*((x.shape, dtype) for x in operands), ((2,), "int32")], *operands)[-1]
        return info, [linalg.tridiagonal_solve(*operands, perturb_singular=x) for x in (False, True)]

    bands = np.array([[[0, 1, 1], [0, 0, 0]], [[1, 2, 1], [2, 0, 1]], [[1, 1, 0], [0, 0, 0]]], dtype)
    check(function, *bands, random(dtype, 2, 3, 2))


def test_eigenvectors_by_inverse_iteration():
    d, e = random("float64", 6), random("float64", 5)
    values, vectors = hlocc.jit(lambda d, e: jax.scipy.linalg.eigh_tridiagonal(d, e, key=jax.random.key(0)))(d, e)
    matrix = np.diag(d) + np.diag(e, 1) + np.diag(e, -1)
    np.testing.assert_allclose(matrix @ vectors, np.asarray(vectors) * np.asarray(values), atol=1e-12)


@pytest.mark.parametrize(("dtype", "n"), [("float32", 4), ("complex128", 4), ("float64", 40)])
def test_info_codes(dtype, n):
    def function(a):
        same, info = (a.shape, dtype), ((3,), "int32")
        codes = [raw("potrf", [same, info], a, uplo=uplo)[-1] for uplo in "LU"]
        upper = raw("potrf", [same, info], a, uplo="U")[0][0]
        return codes, upper, raw("getrf", [same, ((3, n), "int32"), info], a), linalg.cholesky(a)

    a = positive(random(dtype, 3, n, n))
    a[1, 2, 2] = -5
    a[2, :, 1] = a[2, 1] = 0
    check(function, a)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_scales_and_finished_columns(dtype, scale):
    a = random(dtype, 4, 4, 3) * scale
    a[1], a[2, :, 1], a[3] = np.triu(a[1]), 0, 0
    check(lambda a: (linalg.qr(a), linalg.lu(a)), a)


def test_a_hessenberg_reduction_of_no_rows():
    results = [((5, 5), "float32"), ((4,), "float32"), ((), "int32")]
    a = random("float32", 5, 5)
    text, _ = lowered(lambda a: raw("gehrd", results, a, low=np.int32(1), high=np.int32(5)), a)
    same, tau, info = hlocc.compile(text.replace("high = 5", "high = 1"))(a)
    assert (same == a).all() and not tau.any() and info == 0


def test_large_eigenproblems_keep_the_order_of_their_values():
    check(lambda a: (jnp.linalg.eigvals(a), linalg.schur(a, compute_schur_vectors=False)), random("float64", 140, 140))


def test_single_elements():
    def function(a):
        routines = linalg.lu, linalg.qr, linalg.cholesky, linalg.eigh, linalg.eig, linalg.schur, linalg.svd
        return [routine(a) for routine in (*routines, linalg.hessenberg, linalg.tridiagonal)]

    check(function, abs(random("float32", 2, 1, 1)))


@pytest.mark.parametrize(("dtype", "n"), [("float32", 3), ("float64", 30), ("complex64", 30)])
def test_infinities_and_nans_spoil_their_own_matrix_only(dtype, n, capfd):
    def function(a):
        checked = linalg.svd(a), linalg.svd(a, algorithm=linalg.SvdAlgorithm.QR), linalg.eig(a)
        return checked, linalg.eigh(a), linalg.schur(a), linalg.qr(a), linalg.lu(a)[0], linalg.cholesky(a)

    a = positive(random(dtype, 4, n, n))
    text, clean = lowered(function, a)
    a[1, 0, 0], a[2, -1, 0], a[3] = np.inf, np.nan, np.nan
    for results in (hlocc.compile(text)(a), hlocc.evaluate(text, a)):
        assert all(np.isnan(x[1:]).all() for x in results[:9])
        for actual, wanted in zip(results, clean, strict=True):
            assert np.isnan(actual[3]).any()
            np.testing.assert_allclose(abs(actual[0]), abs(wanted[0]), atol=1e-3)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr() == ("", "")


def test_unwanted_singular_vectors_take_no_memory():
    a = random("float64", 1_000_000, 2)  # U would be 8 TB
    values = hlocc.jit(lambda a: jnp.linalg.svd(a, compute_uv=False))(a)
    np.testing.assert_allclose(values, np.linalg.svd(a, compute_uv=False))


def test_solves_in_a_loop_and_their_gradient():
    def loss(a, b):
        last = jax.lax.fori_loop(0, 12, lambda _, x: jnp.linalg.solve(a, x) + b, b)
        return last.sum() + jnp.linalg.slogdet(a)[1] + jax.scipy.linalg.cho_solve((linalg.cholesky(a), True), b).sum()

    check(jax.value_and_grad(loss), positive(random("float64", 5, 5)), random("float64", 5))


def test_threads_do_not_change_the_bits():
    a = positive(random("float32", 1001, 7, 7))
    text, _ = lowered(lambda a: (linalg.cholesky(a), linalg.eigh(a)), a)
    for one, many in zip(*(hlocc.compile(text, threads=threads)(a) for threads in (1, 3)), strict=True):
        np.testing.assert_array_equal(one, many)


def test_every_handler_of_jaxlib_is_a_target():
    assert {name for name, *_ in jax._src.lib.lapack.registrations()["cpu"]} == set(TARGETS)


def call(target, operands, result, rest=""):
    lines = [f"p{k} = {shape} parameter({k})" for k, shape in enumerate(operands)]
    names = ", ".join(f"p{k}" for k in range(len(operands)))
    lines.append(f'ROOT c = {result} custom-call({names}), custom_call_target="{target}"{rest}')
    return "HloModule m\nENTRY e {\n" + "\n".join(lines) + "\n}"


A, LOWER = "f32[3,3]{0,1}", ", backend_config={uplo = 76 : ui8}"
HUGE, SOLVE = "f32[40000,40000]{0,1}", ", backend_config={diag = 78, side = 76, trans_x = 78, uplo = 76}"


@pytest.mark.parametrize(
    ("name", "operands", "result", "rest", "message"),
    [
        ("spotrf", [], f"({A}, s32[])", LOWER, r"has 1 operand \(a\), not 0"),
        ("spotrf", [A], A, LOWER, r"has 2 results \(a, info\), not 1"),
        ("dpotrf", [A], f"({A}, s32[])", LOWER, r"operand a to be f64\[n,n\]"),
        ("spotrf", ["f32[3]"], "(f32[3], s32[])", LOWER, r"operand a to be f32\[n,n\]"),
        ("spotrf", ["f32[3,4]{0,1}"], f"({A}, s32[])", LOWER, "with n = 3"),
        ("spotrf", [f"({A})"], f"({A}, s32[])", LOWER, "operand a"),
        ("spotrf", ["f32[<=3,3]{0,1}"], f"({A}, s32[])", LOWER, "operand a"),
        ("spotrf", [A], f"({A}, s32[2])", LOWER, r"result info to be s32\[\]"),
        ("spotrf", ["f32[3,3]"], f"({A}, s32[])", LOWER, r"layout \{0,1\}"),
        ("spotrf", [A], f"({A}, s32[])", "", r"uplo in its backend_config to be 76 \(L\) or 85 \(U\)"),
        ("spotrf", [A], f"({A}, s32[])", ", backend_config={uplo = 760 : ui8}", "uplo"),
        ("sgetrf", [A], f"({A}, s32[2], s32[])", "", "ipiv .* with k = 3"),
        ("sorgqr", [A, "f32[4]"], A, "", "k <= n <= m"),
        ("strsm", [A, "f32[2,3]{0,1}"], "f32[2,3]{0,1}", SOLVE, "k = m on the left"),
        ("strsm", [A, A], A, SOLVE + ", output_to_operand_aliasing={{}: (0, {})}", "result b over its operand a"),
        ("sgehrd", [A], f"({A}, f32[2], s32[])", ", backend_config={low = 1, high = 4}", "high <= n"),
        ("sgeqrf", ["f32[3000000000,1]"], "(f32[3000000000,1], f32[1])", "", "32 bits"),
        ("ssyevd", [HUGE], f"({HUGE}, f32[40000], s32[])", ", backend_config={mode = 86, uplo = 76}", "32 bits"),
        ("spotrff", [A], f"({A}, s32[])", LOWER, "did you mean lapack_spotrf_ffi"),
    ],
)
def test_malformed_calls(name, operands, result, rest, message):
    with pytest.raises(hlocc.Error, match=message) as caught:
        hlocc.compile(call(f"lapack_{name}_ffi", operands, result, rest))
    assert caught.value.at.line == 3 + len(operands)


@pytest.mark.parametrize("target", [name for name in TARGETS if not name.startswith(("lapack_d", "lapack_c"))])
def test_empty_arrays(target, capfd):
    """JAX leaves out calls on empty arrays, but other producers may not."""
    routine, dtype = TARGETS[target]
    dtype = dtype or F32
    flags = {name: {bool: "true", int: 1}.get(kind) or ord(kind[0]) for name, kind in routine.flags.items()}
    types = {"T": dtype, "R": dtype.real, "C": f"c{2 * dtype.real.bits}", "I": "s32"}
    for batch, m, n, r in (0, 2, 2, 2), (2, 0, 0, 2), (2, 3, 0, 2), (2, 0, 3, 0):
        sizes = {"m": max(m, n) if "gqr" in target else m, "n": n, "r": r, "p": m, "q": n, "k": min(m, n)}
        sizes["k"] = m if "trsm" in target else max(n - 1, 0) if "rd_" in target else sizes["k"]

        def shapes(text, batch=batch, sizes=sizes):
            for kind, names in re.findall(r":(\w)\[(.*?)\]", variant(text, dtype)):
                dims = [batch, *(sizes[name] for name in names.split(",") if name)]
                yield f"{types[kind]}{dims}" + "{1,2,0}" * (len(dims) == 3)

        if batch and all(" 0" not in shape for shape in shapes(routine.operands)):
            continue
        config = ", ".join(f"{name} = {value}" for name, value in (flags | {"high": n}).items())
        result = f"({', '.join(shapes(routine.results))})"
        text = call(target, list(shapes(routine.operands)), result, f", backend_config={{{config}}}")
        executable = hlocc.compile(text, cache=False)
        arguments = [random(s.dtype.numpy.name, *s.dims) for s in executable.signature.parameters]
        for actual, wanted in zip(executable(*arguments), hlocc.evaluate(text, *arguments), strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4)
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr() == ("", "")


def test_a_cached_program_finds_the_library_in_a_new_process():
    text = call("lapack_ssyevd_ffi", [A], f"({A}, f32[3], s32[])", ", backend_config={mode = 78, uplo = 76}")
    hlocc.compile(text)
    script = f"""
import numpy, hlocc, hlocc.compiler
del hlocc.compiler.Compilation.image
hlocc.compiler.cache._compiler_version = lambda: {cache._compiler_version()!r}  # even if a source was edited since
print(hlocc.compile({text!r})(numpy.diag(numpy.float32([3, 1, 2])))[1])"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1. 2. 3.]\n"
