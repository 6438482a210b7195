"""GFLOP/s of dots and convolutions of many shapes, beside XLA and, for dots, NumPy's OpenBLAS.

python contractions.py ['conv*']
"""

import fnmatch
import math
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from opcodes import race, seconds_per_call

DOTS = {
    "square": ("mk,kn", (1024, 1024), (1024, 1024)),
    "square, small": ("mk,kn", (96, 96), (96, 96)),
    "odd": ("mk,kn", (509, 1013), (1013, 757)),
    "first transposed": ("km,kn", (1000, 700), (1000, 900)),
    "second transposed": ("mk,nk", (700, 1000), (900, 1000)),
    "few rows": ("mk,kn", (8, 2048), (2048, 2048)),
    "few rows, transposed": ("mk,nk", (8, 2048), (2048, 2048)),
    "some rows": ("mk,kn", (40, 1024), (1024, 3000)),
    "few columns": ("mk,kn", (8192, 512), (512, 6)),
    "shallow": ("mk,kn", (2000, 12), (12, 1500)),
    "deep": ("km,kn", (100_000, 24), (100_000, 40)),
    "deep, transposed": ("mk,nk", (24, 100_000), (40, 100_000)),
    "batched": ("bmk,bkn", (64, 128, 64), (64, 64, 128)),
    "batched, tiny": ("bmk,bkn", (50_000, 3, 3), (50_000, 3, 3)),
    "batched vectors": ("bmk,bkn", (2000, 20, 30), (2000, 30, 1)),
    "matrix vector": ("mk,kn", (2048, 2048), (2048, 1)),
    "vector matrix": ("mk,kn", (1, 2048), (2048, 2048)),
}
# Input, kernel, strides, groups. Features come last unless the name says otherwise.
CONVOLUTIONS = {
    "3x3": ((4, 28, 28, 128), (3, 3, 128, 128), 1, 1),
    "1x1": ((8, 14, 14, 512), (1, 1, 512, 128), 1, 1),
    "7x7 strided, 3 channels": ((2, 160, 160, 3), (7, 7, 3, 64), 2, 1),
    "3x3 strided": ((4, 40, 40, 64), (3, 3, 64, 96), 2, 1),
    "small images": ((8, 7, 7, 256), (3, 3, 256, 256), 1, 1),
    "few outputs": ((4, 96, 96, 32), (3, 3, 32, 3), 1, 1),
    "depthwise": ((4, 56, 56, 96), (3, 3, 1, 96), 1, 96),
    "grouped": ((4, 28, 28, 128), (3, 3, 32, 128), 1, 4),
    "1D": ((8, 2000, 48), (5, 48, 48), 1, 1),
    "3D": ((1, 20, 20, 20, 24), (3, 3, 3, 24, 32), 1, 1),
    "channels first": ((4, 64, 28, 28), (64, 64, 3, 3), 1, 1),
}


def multiply(matmul, labels, a, b):
    first, second = labels.split(",")
    return matmul(a.mT if first.endswith("m") else a, b.mT if second.endswith("k") else b)


def convolve(name, stride, groups, x, w):
    space = "DHW"[5 - x.ndim :]
    labels = None if "first" in name else (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(
        x, w, (stride,) * len(space), "SAME", dimension_numbers=labels, feature_group_count=groups
    )


def cases():
    """Each one's name, function, NumPy's version of it, shapes, type and count of products."""
    for name, (labels, *shapes) in DOTS.items():
        products = math.prod(dict(zip(labels.replace(",", ""), shapes[0] + shapes[1], strict=True)).values())
        for dtype, sums in ((np.float32,) * 2, (np.float64,) * 2, (jnp.bfloat16, np.float32), (np.int8, np.int32)):
            if dtype is sums or name in ("square", "few rows"):
                function = partial(multiply, partial(jnp.matmul, preferred_element_type=sums), labels)
                blas = partial(multiply, np.matmul, labels) if dtype is sums else None
                yield f"dot {name} {np.dtype(dtype)}", function, blas, shapes, dtype, products
    for name, (*shapes, stride, groups) in CONVOLUTIONS.items():
        function = partial(convolve, name, stride, groups)
        result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
        products = result.size * math.prod(shapes[1]) // shapes[1][0 if "first" in name else -1]
        yield f"conv {name}", function, None, shapes, np.float32, products

        def gradients(x, w, y, function=function):
            return jax.vjp(function, x, w)[1](y)

        yield f"conv {name}, gradients", gradients, None, [*shapes, result.shape], np.float32, 2 * products


def main():
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    print(f"{'GFLOP/s':42}{'hlocc':>8}{'XLA':>8}{'NumPy':>8}{'ratio':>8}")
    for name, function, blas, shapes, dtype, products in cases():
        if fnmatch.fnmatch(name, sys.argv[1] if sys.argv[1:] else "*"):
            arrays = [(3 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]
            theirs, ours = race(function, arrays, jax.device_put(arrays))
            times = [ours, theirs, *([seconds_per_call(partial(blas, *arrays), pause=0.15)] if blas else [])]
            rates = "".join(f"{2e-9 * products / seconds:8.1f}" for seconds in times)
            print(f"{name:42}{rates:24}{min(times[1:]) / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()
