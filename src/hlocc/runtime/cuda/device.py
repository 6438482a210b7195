"""The GPU: checked calls of its driver, the one stream that hlocc works in, and a pool of its memory."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hlocc.errors import Error, OutOfMemoryError, install_hint
from hlocc.llvm.nvptx import DEFAULT_SM
from hlocc.options import COMPUTE_CAPABILITIES

MIN_DRIVER_VERSION = 13000
MAX_LENT_BYTES = 1 << 28
MAX_LENT_BLOCKS = 16


class DeviceError(Error):
    """There is no GPU to use, or it could not do what it was asked."""


@functools.cache
def current() -> Device:
    try:
        from cuda.bindings import driver

        return Device(driver)
    except ImportError:
        raise DeviceError("the cuda target needs the cuda extra", hint=install_hint("cuda")) from None
    except RuntimeError as error:
        raise DeviceError(f"cannot load NVIDIA's driver: {error}", hint="without a GPU, use the cpu target") from None


def default_sm() -> int:
    """The GPU's compute capability. Without a GPU, a program can still be compiled and looked at."""
    try:
        return max((sm for sm in COMPUTE_CAPABILITIES if sm <= current().sm), default=DEFAULT_SM)
    except Error:
        return DEFAULT_SM


def size_class(count: int) -> int:
    """Sizes within an eighth of each other share blocks."""
    step = max(256, 1 << max(count.bit_length() - 4, 0))
    return -(-max(count, 1) // step) * step


class Allocation:
    """A block of the pool. The work in one stream runs in order, so a dropped block can be handed out again at once."""

    __slots__ = ("_dropped", "address", "is_lent", "size")

    def __init__(self, address: int, size: int, dropped: deque[tuple[int, int, bool]]) -> None:
        self.address, self.size, self._dropped = address, size, dropped
        self.is_lent = False  # another library has had it, and may still be using it in a stream of its own

    def __del__(self) -> None:
        self._dropped.append((self.address, self.size, self.is_lent))


class Device:
    """The first visible GPU, in the primary context that other libraries use too. Call it only inside `entered`."""

    def __init__(self, driver: Any) -> None:
        self.driver, self._lock = driver, threading.RLock()
        self.call("cuInit", 0)
        if (version := self.call("cuDriverGetVersion")) < MIN_DRIVER_VERSION:
            raise DeviceError(f"NVIDIA's driver is for CUDA {version // 1000}", hint="hlocc needs CUDA 13 (driver 580)")
        handle = self.call("cuDeviceGet", 0)
        major, minor, self.processors = (
            self.call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.sm: int = 10 * major + minor
        self.context = self.call("cuDevicePrimaryCtxRetain", handle)
        # Finalisers run at any moment and on any thread, so they only add to these two.
        self.chores: deque[Callable[[], None]] = deque()
        self._dropped: deque[tuple[int, int, bool]] = deque()
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lent: list[tuple[int, int]] = []
        self._in_use: deque[tuple[Any, object]] = deque()
        self.libraries: dict[str, Any] = {}
        with self.entered():
            self.stream = self.call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def call(self, name: str, *arguments: object) -> Any:
        """What a function of the driver gives beside its status."""
        status, *results = getattr(self.driver, name)(*arguments)
        if status == self.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"out of memory on the GPU, in {name}")
        if status:
            raise DeviceError(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._lock:
            self.call("cuCtxPushCurrent", self.context)
            try:
                while self.chores:
                    self.chores.popleft()()
                self._let_go()
                yield
            finally:
                self.driver.cuCtxPopCurrent()

    # Order

    def _event(self) -> Any:
        event = self.call("cuEventCreate", int(self.driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.call("cuEventRecord", event, self.stream)
        return event

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)
        self._let_go()

    def hold_back(self, stream: int) -> None:
        """Make another stream wait for the work that is in this one so far."""
        event = self._event()
        self.call("cuStreamWaitEvent", stream, event, 0)
        self.call("cuEventDestroy", event)

    def keep_until_done(self, owners: object) -> None:
        """Keep other libraries' memory alive for the work that is in the stream so far."""
        self._in_use.append((self._event(), owners))

    def _let_go(self) -> None:
        not_ready = self.driver.CUresult.CUDA_ERROR_NOT_READY
        while self._in_use and self.driver.cuEventQuery(self._in_use[0][0])[0] != not_ready:
            self.driver.cuEventDestroy(self._in_use.popleft()[0])

    # Memory

    def allocate(self, count: int) -> Allocation:
        size = size_class(count)
        while self._dropped:
            address, dropped_size, is_lent = self._dropped.popleft()
            if is_lent:
                self._lent.append((address, dropped_size))
            else:
                self._free[dropped_size].append(address)
        if len(self._lent) > MAX_LENT_BLOCKS or sum(each for _, each in self._lent) > MAX_LENT_BYTES:
            self._take_back_lent()
        return Allocation(self._free[size].pop() if self._free[size] else self._fresh(size), size, self._dropped)

    def _take_back_lent(self) -> None:
        self.call("cuCtxSynchronize")
        for address, size in self._lent:
            self._free[size].append(address)
        self._lent.clear()

    def _fresh(self, size: int) -> int:
        for is_retry in (False, True):
            if is_retry:
                self.trim()
            try:
                return int(self.call("cuMemAlloc", min(size, 1 << 62)))
            except OutOfMemoryError:
                pass
        raise OutOfMemoryError(f"out of memory: the GPU has no room for {size:,} more bytes")

    def trim(self) -> None:
        """Give the driver back the blocks that are not in use."""
        self._take_back_lent()
        for addresses in self._free.values():
            while addresses:
                self.call("cuMemFree", addresses.pop())
