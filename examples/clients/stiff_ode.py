"""A stiff ODE with Diffrax: Robertson's chemical kinetics, and the gradient of the yield by the rate constants."""

import diffrax
import jax
import jax.numpy as jnp

jax.config.update("jax_enable_x64", True)


def reactions(t, y, rates):
    first, second, third = rates[0] * y[0], rates[1] * y[1] ** 2, rates[2] * y[1] * y[2]
    return jnp.stack([third - first, first - second - third, second])


@jax.jit
@jax.value_and_grad
def yield_and_gradient(log_rates, duration):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(reactions),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=duration,
        dt0=2e-4,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=jnp.exp(log_rates),
        stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
    )
    return solution.ys[-1, 2]


def prepare(duration=100.0):
    log_rates = jnp.log(jnp.array([0.04, 3e7, 1e4]))

    def run():
        value, gradient = yield_and_gradient(log_rates, duration)
        return {"yield": value, "gradient": gradient}

    return run


if __name__ == "__main__":
    print(prepare()())
