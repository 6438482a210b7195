"""`hlocc.jit` for the cuda target: a direct call, outside JAX's transformations."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from hlocc import compiler, hlo, runtime
from hlocc.errors import UnsupportedError
from hlocc.options import Options
from hlocc.runtime.cuda.arrays import DeviceArray

Split = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Hashable, Any]]


def on_gpu(jitted: Any, split: Split, options: Options) -> Callable[..., Any]:
    """`split` parts the static arguments from the others. The results are hlocc's device arrays."""
    compiled: dict[Hashable, tuple[runtime.Executable, Any]] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        static, dynamic = split(args, kwargs)
        values, tree = jax.tree.flatten(dynamic)
        if any(isinstance(value, jax.core.Tracer) for value in values):
            raise UnsupportedError("a function for the cuda target cannot be transformed", hint="apply hlocc.jit last")
        types = [jax.typeof(_for_jax(value)) for value in values]
        if (key := (static, tree, *types)) not in compiled:
            args, kwargs = jax.tree.map(_for_jax, (args, kwargs))
            lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=("cpu",))
            source = hlo.read(lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True))
            compilation = compiler.listings(source, options)
            executable = runtime.load(compilation.cached_image(), compilation.machine, compilation.listings())
            compiled[key] = executable, lowered.out_tree
        executable, out_tree = compiled[key]
        return out_tree.unflatten(jax.tree.leaves(executable(*map(_for_hlocc, values, types))))

    return call


def _for_jax(value: Any) -> Any:
    if isinstance(value, DeviceArray):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)  # type: ignore[no-untyped-call]
    return value


def _for_hlocc(value: Any, type: Any) -> Any:
    if jax.numpy.issubdtype(type.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return value if isinstance(value, jax.Array | DeviceArray) else np.asarray(value, type.dtype)
