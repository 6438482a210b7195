"""Random bits, from the counter-based generators of Salmon et al. ("Parallel random numbers: as easy as 1, 2, 3").

Counters, and the order in which their outputs fill the result, are those of XLA:CPU, so the bits agree.
"""

from __future__ import annotations

import math

from hlocc.hlo import ops
from hlocc.hlo.dtypes import U32, U64
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Dims, Shape
from hlocc.passes.expand.building import pick, stack
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term, unsigned

THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
THREEFRY_PARITY = 0x1BD11BDA
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(x: Term) -> tuple[Term, Term]:
    """The low and high words of a u64."""
    return x.to(U32), (x >> 32).to(U32)


def _join(low: Term, high: Term) -> Term:
    return low.to(U64) | high.to(U64) << 32


def _count(dims: Dims) -> Term:
    return Term(ops.reshape(ops.iota(U64, [math.prod(dims)], 0), dims))


def threefry(key: Term, counter: Term) -> tuple[Term, Term]:
    """Threefry-2x32 with 20 rounds."""
    low, high = _halves(key)
    keys = (low, high, low ^ high ^ THREEFRY_PARITY)
    x, y = _halves(counter)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for distance in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ (y << distance | y >> 32 - distance)
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return x, y


def philox(key: Term, counter_low: Term, counter_high: Term) -> tuple[Term, Term, Term, Term]:
    """Philox-4x32 with 10 rounds."""
    first_key, second_key = _halves(key)
    a, b, c, d = *_halves(counter_low), *_halves(counter_high)
    for _ in range(10):
        a_low, a_high = _halves(a.to(U64) * PHILOX_MULTIPLIERS[0])
        c_low, c_high = _halves(c.to(U64) * PHILOX_MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ first_key, c_low, a_high ^ d ^ second_key, a_low
        first_key, second_key = first_key + PHILOX_KEY_STEPS[0], second_key + PHILOX_KEY_STEPS[1]
    return a, b, c, d


def threefry_words(key: Term, counter: Term, dims: Dims) -> Term:
    """One u64 for each counter from `counter` up."""
    return _join(*threefry(key, _count(dims) + counter))


def _threefry_bits(state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    key, counter, *rest = state
    if shape.dtype.bits == 64:
        return [key, counter + shape.size, *rest], threefry_words(key, counter, shape.dims).node
    # A counter gives two words. They are neighbours along the first even dimension, or else along the longest.
    dims = shape.dims or (1,)
    split = next((d for d, n in enumerate(dims) if n % 2 == 0), dims.index(max(dims)))
    before, pairs, after = dims[:split], (dims[split] + 1) // 2, dims[split + 1 :]
    counters = _count((*before, pairs, *after)) + counter
    words = stack([word.node for word in threefry(key, counters)], split + 1)
    words = ops.slice_along(ops.reshape(words, (*before, 2 * pairs, *after)), split, 0, dims[split])
    return [key, counter + counters.node.size, *rest], words


def _philox_bits(state: list[Term], shape: Shape) -> tuple[list[Term], Instruction]:
    # With two words of state, the key doubles as the counter's high half.
    key, low, high = state[:3] if len(state) > 2 else (*state, state[0])

    def advanced(steps: Term) -> tuple[Term, Term]:
        total = steps + low
        return total, (total < low).to(U64) + high

    per_counter = 2 if shape.dtype.bits == 64 else 4
    count = -(-shape.size // per_counter)
    a, b, c, d = philox(key, *advanced(_count((count,))))
    words = [_join(a, b), _join(c, d)] if per_counter == 2 else [a, b, c, d]
    flat = ops.reshape(stack([word.node for word in words], 1), [count * per_counter])
    following = [key, *advanced(low.like(count)), *state[3:]]
    return following[: len(state)], ops.slice_along(flat, 0, 0, shape.size)


@EXPANSIONS.on("rng-bit-generator")
def expand_bit_generator(generator: Instruction) -> Instruction:
    """The default algorithm is Philox. Types under 32 bits keep the low bits of a word each."""
    (packed,), shape = generator.operands, generator.shape.elements[1]
    state = [Term(pick(packed, 0, k)) for k in range(packed.dims[0])]
    generate = _threefry_bits if generator["algorithm"] == "rng_three_fry" else _philox_bits
    state, words = generate(state, shape)
    bits = Term(ops.reshape(words, shape.dims)).to(unsigned(shape.dtype.bits)).view(shape.dtype)
    return ops.make_tuple([stack([word.node for word in state], 0), bits.node])
