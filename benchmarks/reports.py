"""Programs on which JAX users have found XLA:CPU slow, slow to compile or wrong.

    python compare.py --suite reports ['speed/*']

`speed/` and `compile/` cases are timed beside XLA and must agree with it. `result/` cases carry their own
expected value, which is what the lowered HLO means under IEEE 754. A name ending in `_f64` runs with x64 on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax import lax


class Case(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    expected: Any = None
    rtol: float = 0.0
    atol: float = 0.0


Maker = Callable[[], Case]
CASES: dict[str, Maker] = {}


def group(name: str) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        CASES[f"{name}/{maker.__name__}"] = maker
        return maker

    return register


@group("speed")
def scan_grad_scalar_state() -> Case:
    """The gradient of a scan over many scalar leaves pays a dispatch for every scalar operation."""

    def surprise(rates, readings):
        def update(levels, reading):
            updated, signal = [], reading
            for level, rate in zip(levels, rates, strict=True):
                updated.append(level + rate * jnp.tanh(signal - level))
                signal = 0.5 * (updated[-1] + reading)
            return updated, sum((reading - level) ** 2 for level in updated)

        return lax.scan(update, [jnp.float32(0)] * len(rates), readings)[1].mean()

    rates = [np.asarray(rate) for rate in workloads.uniform(0.1, 0.6, 24)]
    return Case(jax.grad(surprise), (rates, workloads.normal(1000)))


@group("speed")
def kinematic_chain_f64() -> Case:
    """A robot arm's inertia matrix is hundreds of tiny kernels, so dispatch outweighs the arithmetic."""

    def inertia(angles, axes, links, masses):
        rotation, position, joints, directions = jnp.eye(3), jnp.zeros(3), [], []
        for angle, axis, link in zip(angles, axes, links, strict=True):
            joints.append(position)
            directions.append(rotation @ axis)
            spin = jnp.cross(jnp.eye(3), axis)
            rotation = rotation @ (jnp.eye(3) + jnp.sin(angle) * spin + (1 - jnp.cos(angle)) * spin @ spin)
            position = position + rotation @ link
        arms = jnp.stack([*joints[1:], position])[:, None] - jnp.stack(joints)
        jacobian = jnp.cross(jnp.stack(directions), arms) * jnp.tri(len(joints))[..., None]
        return jnp.einsum("b,bix,bjx->ij", masses, jacobian, jacobian)

    angles, axes, links = (workloads.normal(*shape, dtype=np.float64) for shape in [(16,), (16, 3), (16, 3)])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    return Case(inertia, (angles, axes, links, workloads.uniform(0.5, 2, 16, dtype=np.float64)))


@group("speed")
def random_in_scan() -> Case:
    """Splitting a key and drawing three numbers on each step of a sampler costs microseconds a step."""

    def langevin(key, start):
        def step(state, _):
            key, x = state
            key, draw = jax.random.split(key)
            x = x - 0.1 * (x + jnp.tanh(x)) + 0.4 * jax.random.normal(draw, x.shape)
            return (key, x), x

        return lax.scan(step, (key, start), length=10_000)[1]

    return Case(langevin, (workloads.integers(2**31 - 1, 2).astype(np.uint32), workloads.normal(3)))


@group("speed")
def adaptive_ode_f64() -> Case:
    """An adaptive solver on a few equations spends its time between kernels, not in them."""
    end = 40

    def solve(start, coupling):
        def slope(t, y):
            return coupling @ (y / (1 + y * y)) - y + jnp.cos(t)

        def attempt(state):
            t, h, y, saved = state
            mark = jnp.floor(t) + 1
            h = jnp.minimum(h, mark - t)
            k1 = slope(t, y)
            k2 = slope(t + h / 2, y + h / 2 * k1)
            k3 = slope(t + 3 * h / 4, y + 3 * h / 4 * k2)
            proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            k4 = slope(t + h, proposal)
            error = jnp.linalg.norm(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72) / 1e-10
            t, y = jnp.where(error <= 1, t + h, t), jnp.where(error <= 1, proposal, y)
            return t, h * jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5), y, saved.at[mark.astype(int) - 1].set(y)

        return lax.while_loop(lambda s: s[0] < end, attempt, (0.0, 1e-3, start, jnp.zeros((end, len(start)))))[3]

    return Case(solve, (workloads.normal(6, dtype=np.float64), workloads.normal(6, 6, std=0.12, dtype=np.float64)))


@group("speed")
def batched_while_update() -> Case:
    """Under vmap, a loop that writes one row selects over its whole buffer on every step, which is quadratic."""

    def smooth(rows, count):
        return lax.fori_loop(1, count, lambda i, log: log.at[i].set(0.5 * log[i - 1] + rows[i]), jnp.zeros_like(rows))

    return Case(jax.vmap(smooth), (workloads.normal(4, 1500, 16), 1200 + workloads.integers(300, 4)))


@group("speed")
def convolution_in_loop() -> Case:
    """A channels-first convolution leaves the fast path once it sits in a loop body."""

    def relax(signal, kernel):
        return lax.fori_loop(0, 4, lambda _, x: jnp.tanh(lax.conv(x, kernel, (1,), "SAME")), signal)

    return Case(relax, (workloads.normal(1, 96, 512), workloads.normal(96, 96, 3, std=0.05)))


@group("speed")
def sort_vector() -> Case:
    """Sorting calls a comparator for each pair, and falls far behind NumPy."""
    return Case(jnp.sort, (workloads.normal(300_000),))


@group("speed")
def leading_axis_sum() -> Case:
    """Summing over the first axis strides through memory."""
    return Case(lambda x: x.sum(0), (workloads.normal(192, 160, 160),))


@group("speed")
def roughness_penalty() -> Case:
    """Slices that feed a reduction are copied to memory first."""

    def roughness(v):
        steps = v[1:] - v[:-1], v[:, 1:] - v[:, :-1], v[:, :, 1:] - v[:, :, :-1]
        return sum((step * step).sum() for step in steps)

    return Case(jax.value_and_grad(roughness), (workloads.normal(144, 144, 144),))


@group("compile")
def unrolled_random_mixing() -> Case:
    """A Python loop that draws random numbers makes compile time climb with each repeat."""

    def exchange(key, hot, cold):
        for _ in range(20):
            key, draw = jax.random.split(key)
            flow = 0.1 * jax.random.uniform(draw, (len(hot), 1)) * (hot - cold)
            hot, cold = hot - flow, cold + flow
        return hot, cold

    key = workloads.integers(2**31 - 1, 2).astype(np.uint32)
    return Case(exchange, (key, workloads.normal(16, 3), workloads.normal(16, 3)))


@group("compile")
def reaction_jacobian() -> Case:
    """The Jacobian of generated scalar rate equations takes seconds to compile and microseconds to run."""
    species, reactions = 24, 48

    def change(amounts, constants):
        totals = [0.0] * species
        for r in range(reactions):
            a, b, product = r % species, (5 * r + 1) % species, (7 * r + 3 + r // species) % species
            rate = constants[r] * amounts[a] * amounts[b] / (1 + amounts[a] + amounts[product])
            totals[a] -= rate
            totals[b] -= rate
            totals[product] += rate
        return jnp.stack(totals)

    return Case(jax.jacfwd(change), (workloads.uniform(0.5, 2, species), workloads.uniform(0.5, 2, reactions)))


@group("compile")
def constant_folding() -> Case:
    """The divisor of an average pool depends on no argument, so a slow evaluator computes it while compiling."""

    def window_sums(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 5, 5), (1, 1, 1), "SAME")

    return Case(lambda x: window_sums(x) / window_sums(jnp.ones_like(x)), (workloads.normal(2, 100, 100),))


@group("result")
def max_keeps_nan() -> Case:
    """The maximum and minimum of a long row skip its NaN."""
    x = workloads.normal(6, 5000)
    x[[0, 2, 3, 5], [0, 17, 2500, 4999]] = np.nan
    return Case(lambda x: (x.max(1), x.min(1), x.max()), (x,), (x.max(1), x.min(1), x.max()))


@group("result")
def last_row_of_norms() -> Case:
    """Squared lengths of transformed points are wrong in the last row, at one row past a power of two."""
    points, cell = workloads.normal(2**15 + 1, 3), workloads.normal(3, 3)
    expected = ((points.astype(np.float64) @ cell.T) ** 2).sum(1)
    return Case(lambda p, c: jax.vmap(lambda v: jnp.square(c @ v).sum())(p), (points, cell), expected, 1e-4, 1e-5)


@group("result")
def shift_in_place() -> Case:
    """Shifting rows down in place reads rows that it has just overwritten."""

    def age(history):
        doubled = 2 * history
        return doubled.at[1:].set(doubled[:-1])[None]

    history = workloads.integers(1000, 12, 20)
    return Case(age, (history,), 2 * history[None, [0, *range(11)]])


@group("result")
def slice_of_slice_clamps() -> Case:
    """Two dynamic slices merge into one that forgets to clamp the second start."""

    def window(x, page, offset):
        return lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(x, page, 10), offset, 3)

    x = workloads.normal(40)
    return Case(window, (x, np.asarray(5, np.int32), np.asarray(20, np.int32)), x[12:15])


@group("result")
def rank_seven_product_sum() -> Case:
    """Summing a product of rank-7 arrays that have a unit dimension crashes the process."""
    a, b = workloads.normal(2, 1, 3, 2, 8, 8, 16), workloads.normal(2, 1, 3, 2, 8, 8, 16)
    return Case(lambda a, b: (a * b).sum(3), (a, b), (a.astype(np.float64) * b).sum(3), 1e-5, 1e-5)


@group("result")
def scaled_softmax() -> Case:
    """Fusing the scale into the subtraction of the maximum makes a softmax of large finite scores NaN."""
    scores = 1e12 * (1 + np.argsort(workloads.normal(8, 10)) + workloads.uniform(0, 0.5, 8, 10)).astype(np.float32)
    return Case(lambda s: jax.nn.softmax(s * 0.3), (scores,), np.eye(10)[scores.argmax(1)], 1e-6)


@group("result")
def cross_of_equal_vectors() -> Case:
    """One of two equal products is fused into the subtraction, so they no longer cancel."""
    a = workloads.normal(100, 3)
    return Case(jnp.cross, (a, a.copy()), np.zeros((100, 3)))


@group("result")
def log_of_power() -> Case:
    """Rewriting log(x**y) as y*log|x| hides NaN and overflow."""
    x, y = np.float32([-2.5, -3, 0, 1, 50, 7]), np.float32([0.5, 2, 0, np.inf, 40, 1.5])
    expected = np.array([np.nan, np.log(9), 0, 0, np.inf, 1.5 * np.log(7)])
    return Case(lambda x, y: jnp.log(x**y), (x, y), expected, 1e-5)


@group("result")
def log1p_accuracy_f64() -> Case:
    """log1p loses two digits near -0.41."""
    x = np.arange(-600_000, -200_000, 37) / 2**20  # 1 + x is exact, so log gives an independent answer
    return Case(jnp.log1p, (x,), np.log(1 + x), 2e-15)


@group("result")
def subnormals() -> Case:
    """Subnormal numbers are read and written as zero."""
    x = np.float32([2.0**-149, 2.0**-140, 3 * 2.0**-130, 2.0**-126])
    wide = x.astype(np.float64)
    expected = wide > 0, 2 * wide, np.sqrt(wide), np.log(wide)
    return Case(lambda x: (x > 0, x + x, jnp.sqrt(x), jnp.log(x)), (x,), expected, 1e-5)
