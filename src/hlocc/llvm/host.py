"""What the operating system says about this machine: usable cores and cache sizes."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
from contextlib import suppress
from pathlib import Path

_current_core = ctypes.PyDLL(None).sched_getcpu


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a quota."""
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota())))


def keep_off_this_core(thread: threading.Thread) -> None:
    """Linux likes to wake a thread on its waker's core and leave it there, where a worker is no help."""
    assert thread.native_id
    with suppress(OSError):  # there may be no other core
        os.sched_setaffinity(thread.native_id, os.sched_getaffinity(0) - {_current_core()})


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in cores, on this process's control group and those above it."""
    mount = root / "sys/fs/cgroup"
    quota = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if controllers:  # cgroup v1
                limit = [_read(mount / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                limit = _read(mount / folder / "cpu.max").split()
            if len(limit) == 2 and all(number.isdigit() for number in limit):
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


@functools.cache
def data_cache_bytes() -> dict[int, int]:
    """Size by level, for the levels that the kernel reports."""
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "type") != "Instruction" and size.endswith("K"):
            sizes[int(_read(cache / "level"))] = int(size[:-1]) * 1024
    return sizes


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
