"""JAX programs to time a compiler on, in five groups.

A workload takes a scale `n` (1 suits a laptop CPU) and returns a function
and its NumPy arguments. Inputs are random: zeros hide wrong indexing and run faster than real data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Case = tuple[Callable[..., Any], tuple[Any, ...]]
Workload = Callable[[int], Case]
WORKLOADS: dict[str, Workload] = {}
rng = np.random.default_rng(0)


def group(name: str) -> Callable[[Workload], Workload]:
    def register(workload: Workload) -> Workload:
        WORKLOADS[f"{name}/{workload.__name__}"] = workload
        return workload

    return register


def normal(*shape: int, std: float = 1.0, dtype: type = np.float32) -> np.ndarray:
    return (rng.standard_normal(shape) * std).astype(dtype)


def uniform(low: float, high: float, *shape: int, dtype: type = np.float32) -> np.ndarray:
    return rng.uniform(low, high, shape).astype(dtype)


def integers(high: int, *shape: int) -> np.ndarray:
    return rng.integers(0, high, shape, dtype=np.int32)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def attend(q, k, v):
    scores = jnp.einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
    causal = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jax.nn.softmax(jnp.where(causal, scores, -1e30)) @ v


def block_weights(width):
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [normal(*s, std=s[0] ** -0.5) for s in shapes] + [normal(width) for _ in range(4)]


def transformer_block(weights, x, heads=4):
    qkv, out, up, down, g1, b1, g2, b2 = weights
    batch, length, _ = x.shape
    q, k, v = (layer_norm(x, g1, b1) @ qkv).reshape(batch, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    x = x + attend(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape) @ out
    return x + jax.nn.gelu(layer_norm(x, g2, b2) @ up) @ down


@group("fusion")
def bias_gelu(n):
    return lambda x, b: jax.nn.gelu(x + b), (normal(1024 * n, 1024), normal(1024))


@group("fusion")
def softmax(n):
    return jax.nn.softmax, (normal(1024 * n, 1000),)


@group("fusion")
def layer_norm_grad(n):
    def f(x, gain, bias, upstream):
        return jax.vjp(layer_norm, x, gain, bias)[1](upstream)

    return f, (normal(1024 * n, 768), normal(768), normal(768), normal(1024 * n, 768))


@group("fusion")
def cross_entropy_grad(n):
    return jax.value_and_grad(cross_entropy), (normal(256 * n, 8000), integers(8000, 256 * n))


@group("fusion")
def black_scholes_f64(n):
    def f(spot, strike, years):
        spread = 0.3 * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + 0.065 * years) / spread
        discounted = strike * jnp.exp(-0.02 * years)
        call = spot * jax.scipy.special.ndtr(d1) - discounted * jax.scipy.special.ndtr(d1 - spread)
        return call, call - spot + discounted

    return f, tuple(uniform(a, b, 250_000 * n, dtype=np.float64) for a, b in [(5, 30), (1, 100), (0.25, 10)])


@group("fusion")
def adam_update(n):
    def f(p, g, m, v):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        return p - 1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v

    size = 500_000 * n
    return f, (normal(size), normal(size), normal(size), uniform(0.1, 1, size))


@group("fusion")
def column_standardise(n):
    return lambda x: (x - x.mean(0)) / x.std(0), (normal(8192 * n, 200),)


@group("fusion")
def transpose_add(n):
    return lambda x, y: x.T + jnp.abs(y), (normal(1000, 1024 * n), normal(1024 * n, 1000))


@group("fusion")
def n_body_forces(n):
    def f(position, mass):
        d = position[None] - position[:, None]
        return (d * (mass * lax.rsqrt((d * d).sum(-1) + 0.01) ** 3)[..., None]).sum(1)

    bodies = int(1024 * n**0.5)
    return f, (normal(bodies, 3), uniform(0.5, 2, bodies))


@group("loops")
def lorenz_rk4_f64(n):
    def slope(s):
        return jnp.stack([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])

    def step(s, _, h=1e-3):
        k1 = slope(s)
        k2 = slope(s + h / 2 * k1)
        k3 = slope(s + h / 2 * k2)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(s + h * k3))
        return s, s

    return lambda s: lax.scan(step, s, length=5000)[1], (np.array([1.0, 1.0, 1.0]),)


@group("loops")
def gru_sequence(n):
    def f(w, u, xs):
        def step(h, x):
            (xr, xz, xc), (hr, hz, hc) = jnp.split(x @ w, 3, -1), jnp.split(h @ u, 3, -1)
            z = jax.nn.sigmoid(xz + hz)
            h = z * h + (1 - z) * jnp.tanh(xc + jax.nn.sigmoid(xr + hr) * hc)
            return h, h

        return lax.scan(step, jnp.zeros((xs.shape[1], 64), xs.dtype), xs)[1]

    return f, (normal(32, 192, std=0.15), normal(64, 192, std=0.1), normal(500, 4 * n, 32))


@group("loops")
def leapfrog_logistic(n):
    def f(x, y, q, p):
        force = jax.grad(lambda q: -jnp.logaddexp(0, -y * (x @ q)).sum() - q @ q / 2)

        def step(_, state):
            q, p = state
            q = q + 0.005 * p
            return q, p + 0.005 * force(q)

        return lax.fori_loop(0, 200, step, (q, p))

    return f, (normal(1000 * n, 25), np.sign(normal(1000 * n)), normal(25, std=0.1), normal(25))


@group("loops")
def hmm_forward(n):
    def f(transition, emissions):
        def step(alpha, emission):
            return jax.nn.logsumexp(alpha[:, None] + transition, 0) + emission, None

        return lax.scan(step, emissions[0], emissions[1:])[0]

    return f, (normal(32, 32), normal(2000, 32))


@group("loops")
def heat_stencil(n):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    return lambda u: lax.fori_loop(0, 50, step, u), (normal(512 * n, 512),)


@group("loops")
def batched_newton(n):
    def kepler(mean, eccentricity):
        def residual(e):
            return e - eccentricity * jnp.sin(e) - mean

        return lax.while_loop(
            lambda e: jnp.abs(residual(e)) > 1e-5, lambda e: e - residual(e) / (1 - eccentricity * jnp.cos(e)), mean
        )

    return jax.vmap(kepler), (uniform(0, 6, 50_000 * n), uniform(0, 0.7, 50_000 * n))


@group("indexing")
def embedding_grad(n):
    def f(table, ids, upstream):
        return jax.vjp(lambda t: t[ids], table)[1](upstream)

    return f, (normal(5000, 128), integers(5000, 8192 * n), normal(8192 * n, 128))


@group("indexing")
def message_passing(n):
    def f(x, source, target):
        return jax.ops.segment_sum(jnp.tanh(x[source] - x[target]), target, x.shape[0])

    return f, (normal(5000 * n, 32), integers(5000 * n, 50_000 * n), integers(5000 * n, 50_000 * n))


@group("indexing")
def cumulative_sum(n):
    return lambda x: jnp.cumsum(x, 1), (uniform(0, 1, 256 * n, 4096),)


@group("indexing")
def argsort_rows(n):
    return lambda x: jnp.argsort(x, 1), (normal(64 * n, 2048),)


@group("indexing")
def random_normal(n):
    return lambda key: jax.random.normal(key, (1000 * n, 1000), jnp.float32), (np.array([0, 7], np.uint32),)


@group("indexing")
def nearest_centre(n):
    return lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), (normal(10_000 * n, 16), normal(64, 16))


@group("contraction")
def matmul(n):
    size = 1024 if n == 1 else 4096
    return jnp.matmul, (normal(size, size), normal(size, size))


@group("contraction")
def batched_small_matmul(n):
    return jnp.matmul, (normal(4096 * n, 8, 8), normal(4096 * n, 8, 8))


@group("contraction")
def causal_attention(n):
    return attend, tuple(normal(8 * n, 512, 64) for _ in range(3))


@group("contraction")
def conv_relu(n):
    def f(x, w):
        return jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))

    return f, (normal(4 * n, 56, 56, 64), normal(3, 3, 64, 64, std=0.04))


@group("models")
def mlp_train_step(n):
    def loss(layers, x, labels):
        for w, b in layers[:-1]:
            x = jax.nn.gelu(x @ w + b)
        return cross_entropy(x @ layers[-1][0] + layers[-1][1], labels)

    def f(layers, x, labels):
        return jax.tree.map(lambda p, g: p - 0.1 * g, layers, jax.grad(loss)(layers, x, labels))

    layers = [(normal(a, b, std=a**-0.5), normal(b)) for a, b in [(784, 256), (256, 256), (256, 10)]]
    return f, (layers, normal(128 * n, 784), integers(10, 128 * n))


@group("models")
def transformer_forward(n):
    return transformer_block, (block_weights(256), normal(4 * n, 256, 256))


@group("models")
def transformer_grad(n):
    def loss(blocks, x):
        for weights in blocks:
            x = transformer_block(weights, x)
        return (x * x).mean()

    return jax.grad(loss), ([block_weights(128) for _ in range(2)], normal(4 * n, 128, 128))


@group("models")
def cnn_grad(n):
    def loss(weights, x, labels):
        *filters, head = weights
        for w in filters:
            x = jnp.tanh(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return cross_entropy(x.reshape(x.shape[0], -1) @ head, labels)

    weights = [normal(3, 3, 3, 16, std=0.1), normal(3, 3, 16, 32, std=0.05), normal(2048, 10, std=0.02)]
    return jax.grad(loss), (weights, normal(32 * n, 32, 32, 3), integers(10, 32 * n))
