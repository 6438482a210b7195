"""Makes hlocc one of JAX's back ends."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from typing import Any

import jax
from jax._src import compiler, xla_bridge

from hlocc.jax.pjrt import api, client, executables, transfers  # noqa: F401 (they define entry points)
from hlocc.jax.pjrt.native import native

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))


def register(name: str) -> None:
    capsule = _new_capsule(native().table, api.forever(b"pjrt_c_api"), None)
    xla_bridge._nonexperimental_plugins.add(name)
    xla_bridge.register_plugin(name, c_api=capsule, factory=functools.partial(_make_client, name))
    compiler.backend_compile_and_load = functools.partial(_compile_and_load, compiler.backend_compile_and_load)


def is_ours(backend: Any) -> bool:
    return "hlocc" in backend.platform_version


def _make_client(name: str) -> Any:
    backend = xla_bridge.make_pjrt_c_api_client(name, {"device_count": _device_count()})
    # Callbacks and DLPack ask for "cpu" by name. XLA keeps that name if it was asked for too.
    if "cpu" not in jax.config.jax_platforms.split(","):
        xla_bridge._backends["cpu"] = backend
    return backend


def _device_count() -> int:
    """As many as XLA's CPU back end would have."""
    flag = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    count: int = xla_bridge.num_cpu_devices.value
    return count if count > 0 else int(flag[-1]) if flag else 1


def _compile_and_load(
    stock: Any, backend: Any, module: Any, executable_devices: Any, options: Any, host_callbacks: Any
) -> Any:
    """PJRT does not pass a plug-in the Python functions that a program calls back, so hlocc steps in before it."""
    compile_and_load = executables.compile_and_load if is_ours(backend) else stock
    return compile_and_load(backend, module, executable_devices, options, host_callbacks)
