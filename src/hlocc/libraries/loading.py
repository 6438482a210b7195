"""`hlocc.load`. It needs neither LLVM nor the compiler."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import threading
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from hlocc.errors import ArgumentError, Error, OutOfMemoryError, UnsupportedError
from hlocc.hlo.arguments import check_arguments
from hlocc.hlo.attributes import Array
from hlocc.hlo.shapes import Shape
from hlocc.libraries import elf
from hlocc.libraries.interface import SECTION, Description, Status
from hlocc.options import Options
from hlocc.runtime import arrays
from hlocc.runtime.donation import donated_results

_ShouldStop = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_Run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, _ShouldStop, ctypes.c_void_p)

_opened: dict[tuple[int, int], ctypes.CDLL] = {}  # by device and inode; libraries are never unloaded


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Library:
    """Open a shared library that `hlocc build` wrote. It is native code, so open only those that you trust."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of a library, not {type(path).__name__}")
    threads = Options.resolve("cpu", {"threads": threads}).threads
    try:
        with open(path, "rb") as file:
            description = _description(file)
            return Library(description, _Run((f"{description.name}_run", _open(file))), threads or 0)
    except Error as error:
        raise type(error)(f"cannot load {path}: {error.message}", hint=error.hint) from None
    except (OSError, ValueError, AttributeError) as error:
        raise Error(f"cannot load {path}: {getattr(error, 'strerror', None) or error}") from None


def _description(file: IO[bytes]) -> Description:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        texts = [text for text in content[elf.section(content, SECTION)].split(b"\0") if text]
        if not elf.is_shared_library(content):
            raise Error("it is an object file", hint="build a .so file")
    if len(texts) > 1:
        raise Error(f"it holds {len(texts)} programs", hint="build a .so file for each")
    try:
        description = Description.decode(texts[0])
    except (ValueError, LookupError, TypeError):
        raise Error("its description is damaged") from None
    if not description.triple.replace("arm64", "aarch64").startswith(platform.machine()):
        raise UnsupportedError(f"it was built for {description.triple}, and this machine is {platform.machine()}")
    return description


def _open(file: IO[bytes]) -> ctypes.CDLL:
    """The system knows a library by its name, and would give the old one for a path that has been built again.

    So the name is that of a descriptor, which stays open lest its number come round again.
    """
    status = os.fstat(file.fileno())
    key = status.st_dev, status.st_ino
    if key not in _opened:
        descriptor = os.dup(file.fileno())
        try:
            _opened[key] = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError:
            os.close(descriptor)
            raise
    return _opened[key]


class Library:
    """A built program, called as an executable is."""

    def __init__(self, description: Description, run: Any, threads: int) -> None:
        self.signature, self._cpu = description.signature, description.cpu
        self._run, self._threads = run, threads
        self._parameters = [leaf for shape in self.signature.parameters for leaf in shape.leaves()]
        self._exact = [None if x.is_tuple else (x.dims, x.dtype.numpy) for x in self.signature.parameters]
        self._results = list(self.signature.result.leaves())

    def __call__(self, *arguments: Any, donate: Iterable[int] | None = None) -> Any:
        signature = self.signature
        is_exact = [(x.shape, x.dtype) if type(x) is np.ndarray else () for x in arguments] == self._exact
        checked = arguments if is_exact else check_arguments(signature.parameter_names, signature.parameters, arguments)
        leaves = list(map(arrays.laid_out, checked, self._parameters))
        donated = {} if donate is None else donated_results(signature, leaves, donate)
        results = [donated[k] if k in donated else self._allocate(shape) for k, shape in enumerate(self._results)]

        interruptions: list[BaseException] = []
        is_main = threading.current_thread() is threading.main_thread()
        should_stop = _signal_watcher(interruptions) if is_main else _ShouldStop()
        status = self._run(arrays.pointers(leaves), arrays.pointers(results), self._threads, should_stop, None)
        if interruptions:
            raise interruptions.pop()
        if status == Status.OUT_OF_MEMORY:
            raise OutOfMemoryError(f"out of memory for the temporaries of {signature.name}")
        if status == Status.WRONG_PROCESSOR:
            raise UnsupportedError(
                f"cannot run {signature.name}: it was built for {self._cpu}, with instructions that this machine lacks",
                hint="build it again with --cpu",
            )
        return arrays.nest(signature.result, iter(results))

    def _allocate(self, shape: Shape) -> Array:
        try:
            memory = arrays.aligned_bytes(shape.bytes).view(shape.dtype.numpy)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"out of memory for a result of {self.signature.name}: {shape}") from None
        order = arrays.major_to_minor(shape)
        return memory.reshape([shape.dims[d] for d in order]).transpose([order.index(d) for d in range(shape.rank)])

    def __repr__(self) -> str:
        parameters = ", ".join(map(str, self.signature.parameters))
        return f"<hlocc library {self.signature.name}({parameters}) -> {self.signature.result}>"


def _signal_watcher(interruptions: list[BaseException]) -> Any:
    """A callback that lets Python's signal handlers run, and answers 1 once one of them has raised.

    A function would be interrupted before it got as far as a `try`. A generator resumes inside one.
    """

    def answers() -> Iterator[int]:
        try:
            while True:
                yield 0
        except GeneratorExit:
            return
        except BaseException as interruption:
            interruptions.append(interruption)
        yield 1

    watcher: Any = answers()
    next(watcher)
    return _ShouldStop(watcher.send)
