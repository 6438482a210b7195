"""A non-stiff ODE with Diffrax and Equinox: the loss of a neural ODE on a batch of spirals, and its gradient."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)


def solve(network, times, start):
    term = diffrax.ODETerm(lambda t, y, args: network(y))
    controller = diffrax.PIDController(rtol=1e-6, atol=1e-8)
    saves = diffrax.SaveAt(ts=times)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), times[0], times[-1], 0.1, start, saveat=saves, stepsize_controller=controller
    ).ys


@eqx.filter_jit
@eqx.filter_value_and_grad
def loss_and_gradient(network, times, paths):
    predicted = jax.vmap(lambda path: solve(network, times, path[0]))(paths)
    return jnp.mean((predicted - paths) ** 2)


def prepare(batch=32):
    network_key, data_key = jax.random.split(jax.random.key(0))
    network = eqx.nn.MLP(2, 2, width_size=32, depth=2, activation=jnp.tanh, key=network_key)
    times = jnp.linspace(0, 10, 50)
    angles = times + jax.random.uniform(data_key, (batch, 1), maxval=2 * jnp.pi)
    paths = jnp.exp(-0.1 * times)[:, None] * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)

    def run():
        loss, gradient = loss_and_gradient(network, times, paths)
        return {"loss": loss, "gradient": gradient.layers[0].weight}

    return run


if __name__ == "__main__":
    print(prepare()())
