"""Random bits, from the counter-based generators of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

How counters and output words map to elements is as in XLA, so that a state gives the same bits in both.
"""

from __future__ import annotations

import math

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims
from hlocc.reference.evaluator import meaning
from hlocc.reference.numbers import convert, from_bits, total_order_key, widest
from hlocc.reference.values import Value, zeros


@meaning("rng-bit-generator")
def rng_bit_generator(op: Instruction, state: Array) -> Value:
    """The state is a key and then a counter. Types narrower than 32 bits keep the low bits of a 32-bit draw."""
    shape = op.shape.elements[1]
    generate = _three_fry_bits if op["algorithm"] == "rng_three_fry" else _philox_bits
    state, bits = generate(state, shape.dims, shape.dtype.bits == 64)
    return state, from_bits(bits, shape.dtype)


@meaning("rng")
def rng(op: Instruction, a: Array, b: Array) -> Array:
    """Uniform in [a, b), or normal with mean a and deviation b. Every draw starts the same stream afresh."""
    _, bits = _three_fry_bits(np.zeros(2, np.uint64), (2, *op.dims), is_wide=True)
    if not op.dtype.is_float:
        low, high = (widest(bound).astype(np.uint64) for bound in (a, b))
        return convert(np.asarray(low + bits[0] % (high - low)), op.dtype)
    u, v = np.ldexp((bits >> 11).astype(np.float64), -53)
    if op["distribution"] == "rng_normal":
        return convert(widest(a) + widest(b) * np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v), op.dtype)
    draws = convert(widest(a) + (widest(b) - widest(a)) * u, op.dtype)
    return np.where(total_order_key(draws) < total_order_key(b), draws, a)  # Rounding may have reached b.


@meaning("rng-get-and-update-state")
def rng_state(op: Instruction) -> Value:
    return zeros(op.shape)


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint32), (x >> 32).astype(np.uint32)


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(low.astype(np.uint64) | high.astype(np.uint64) << 32)


def _three_fry_bits(state: Array, dims: Dims, is_wide: bool) -> tuple[Array, Array]:
    """A counter gives one 64-bit element, or two 32-bit neighbours along the first even (else longest) dimension."""
    counter_dims = list(dims or (1,))
    axis = next((d for d, n in enumerate(counter_dims) if n % 2 == 0), int(np.argmax(counter_dims)))
    length = counter_dims[axis]
    if not is_wide:
        counter_dims[axis] = (length + 1) // 2
    count = math.prod(counter_dims)
    words = _three_fry(state[:1], state[1] + np.arange(count, dtype=np.uint64).reshape(counter_dims))
    if is_wide:
        bits = _joined(*words)
    else:
        counter_dims[axis] *= 2
        bits = np.stack(words, axis + 1).reshape(counter_dims).take(np.arange(length), axis)
    advanced = state.copy()
    advanced[1:2] += np.uint64(count)
    return advanced, bits.reshape(dims)


def _three_fry(key: Array, counter: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds."""
    key_low, key_high = _halves(key)
    keys = (key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA)
    x, y = _halves(counter)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for distance in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (y << distance | y >> 32 - distance)
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x, y


def _philox_bits(state: Array, dims: Dims, is_wide: bool) -> tuple[Array, Array]:
    """A counter gives the next 128 bits. Its upper half is the state's third word or, failing that, the key."""
    size = math.prod(dims)
    count = -(-size // (2 if is_wide else 4))
    low = state[1] + np.arange(count + 1, dtype=np.uint64)
    high = state[2 if len(state) > 2 else 0] + (low < state[1])
    words = np.stack(_philox(state[:1], low, high), axis=1).ravel()
    advanced = state.copy()
    advanced[1], advanced[2:3] = low[-1], high[-1]
    return advanced, (words.view(np.uint64) if is_wide else words)[:size].reshape(dims)


def _philox(key: Array, counter_low: Array, counter_high: Array) -> tuple[Array, ...]:
    """Philox-4x32 with 10 rounds."""
    key_low, key_high = _halves(key)
    a, b, c, d = *_halves(counter_low), *_halves(counter_high)
    for _ in range(10):
        a_low, a_high = _halves(a.astype(np.uint64) * 0xD2511F53)
        c_low, c_high = _halves(c.astype(np.uint64) * 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ key_low, c_low, a_high ^ d ^ key_high, a_low
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d
