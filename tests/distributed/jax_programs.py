"""Runs sharded JAX programs on four devices of whichever back end JAX_PLATFORMS names, and saves the results."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_num_cpu_devices", 4)
GRID = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
BACKWARDS = Mesh(np.array(jax.devices()[::-1]), ("i",))
PAIR = Mesh(np.array(jax.devices()[2:]), ("i",))


def normal(seed, *dims):
    return np.random.default_rng(seed).standard_normal(dims, np.float32)


def placed(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def shard_map_matmul():
    @jax.jit
    @jax.shard_map(mesh=GRID, in_specs=(P("a", "b"), P("b", None)), out_specs=P("a", None))
    def matmul(x, y):
        return lax.psum(x @ y, "b")

    return matmul(normal(0, 64, 96), normal(1, 96, 40))


def pmap_collectives():
    def each(x):
        ring = [(k, (k + 1) % 4) for k in range(4)]
        return (
            lax.pmean(x, "i"),
            lax.pmax(x, "i", axis_index_groups=[[0, 2], [1, 3]]),
            lax.all_gather(x, "i"),
            lax.psum_scatter(x, "i"),
            lax.all_to_all(x, "i", 0, 1),
            lax.fori_loop(0, 3, lambda _, y: lax.ppermute(y, "i", ring) + lax.axis_index("i"), x),
        )

    return jax.pmap(each, "i")(normal(2, 4, 4, 3))


def sharded_gradient():
    def loss(w, x):
        return jnp.mean(jax.nn.softmax(jnp.tanh(x @ w)).cumsum(0) ** 2)

    step = jax.jit(jax.value_and_grad(loss), donate_argnums=0)
    return step(placed(normal(3, 10, 8), GRID, None, "b"), placed(normal(4, 12, 10), GRID, "a", "b"))


def unusual_devices():
    def function(x):
        return jnp.roll(x, 3, 0), jnp.sort(x, 0), x.T @ x, jnp.linalg.cholesky(x.T @ x)

    return [jax.jit(function)(placed(normal(5, 8, 3), mesh, "i")) for mesh in (BACKWARDS, PAIR)]


def callbacks():
    @jax.jit
    @jax.shard_map(mesh=BACKWARDS, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    def function(x):
        return lax.psum(jax.pure_callback(np.cumsum, jax.ShapeDtypeStruct(x.shape, x.dtype), x), "i") + x

    return function(normal(6, 12))


def after_mishaps():
    """One device fails, or loops until Ctrl-C, while the others wait for it."""

    def act(order):
        if order == 1:
            raise ValueError("out of cheese")
        if order == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return np.int32(order)

    def each(order):
        order = jax.pure_callback(act, jax.ShapeDtypeStruct((), np.int32), order)
        return lax.psum(lax.while_loop(lambda n: n > 0, lambda n: n | 1, order) + 1, "i")

    function = jax.pmap(each, "i")
    with pytest.raises(Exception, match="out of cheese"):
        function(np.array([0, 0, 1, 0]))
    with pytest.raises(KeyboardInterrupt):
        function(np.array([0, 2, 0, 0])).block_until_ready()
    return function(np.zeros(4, int))


def parallel_chains():
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS

    def model(observed):
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        scale = numpyro.sample("scale", distributions.HalfNormal(3))
        numpyro.sample("observed", distributions.Normal(mean, scale), obs=observed)

    # Adapting the step size amplifies rounding until chains part. With it fixed, every draw can be compared.
    kernel = NUTS(model, step_size=0.1, adapt_step_size=False, adapt_mass_matrix=False)
    chains = MCMC(kernel, num_warmup=20, num_samples=50, num_chains=4, chain_method="parallel", progress_bar=False)
    chains.run(jax.random.key(0), 1 + 2 * normal(7, 40))
    assert chains.chain_method == "parallel"
    return chains.get_samples(group_by_chain=True)


if __name__ == "__main__":
    path, *names = sys.argv[1:]
    saved = {"kind": jax.devices()[0].device_kind}
    for name in names:
        for number, x in enumerate(jax.tree.leaves(globals()[name]())):
            saved[f"{name} {number}"] = x
            saved[f"{name} {number} shards"] = str([(s.device.id, s.index, s.data.shape) for s in x.addressable_shards])
    np.savez(path, **saved)
