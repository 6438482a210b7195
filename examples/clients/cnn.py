"""Training with Flax and Optax: a small convolutional network learns to tell ten noisy patterns apart."""

import flax.linen as nn
import jax
import numpy as np
import optax


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for features in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), strides=(2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


network, optimiser = Network(), optax.sgd(0.01, momentum=0.9)


@jax.jit
def train_step(weights, state, images, labels):
    def loss_of(weights):
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, images), labels).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    updates, state = optimiser.update(gradient, state)
    return optax.apply_updates(weights, updates), state, loss


def prepare(steps=10, batch=32):
    random = np.random.default_rng(0)
    labels = random.integers(10, size=(steps, batch), dtype=np.int32)
    patterns = random.standard_normal((10, 28, 28, 1), np.float32)
    images = patterns[labels] + random.standard_normal((steps, batch, 28, 28, 1), np.float32)
    initial = network.init(jax.random.key(0), images[0])

    def run():
        weights, state, losses = initial, optimiser.init(initial), []
        for examples in zip(images, labels, strict=True):
            weights, state, loss = train_step(weights, state, *examples)
            losses.append(loss)
        return {"losses": np.array(losses)}

    return run


if __name__ == "__main__":
    print(prepare()())
