"""Time every opcode beside XLA, in five types and at three sizes, and list the worst first.

    python opcodes.py ['reduce*'] [--types f32,i32] [--sizes 100,100000]

Ratios are XLA's time over hlocc's. Each array has about the given number of elements.
"""

import argparse
import fnmatch
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hlocc

TYPES = {"f32": np.float32, "f64": np.float64, "bf16": jnp.bfloat16, "i32": np.int32, "c64": np.complex64}
FLOATS, INTEGERS, COMPLEX = {"f32", "f64", "bf16"}, {"i32"}, {"c64"}
REALS, INEXACT, ALL, LAPACK = FLOATS | INTEGERS, FLOATS | COMPLEX, set(TYPES), {"f32", "f64", "c64"}

# Each takes two square matrices and a row of indices, and uses what it needs.
OPS = {}


def define(types, **functions):
    OPS.update({name: (types, function) for name, function in functions.items()})


def unary(types, names):
    define(types, **{name: lambda x, y, i, name=name: getattr(lax, name)(x) for name in names.split()})


def binary(types, names):
    define(types, **{name: lambda x, y, i, name=name: getattr(lax, name)(x, y) for name in names.split()})


def pooled(x, initial, op):
    return lax.reduce_window(x, np.array(initial, x.dtype), op, (3, 3), (2, 2), "SAME")


def small_blocks(x, side=10):
    return x.reshape(-1)[: x.size // side**2 * side**2].reshape(-1, side, side)


def dominant(x):
    blocks = small_blocks(x)
    return blocks + blocks.conj().mT + 30 * jnp.eye(10, dtype=x.dtype)


def convolution(x, y, i):
    channels = min(16, len(x))
    side = math.isqrt(x.size // channels)
    image, kernel = x.reshape(-1)[: side * side * channels], jnp.resize(y[:48, :48], (3, 3, channels, channels))
    labels = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image.reshape(1, side, side, -1), kernel, (1, 1), "SAME", dimension_numbers=labels)


unary(ALL, "neg abs sign")
unary(INEXACT, "exp expm1 log log1p sqrt rsqrt sin cos tan tanh logistic asin acos sinh cosh asinh atanh")
unary(FLOATS, "cbrt erf floor ceil round is_finite")
unary(INTEGERS, "bitwise_not population_count clz")
unary(COMPLEX, "real imag")
binary(ALL, "add sub mul div eq")
binary(REALS, "max min rem lt")
binary(INEXACT, "pow atan2")
binary(INTEGERS, "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic")
binary({"f32", "f64"}, "complex")
define(INEXACT, acosh=lambda x, y, i: lax.acosh(x + 1))
define(
    FLOATS,
    round_even=lambda x, y, i: jnp.round(x),
    reduce_precision=lambda x, y, i: lax.reduce_precision(x, 5, 4),
    select_and_scatter=lambda x, y, i: jax.grad(lambda x: pooled(x, -np.inf, lax.max).sum())(x),
    rng_bit_generator=lambda x, y, i: lax.rng_bit_generator(i[:4].astype(np.uint32), x.shape)[1],
)
define(
    REALS,
    clamp=lambda x, y, i: lax.clamp(y, x, y + y),
    convert=lambda x, y, i: x.astype(np.float32 if x.dtype == np.int32 else np.int32),
    bitcast_convert=lambda x, y, i: lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}"),
    reduce_max=lambda x, y, i: x.max(1),
    argmax=lambda x, y, i: x.argmax(1),
    sort=lambda x, y, i: lax.sort(x),
    topk=lambda x, y, i: lax.top_k(x, 5),
)
define(
    ALL,
    select=lambda x, y, i: jnp.where(i % 2 == 0, x, y),
    iota=lambda x, y, i: lax.broadcasted_iota(x.dtype, x.shape, 1),
    broadcast=lambda x, y, i: jnp.broadcast_to(x[0], x.shape),
    reshape=lambda x, y, i: x.reshape(-1),
    transpose=lambda x, y, i: x.T,
    reverse=lambda x, y, i: x[::-1, ::-1],
    slice=lambda x, y, i: lax.slice(x, (1, 1), x.shape, (1, 2)),
    pad=lambda x, y, i: jnp.pad(x, 1),
    pad_interior=lambda x, y, i: lax.pad(x, y[0, 0], [(0, 0, 0), (0, 0, 1)]),
    concatenate=lambda x, y, i: jnp.concatenate([x, y], 1),
    dynamic_slice=lambda x, y, i: lax.dynamic_slice(x, (i[0], i[1]), (len(x) - 2, len(x) - 2)),
    dynamic_update_slice=lambda x, y, i: lax.dynamic_update_slice(x, y[2:, 2:], (i[0], i[1])),
    gather_rows=lambda x, y, i: x[i],
    gather_columns=lambda x, y, i: x[:, i],
    scatter_rows=lambda x, y, i: x.at[i].add(y),
    scatter_columns=lambda x, y, i: x.at[:, i].add(y),
    reduce_all=lambda x, y, i: x.sum(dtype=x.dtype),
    reduce_rows=lambda x, y, i: x.sum(1, dtype=x.dtype),
    reduce_columns=lambda x, y, i: x.sum(0, dtype=x.dtype),
    reduce_window=lambda x, y, i: pooled(x, 0, lax.add),
    cumsum=lambda x, y, i: lax.cumsum(x, 1),
    dot_vector=lambda x, y, i: x @ y[0],
    dot=lambda x, y, i: x[:, :128] @ y[:128],
    convolution=convolution,
    conditional=lambda x, y, i: lax.cond(i[0] > 1, lax.add, lax.sub, x, y),
    loop=lambda x, y, i: lax.fori_loop(0, 3 + i[0] % 2, lambda _, x: x + y, x),
)
define(
    LAPACK,
    fft=lambda x, y, i: jnp.fft.fft(x),
    cholesky=lambda x, y, i: lax.linalg.cholesky(dominant(x)),
    triangular_solve=lambda x, y, i: lax.linalg.triangular_solve(dominant(x), small_blocks(y), left_side=True),
)


def arguments(type_name, size):
    rng, side = np.random.default_rng(0), math.isqrt(size)
    x, y = rng.uniform(0.05, 0.95, (2, side, side))
    if type_name == "i32":
        x, y = x * 10_000, y * 30
    elif type_name == "c64":
        x, y = x + 1j * y, y - 1j * x
    return x.astype(TYPES[type_name]), y.astype(TYPES[type_name]), rng.integers(0, side, side, dtype=np.int32)


def seconds_per_call(call, pause=0.01):
    """The median. After the calls it pauses, while their spinning workers go to sleep."""
    samples, total = [], 0.0
    while (total < 0.05 and len(samples) < 500) or len(samples) < 5:  # the first two touch fresh memory
        start = time.perf_counter()
        result = call()  # noqa: F841  (it lives through the next call, as in a loop of steps)
        samples.append(time.perf_counter() - start)
        total += samples[-1]
        if samples[0] > 0.3:
            break
    time.sleep(pause)
    return statistics.median(samples)


def race(function, arrays, placed):
    lowered = jax.jit(function, keep_unused=True).lower(*placed)
    theirs = lowered.compile()
    ours = hlocc.compile(lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True), cache=False)
    return seconds_per_call(lambda: jax.block_until_ready(theirs(*placed))), seconds_per_call(lambda: ours(*arrays))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--types", default=",".join(TYPES))
    parser.add_argument("--sizes", default="100,100000,10000000")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    rows = []
    for size in map(int, options.sizes.split(",")):
        for type_name in options.types.split(","):
            arrays = arguments(type_name, size)
            placed = jax.device_put(arrays)
            for name, (types, function) in OPS.items():
                if type_name in types and any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
                    theirs, ours = race(function, arrays, placed)
                    rows.append((theirs / ours, name, type_name, size, theirs, ours))
    print(f"{'':24}{'type':>6}{'size':>12}{'XLA us':>12}{'hlocc us':>12}{'ratio':>8}")
    for ratio, name, type_name, size, theirs, ours in sorted(rows):
        print(f"{name:24}{type_name:>6}{size:12,}{theirs * 1e6:12.1f}{ours * 1e6:12.1f}{ratio:8.2f}")
    print(f"{len(rows)} cases, geometric mean {statistics.geometric_mean(min(row[0], 20) for row in rows):.2f}x")


if __name__ == "__main__":
    main()
