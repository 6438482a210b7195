"""Training with Flax and Optax: a small causal transformer learns to continue arithmetic progressions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 256, 64, 128, 4, 2


class Network(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        for _ in range(LAYERS):
            x += nn.MultiHeadAttention(HEADS)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


network, optimiser = Network(), optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


@jax.jit
def train_step(weights, state, text):
    def loss_of(weights):
        logits = network.apply(weights, text[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    updates, state = optimiser.update(gradient, state, weights)
    return optax.apply_updates(weights, updates), state, loss


def prepare(steps=10, batch=16):
    starts, strides = np.random.default_rng(0).integers(VOCABULARY, size=(2, steps, batch, 1))
    texts = ((starts + strides % 4 * np.arange(LENGTH + 1)) % VOCABULARY).astype(np.int32)
    initial = network.init(jax.random.key(0), texts[0, :, :-1])

    def run():
        weights, state, losses = initial, optimiser.init(initial), []
        for text in texts:
            weights, state, loss = train_step(weights, state, text)
            losses.append(loss)
        return {"losses": np.array(losses)}

    return run


if __name__ == "__main__":
    print(prepare()())
