"""NUTS with NumPyro: a logistic regression with an intercept for each group."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

numpyro.enable_x64()

ROWS, FEATURES, GROUPS = 500, 8, 12


def model(features, groups, outcomes):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    offsets = numpyro.sample("offsets", dist.Normal().expand([GROUPS]))
    weights = numpyro.sample("weights", dist.Normal().expand([FEATURES]))
    numpyro.sample("outcomes", dist.Bernoulli(logits=features @ weights + spread * offsets[groups]), obs=outcomes)


def prepare(draws=2000):
    random = np.random.default_rng(0)
    features, groups = random.normal(size=(ROWS, FEATURES)), random.integers(GROUPS, size=ROWS)
    logits = features @ random.normal(size=FEATURES) + random.normal(size=GROUPS)[groups]
    outcomes = (random.logistic(size=ROWS) < logits).astype(int)

    @jax.jit  # or else NumPyro compiles its loop again for each run
    def sample(key, *data):
        sampler = MCMC(NUTS(model), num_warmup=draws // 4, num_samples=draws, progress_bar=False)
        sampler.run(key, *data)
        weights = sampler.get_samples()["weights"]
        return {"mean": weights.mean(axis=0), "deviation": weights.std(axis=0)}

    return lambda: sample(jax.random.key(0), features, groups, outcomes)


if __name__ == "__main__":
    print(prepare()())
