"""The leaves of JAX's pytrees as NumPy arrays and back, without copies."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.random import prng
from jaxlib import _jax

Converter = Callable[[Any], Any]


class Placement(NamedTuple):
    device: Any
    is_committed: bool


def placement(values: list[Any]) -> Placement | None:
    """Where JAX would put the results of a call with these leaves, if that is one CPU device."""
    committed = {device for value in values if getattr(value, "_committed", False) for device in value.devices()}
    device, *others = committed or [pxla.get_default_device()]
    return Placement(device, bool(committed)) if device.platform == "cpu" and not others else None


def kind_of(value: Any) -> object:
    """Leaves of one kind have the same abstract value and the same converter. This runs on every call."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.dtype
    if kind is ArrayImpl:
        return (value.aval, value.sharding) if value._committed else value.aval
    if kind in (float, int, bool, complex) or isinstance(value, np.generic):
        return kind
    return kind, jax.typeof(value)


def can_be_overwritten(value: Any) -> bool:
    """A JAX array cannot: it may share its memory with NumPy arrays that nothing here knows of."""
    return type(value) is np.ndarray


def to_numpy(value: Any, aval: Any) -> Converter | None:
    """How leaves like `value` become the arrays that JAX's HLO expects. None if they already are."""
    if isinstance(aval.dtype, prng.KeyTy):
        return lambda keys: np.asarray(keys._base_array)
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, bool)
    if type(value) is np.ndarray and value.dtype == aval.dtype:
        return None
    if type(value) is ArrayImpl and value.dtype == aval.dtype:
        return np.asarray
    return functools.partial(np.asarray, dtype=aval.dtype)


def from_numpy(aval: Any, placement: Placement) -> Converter:
    """How a result becomes a JAX array. JAX takes over memory that is aligned to 64 bytes, as results are."""
    if isinstance(aval.dtype, prng.KeyTy):
        wrap_data = from_numpy(core.physical_aval(aval), placement)
        return lambda array: prng.PRNGKeyArray(aval.dtype._impl, wrap_data(array))
    if aval.dtype == jax.dtypes.float0:
        return lambda _: np.zeros(aval.shape, jax.dtypes.float0)
    devices = [placement.device]
    sharding = jax.sharding.SingleDeviceSharding(devices[0])
    put, zero_copy = _jax.batched_device_put, _jax.HostBufferSemantics.ZERO_COPY
    committed, force_copy, enable_x64 = (
        placement.is_committed,
        False,
        True,
    )  # by position, since keywords are slow to pass
    return lambda array: put(aval, sharding, [array], devices, committed, force_copy, zero_copy, enable_x64)
