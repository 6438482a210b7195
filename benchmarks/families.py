"""More programs from the families of `workloads.py`, to check that what is fast there is fast in general.

python compare.py --suite families
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import Workload, attend, integers, layer_norm, normal, uniform

WORKLOADS: dict[str, Workload] = {}
NHWC = ("NHWC", "HWIO", "NHWC")


def group(name):
    def register(workload):
        WORKLOADS[f"{name}/{workload.__name__}"] = workload
        return workload

    return register


@group("norms")
def rms_norm_residual(n):
    def f(x, residual, gain):
        x = x + residual
        return x, x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain

    return f, (normal(8 * n, 100, 1280), normal(8 * n, 100, 1280), normal(1280))


@group("norms")
def group_norm(n):
    def f(x, gain):
        groups = x.reshape(*x.shape[:3], 8, -1)
        groups = (groups - groups.mean((1, 2, 4), keepdims=True)) / groups.std((1, 2, 4), keepdims=True)
        return jax.nn.silu(groups.reshape(x.shape) * gain)

    return f, (normal(8 * n, 32, 32, 96), normal(96))


@group("norms")
def batch_norm_grad(n):
    def loss(x, gain, upstream):
        y = (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)
        return (jax.nn.relu(y * gain[:, None, None]) * upstream).sum()

    return jax.grad(loss, (0, 1)), (normal(16 * n, 48, 28, 28), normal(48), normal(16 * n, 48, 28, 28))


@group("norms")
def column_logsumexp(n):
    return lambda x: jax.nn.logsumexp(x, 0), (normal(2000 * n, 600),)


@group("norms")
def short_softmax(n):
    return jax.nn.log_softmax, (normal(60_000 * n, 10),)


@group("likelihoods")
def gaussian_mixture_grad(n):
    def log_likelihood(means, log_scales, logits, x):
        z = (x[:, None] - means) * jnp.exp(-log_scales)
        return jax.nn.logsumexp(jax.nn.log_softmax(logits) - (z * z / 2 + log_scales).sum(-1), 1).mean()

    return jax.grad(log_likelihood, (0, 1, 2)), (
        normal(12, 6),
        normal(12, 6, std=0.2),
        normal(12),
        normal(20_000 * n, 6),
    )


@group("likelihoods")
def poisson_regression_f64(n):
    def log_likelihood(weights, offsets, x, site, counts):
        rate = x @ weights + offsets[site]
        return (counts * rate - jnp.exp(rate) - jax.scipy.special.gammaln(counts + 1)).sum()

    rows = 30_000 * n
    floats = [normal(*shape, std=0.2, dtype=np.float64) for shape in [(12,), (85,), (rows, 12)]]
    return jax.value_and_grad(log_likelihood, (0, 1)), (*floats, integers(85, rows), integers(9, rows).astype(float))


@group("likelihoods")
def rbf_kernel_matvec(n):
    def f(x, y, weights):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ weights

    return f, (normal(1500 * n, 5), normal(1200, 5), normal(1200))


@group("filters")
def kalman_filter_f64(n):
    def f(a, h, readings):
        def step(state, reading):
            mean, cov = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(6)
            gain = cov @ h / (h @ cov @ h + 0.5)
            mean = mean + gain * (reading - h @ mean)
            return (mean, cov - jnp.outer(gain, h @ cov)), mean

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), readings)[1]

    return f, tuple(normal(*shape, std=0.3, dtype=np.float64) for shape in [(6, 6), (6,), (3000 * n,)])


@group("filters")
def fir_filter(n):
    return jax.vmap(lambda x, taps: jnp.convolve(x, taps, "same"), (0, None)), (normal(8 * n, 20_000), normal(63))


@group("filters")
def exponential_average(n):
    def f(xs):
        return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jnp.full_like(xs, 0.9), xs))[1]

    return f, (normal(2048 * n, 64),)


@group("recurrences")
def lstm_grad(n):
    def loss(w, xs):
        def step(state, x):
            i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ w, 4, -1)
            cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (hidden, cell), hidden

        return (lax.scan(step, (jnp.zeros((xs.shape[1], 48)),) * 2, xs)[1] ** 2).mean()

    return jax.grad(loss), (normal(72, 192, std=0.1), normal(100, 16 * n, 24))


@group("recurrences")
def spiking_neurons(n):
    def f(weights, currents):
        def step(voltage, current):
            spikes = (voltage > 1).astype(voltage.dtype)
            return 0.9 * voltage * (1 - spikes) + current + weights @ spikes, spikes.sum()

        return lax.scan(step, jnp.zeros(200), currents)[0]

    return f, (np.round(normal(200, 200) * 4) / 256, np.round(uniform(0, 0.3, 500 * n, 200) * 64) / 64)


@group("solvers")
def conjugate_gradient_f64(n):
    def laplace(u):
        p = jnp.pad(u, 1)
        return 4.1 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    return lambda b: jax.scipy.sparse.linalg.cg(laplace, b, maxiter=40, tol=0)[0], (
        normal(200 * n, 200, dtype=np.float64),
    )


@group("solvers")
def wave_periodic(n):
    def step(_, state):
        u, v = state
        v = v + 0.1 * (sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)) - 6 * u)
        return u + 0.1 * v, v

    return lambda u: lax.fori_loop(0, 20, step, (u, jnp.zeros_like(u))), (normal(48 * n, 48, 48),)


@group("solvers")
def sinkhorn(n):
    def f(cost):
        def step(_, potentials):
            rows = -jax.nn.logsumexp(potentials[1] - cost, 1)
            return rows, -jax.nn.logsumexp(rows[:, None] - cost, 0)

        return lax.fori_loop(0, 20, step, (jnp.zeros(cost.shape[0]), jnp.zeros(cost.shape[1])))

    return f, (uniform(0, 5, 300 * n, 400),)


@group("solvers")
def batched_cholesky_solve(n):
    def f(a, b):
        return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a @ a.T + jnp.eye(5)), True), b)

    return jax.vmap(f), (normal(2000 * n, 5, 5), normal(2000 * n, 5))


@group("dynamic")
def viterbi(n):
    def f(transition, emissions):
        def forward(score, emission):
            paths = score[:, None] + transition
            return paths.max(0) + emission, paths.argmax(0)

        score, pointers = lax.scan(forward, emissions[0], emissions[1:])
        return lax.scan(lambda state, back: (back[state], state), score.argmax(), pointers, reverse=True)[1]

    return f, (normal(40, 40), normal(1500 * n, 40))


@group("dynamic")
def edit_distance(n):
    def f(a, b):
        def row(above, letter):
            def cell(left, inputs):
                best = jnp.minimum(jnp.minimum(left, inputs[0]) + 1, inputs[1] + (inputs[2] != letter))
                return best, best

            rest = lax.scan(cell, above[0] + 1, (above[1:], above[:-1], b))[1]
            return jnp.concatenate([above[:1] + 1, rest]), None

        return lax.scan(row, jnp.arange(len(b) + 1), a)[0]

    return f, (integers(4, 400 * n), integers(4, 500))


@group("dynamic")
def knapsack(n):
    def f(weights, values):
        room = jnp.arange(10_000 * n)

        def offer(best, item):
            weight, value = item
            return jnp.where(room >= weight, jnp.maximum(best, best[room - weight] + value), best), None

        return lax.scan(offer, jnp.zeros(len(room)), (weights, values))[0]

    return f, (integers(300, 200) + 1, uniform(0, 1, 200))


@group("dynamic")
def shortest_paths(n):
    def f(d):
        return lax.fori_loop(0, len(d), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), d)

    return f, (uniform(1, 10, int(200 * n**0.33), int(200 * n**0.33)),)


@group("images")
def sobel_edges(n):
    def f(image):
        grey = (image.astype(jnp.float32) @ jnp.array([0.3, 0.6, 0.1]))[:, None]
        kernel = jnp.array([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
        return jnp.linalg.norm(lax.conv(grey, jnp.stack([kernel, kernel.T])[:, None], (1, 1), "SAME"), axis=1)

    return f, (integers(256, 2 * n, 480, 640, 3).astype(np.uint8),)


@group("images")
def bilinear_warp(n):
    return lambda image, at: jax.scipy.ndimage.map_coordinates(image, list(at), 1), (
        normal(500, 500),
        uniform(0, 499, 2, 500 * n, 500),
    )


@group("images")
def separable_block_grad(n):
    def loss(depthwise, pointwise, x):
        x = lax.conv_general_dilated(x, depthwise, (2, 2), "SAME", dimension_numbers=NHWC, feature_group_count=32)
        return (jax.nn.gelu(x @ pointwise) ** 2).mean()

    return jax.grad(loss, (0, 1, 2)), (normal(3, 3, 1, 32), normal(32, 64, std=0.1), normal(4 * n, 40, 40, 32))


@group("images")
def upsampling_convolution(n):
    return lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"), (normal(4 * n, 24, 24, 48), normal(4, 4, 48, 32))


@group("images")
def morphological_opening(n):
    def f(x):
        eroded = lax.reduce_window(x, jnp.inf, lax.min, (9, 9), (1, 1), "SAME")
        return lax.reduce_window(eroded, -jnp.inf, lax.max, (9, 9), (1, 1), "SAME")

    return f, (normal(700 * n, 700),)


@group("images")
def bilateral_filter(n):
    def f(x):
        padded, total, mass = jnp.pad(x, 2, "edge"), 0, 0
        for i, j in np.ndindex(5, 5):
            other = padded[i : i + x.shape[0], j : j + x.shape[1]]
            weight = jnp.exp(-((other - x) ** 2) - ((i - 2) ** 2 + (j - 2) ** 2) / 4)
            total, mass = total + weight * other, mass + weight
        return total / mass

    return f, (normal(512 * n, 512),)


@group("images")
def box_overlaps(n):
    def f(boxes):
        low, size = boxes[:, :2], boxes[:, 2:]
        sides = jnp.minimum((low + size)[:, None], low + size) - jnp.maximum(low[:, None], low)
        common, area = jnp.maximum(sides, 0).prod(-1), size.prod(-1)
        return common / (area[:, None] + area - common)

    return f, (uniform(0.05, 1, 1000 * n, 4),)


@group("images")
def histogram(n):
    return lambda x: jnp.bincount((x * 64).astype(jnp.int32).ravel(), length=64), (uniform(0, 0.99, 700 * n, 700),)


@group("routing")
def top_two_experts(n):
    def f(x, router, experts):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
        mix = (jax.nn.one_hot(chosen, 8) * gates[..., None]).sum(1)
        return jnp.einsum("te,teo->to", mix, jax.nn.relu(jnp.einsum("td,edo->teo", x, experts)))

    return f, (normal(512 * n, 96), normal(96, 8), normal(8, 96, 96, std=0.1))


@group("routing")
def sparse_matvec(n):
    def f(values, rows, columns, x):
        return jax.ops.segment_sum(values * x[columns], rows, len(x))

    size = 20_000 * n
    return f, (normal(10 * size), np.sort(integers(size, 10 * size)), integers(size, 10 * size), normal(size))


@group("routing")
def table_lookup(n):
    return jnp.interp, (uniform(0, 1, 100_000 * n), np.sort(uniform(0, 1, 1000)), normal(1000))


@group("decoding")
def cached_decode(n):
    def f(weights, keys, values, x):
        def step(state, position):
            x, keys, values = state
            q, k, v = (layer_norm(x, 1, 0) @ weights[0]).reshape(3, 4, 64)
            keys, values = keys.at[:, position].set(k), values.at[:, position].set(v)
            scores = jnp.where(jnp.arange(256) <= position, jnp.einsum("hd,htd->ht", q, keys) / 8, -1e30)
            x = x + jnp.einsum("ht,htd->hd", jax.nn.softmax(scores), values).reshape(-1) @ weights[1]
            return (x + jax.nn.gelu(x @ weights[2]) @ weights[3], keys, values), x

        return lax.scan(step, (x, keys, values), jnp.arange(100, 100 + 20 * n))[1]

    weights = [normal(a, b, std=0.2 * a**-0.5) for a, b in [(256, 768), (256, 256), (256, 1024), (1024, 256)]]
    return f, (weights, normal(4, 256, 64), normal(4, 256, 64), normal(256))


@group("decoding")
def rotary_embedding(n):
    def f(x, angles):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
        return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)

    return f, (normal(16 * n, 512, 96), uniform(0, 6, 512, 48))


@group("decoding")
def attention_grad(n):
    return lambda q, k, v, g: jax.vjp(attend, q, k, v)[1](g), tuple(normal(12 * n, 200, 48) for _ in range(4))


@group("gradients")
def physics_informed_grad(n):
    def network(layers, x):
        for w in layers[:-1]:
            x = jnp.tanh(x @ w)
        return x @ layers[-1]

    def loss(layers, points):
        return (jax.vmap(lambda x: jnp.trace(jax.hessian(network, 1)(layers, x)))(points) ** 2).mean()

    return jax.grad(loss), ([normal(2, 32), normal(32, 32, std=0.2), normal(32, std=0.2)], normal(1000 * n, 2))


@group("gradients")
def lennard_jones_forces(n):
    def energy(position):
        d = position[:, None] - position
        squared = ((d - 10 * jnp.round(d / 10)) ** 2).sum(-1) + 0.8
        return jnp.triu(squared**-6 - squared**-3, 1).sum()

    return jax.grad(energy), (uniform(0, 10, int(500 * n**0.5), 3),)


@group("gradients")
def hessian_vector_product(n):
    def f(weights, direction, x):
        def loss(w):
            return ((jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]) @ w[2]) ** 2).mean()

        return jax.jvp(jax.grad(loss), (weights,), (direction,))[1]

    weights, direction = ([normal(*shape, std=0.1) for shape in ((64, 128), (128, 128), (128, 10))] for _ in range(2))
    return f, (weights, direction, normal(512 * n, 64))


@group("gradients")
def per_example_clipping(n):
    def f(w, x, y):
        each = jax.vmap(jax.grad(lambda w, x, y: ((jnp.tanh(x @ w) - y) ** 2).sum()), (None, 0, 0))(w, x, y)
        return (each / jnp.maximum(1, jnp.linalg.norm(each, axis=(1, 2), keepdims=True))).mean(0)

    return f, (normal(100, 50, std=0.1), normal(256 * n, 100), normal(256 * n, 50))


@group("images")
def resize(n):
    return lambda x: jax.image.resize(x, (len(x), 224, 224, 3), "linear"), (uniform(0, 1, n, 480, 640, 3),)


@group("solvers")
def admm_lasso(n):
    def f(a, b):
        factor, target = jax.scipy.linalg.cho_factor(a.T @ a + jnp.eye(a.shape[1])), a.T @ b

        def step(_, state):
            z, u = state
            x = jax.scipy.linalg.cho_solve(factor, target + z - u) + u
            z = jnp.sign(x) * jnp.maximum(jnp.abs(x) - 0.1, 0)
            return z, x - z

        return lax.fori_loop(0, 100, step, (jnp.zeros_like(target),) * 2)[0]

    return f, (normal(500 * n, 150, std=0.05), normal(500 * n))


@group("solvers")
def coordinate_descent(n):
    def f(x, y):
        def step(k, state):
            weights, residual = state
            j = k % x.shape[1]
            change = x[:, j] @ residual / (x[:, j] @ x[:, j])
            return weights.at[j].add(change), residual - change * x[:, j]

        return lax.fori_loop(0, 1000, step, (jnp.zeros(x.shape[1]), y))[0]

    return f, (normal(2000 * n, 200), normal(2000 * n))
