"""Loading object files into this process."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Mapping

import llvmlite.binding as llvm

from hlocc.errors import Error

_library_numbers = itertools.count()

# A child must not inherit llvmlite's lock from a thread that it does not have.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def link(objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]) -> llvm.ResourceTracker:
    """`result[export]` is an address. The code stays mapped for as long as the result lives."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    try:
        return builder.link(_jit(), f"hlocc{next(_library_numbers)}")
    except RuntimeError as error:  # a hook may call a function that this process lacks
        raise Error(f"cannot link the program: {error}", hint="LLVM names any missing symbols on stderr") from None


def link_for_good(code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> dict[str, int]:
    """The addresses of code that is never unloaded, since threads may be inside it when Python exits."""
    names = list(exports)
    library = link([code], names, imports)
    library.detach()
    return {name: library[name] for name in names}


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps each section by itself, and aborts if a large array lies between code and its constants.
    return llvm.create_lljit_compiler(use_jit_link=True)
