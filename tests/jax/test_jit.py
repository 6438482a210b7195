import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlocc.errors import Error, OptionError, UnsupportedError
from hlocc.jax import leaves
from hlocc.jax.jit import jit
from hlocc.runtime import arrays

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def assert_like_jax(fn, *args, **kwargs):
    got, expected = jit(fn)(*args, **kwargs), jax.jit(fn)(*args, **kwargs)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (isinstance(x, jax.Array), jax.typeof(x)) == (isinstance(y, jax.Array), jax.typeof(y))
        assert x.dtype == jax.dtypes.float0 or (x == y).all()


def test_pytrees_and_keywords():
    def fn(pair, *, scale, unused):
        return {"sum": pair["a"] + pair["b"][0] * scale, "rest": (None, [pair["a"]])}

    assert_like_jax(fn, {"a": X, "b": [jnp.asarray(X)]}, unused=X, scale=2.0)
    assert_like_jax(lambda: None)
    assert_like_jax(lambda x: (x,), X)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("value", [1, 1.5, True, np.float64(2), np.arange(3), X.T, X.astype(jnp.bfloat16)])
def test_types_are_canonical_and_stay_weak(value, x64):
    with jax.enable_x64(x64):
        assert_like_jax(lambda x: x + x, value)
        assert_like_jax(lambda x: x + x, jnp.asarray(value))


def test_closed_over_constants():
    table, placed = np.arange(5000, dtype=np.float32), jnp.arange(5000.0)
    assert_like_jax(lambda x: x * table + placed, np.float32(2))


def test_random_keys():
    assert_like_jax(lambda key: (jax.random.split(key), jax.random.bits(key, (3,))), jax.random.key(1))


def test_gradients_of_integers():
    assert_like_jax(jax.grad(lambda n, x: n * x, (0, 1), allow_int=True), 2, 3.0)


def test_compiles_once_for_each_kind_of_arguments():
    traces = []

    @jit(static_argnums=1)
    def scale(x, factor):
        """Scales."""
        traces.append(factor)
        return x * factor

    for _ in range(2):
        assert scale(np.int32(3), 2).dtype == np.int32
        assert scale(np.int32(3), 2.0).dtype == np.float32
        np.testing.assert_array_equal(scale(X, factor=3), X * 3)
        np.testing.assert_array_equal(scale(X[0], factor=3), X[0] * 3)
    assert (len(traces), scale.__name__, scale.__doc__) == (4, "scale", "Scales.")
    with pytest.raises(ValueError, match="hashable"):
        scale(X, [1])


def test_a_change_of_x64_compiles_again():
    double = jit(lambda x: x * 2)
    assert double(1.5).dtype == np.float32
    with jax.enable_x64():
        assert double(1.5).dtype == np.float64


def test_methods_and_nested_functions():
    inner = jit(lambda x: x + 1)
    inner(X)

    class Model:
        @jit(static_argnums=0)
        def apply(self, x):
            return inner(x) * 2

    np.testing.assert_array_equal(Model().apply(X), (X + 1) * 2)


def test_donation_overwrites_numpy_arrays_and_never_jax_arrays():
    step = jit(lambda x: x + 1, donate_argnums=0)
    x = arrays.aligned_bytes(16).view(np.float32)
    x[:] = 1
    first = step(x)
    assert first.unsafe_buffer_pointer() == arrays.address(x)
    second = step(first)
    assert (first.tolist(), second.tolist()) == ([2] * 4, [3] * 4)


def model(w, x):
    return jax.lax.scan(lambda total, row: (total + jnp.sum(jnp.sin(w * row)), None), 0.0, x)[0]


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.grad,
        lambda f: jax.vmap(f, (0, None)),
        lambda f: jax.jit(jax.hessian(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: lambda w, x: jax.lax.map(jax.grad(lambda v: f(v, x)), w),
    ],
)
def test_transformations_compile_through_hlocc(transform):
    w = X[0] / 8 + 0.1
    np.testing.assert_allclose(transform(jit(model))(w, X), transform(model)(w, X), rtol=1e-5, atol=1e-5)
    text = jax.jit(transform(jit(model))).lower(w, X).as_text()
    assert "hlocc_run" in text
    assert "sine" not in text


def test_closed_over_tracers_keys_and_static_arguments_under_a_transformation():
    def fn(wrap, x):
        scaled = wrap(lambda key, n, unused: x * n * jax.random.uniform(key), static_argnums=1)
        return scaled(jax.random.key(0), 3, unused=X)

    assert jax.grad(lambda x: fn(jit, x))(2.0) == jax.grad(lambda x: fn(jax.jit, x))(2.0)


def test_frequent_brief_calls_skip_python(monkeypatch):
    step, x = jit(lambda x: x + 1), jnp.zeros(4)
    for _ in range(1000):
        x = step(x)
    monkeypatch.delattr(leaves, "kind_of")
    assert step(x).tolist() == [1001] * 4


def test_results_are_committed_if_an_argument_is():
    step = jit(lambda x: x + 1)
    assert [step(x).committed for x in (jnp.asarray(X), jax.device_put(X, jax.devices()[0]))] == [False, True]


def test_callbacks(capsys):
    def fn(x):
        jax.debug.print("{}", x, ordered=True)
        return jax.pure_callback(lambda x: np.float32(1 / float(x)), x, x)

    assert jit(fn)(np.float32(2)) == 0.5
    jax.effects_barrier()
    assert capsys.readouterr().out == "2.0\n"
    failing = jit(lambda x: jax.pure_callback(lambda _: 1 / 0, x, x))
    with pytest.raises(Error, match="ZeroDivisionError"):
        failing(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(failing)(X).block_until_ready()


def test_bad_options_and_packed_types_are_refused():
    with pytest.raises(OptionError, match="did you mean threads"):
        jit(abs, thread=2)
    with pytest.raises(UnsupportedError, match="narrower than a byte"):
        jax.jit(jit(lambda x: x.astype(jnp.int4)))(X)
