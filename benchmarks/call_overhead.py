"""What a call costs beyond its work: `x * 2 + 1` on four floats, through each front door.

python call_overhead.py
"""

import timeit
from collections.abc import Callable

import jax
import numpy as np

import hlocc

CALLS = 10_000


def microseconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=CALLS, repeat=5)) / CALLS * 1e6


def step(x: jax.Array) -> jax.Array:
    return x * 2 + 1


def main() -> None:
    jax.config.update("jax_platforms", "cpu,hlocc")
    x = np.arange(4, dtype=np.float32)
    strided, placed = np.arange(8, dtype=np.float32)[::2], jax.device_put(x)
    on_hlocc = jax.device_put(x, jax.devices("hlocc")[0])
    xla, jitted = jax.jit(step), hlocc.jit(step, cache=False)
    executable = hlocc.compile(xla.lower(x).compiler_ir("hlo").as_hlo_text(), cache=False)
    calls = {
        "NumPy itself": lambda: step(x),
        "executable, NumPy array": lambda: executable(x),
        "executable, strided array": lambda: executable(strided),
        "executable, JAX array": lambda: executable(placed),
        "hlocc.jit, NumPy array": lambda: jitted(x).block_until_ready(),
        "hlocc.jit, JAX array": lambda: jitted(placed).block_until_ready(),
        "jax.jit, NumPy array": lambda: xla(x).block_until_ready(),
        "jax.jit, JAX array": lambda: xla(placed).block_until_ready(),
        "jax.jit, hlocc back end": lambda: xla(on_hlocc).block_until_ready(),
    }
    for name, call in calls.items():
        print(f"{name:28}{microseconds(call):8.2f} us")


if __name__ == "__main__":
    main()
