"""Greedy decoding with DistilGPT2, in plain JAX with a cache of keys and values. It downloads 350 MB of weights."""

from functools import partial

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL, LAYERS, HEADS, HEAD_WIDTH = "distilbert/distilgpt2", 6, 12, 64


def dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attend(projected, cache, start):
    """Add the new keys and values to the cache at `start`, and let each query see those up to its own."""
    queries, *new = projected.reshape(-1, 3, HEADS, HEAD_WIDTH).transpose(1, 2, 0, 3)
    keys, values = (jax.lax.dynamic_update_slice_in_dim(*pair, start, axis=1) for pair in zip(cache, new, strict=True))
    is_visible = jnp.arange(keys.shape[1]) <= start + jnp.arange(len(projected))[:, None]
    shares = jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", queries, keys) / HEAD_WIDTH**0.5, where=is_visible)
    return jnp.einsum("hqk,hkd->qhd", shares, values).reshape(len(projected), -1), (keys, values)


def next_token(weights, tokens, caches, start):
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][start + jnp.arange(len(tokens))]
    new_caches = []
    for layer, cache in enumerate(caches):
        projected = dense(weights, f"h.{layer}.attn.c_attn", layer_norm(weights, f"h.{layer}.ln_1", x))
        attended, cache = attend(projected, cache, start)
        x += dense(weights, f"h.{layer}.attn.c_proj", attended)
        hidden = jax.nn.gelu(dense(weights, f"h.{layer}.mlp.c_fc", layer_norm(weights, f"h.{layer}.ln_2", x)))
        x += dense(weights, f"h.{layer}.mlp.c_proj", hidden)
        new_caches.append(cache)
    return jnp.argmax(weights["wte.weight"] @ layer_norm(weights, "ln_f", x[-1])), new_caches


@partial(jax.jit, static_argnames="count")
def generate(weights, prompt, count):
    def step(state, position):
        token, caches = next_token(weights, state[0][None], state[1], position)
        return (token, caches), token

    empty = jnp.zeros((HEADS, len(prompt) + count, HEAD_WIDTH))
    first, caches = next_token(weights, prompt, [(empty, empty)] * LAYERS, 0)
    _, rest = jax.lax.scan(step, (first, caches), len(prompt) + jnp.arange(count - 1))
    return jnp.append(first, rest)


def load_tokenizer():
    return Tokenizer.from_pretrained(MODEL).compile()


def prepare(prompt="Alan Turing was a British mathematician who", count=24):
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = jax.device_put({name.removeprefix("transformer."): array for name, array in stored.items()})
    tokens = jnp.array(load_tokenizer().encode(prompt).ids)
    return lambda: {"tokens": generate(weights, tokens, count)}


if __name__ == "__main__":
    print(load_tokenizer().decode(prepare()()["tokens"].tolist()))
