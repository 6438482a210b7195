"""A GPU emulated on the host, for tests. Nothing else in hlocc uses it.

The compiler and the runtime are the real ones. Kernels go from their NVPTX IR to host code in place of PTX, and a
stand-in for NVIDIA's driver runs them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from hlocc.checking.emulation import fibers
from hlocc.checking.emulation.driver import Driver
from hlocc.checking.emulation.libraries import Libraries
from hlocc.gpu_compiler import GpuCompilation
from hlocc.runtime.cuda import device, libraries


@contextmanager
def emulated_gpu() -> Iterator[Driver]:
    """Inside, `target="cuda"` means a new, emulated GPU."""
    driver = Driver()
    replacements = [
        (GpuCompilation, "generate_code", lambda self, units: list(map(fibers.translate, units))),
        (GpuCompilation, "cached_image", GpuCompilation.image),
        (device, "current", functools.cache(lambda: device.Device(driver))),
        (device, "size_class", lambda count: -(-max(count, 1) // 16) * 16),  # so that arrays end at guard pages
        (libraries, "load_library", lambda name: Libraries(driver)),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield driver
