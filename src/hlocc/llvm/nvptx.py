"""NVIDIA's GPUs as a target of LLVM."""

from __future__ import annotations

import functools
from pathlib import Path

import llvmlite.binding as llvm

from hlocc.errors import UnsupportedError, install_hint
from hlocc.machine import Machine

DEFAULT_SM = 70


@functools.cache
def gpu_machine(sm: int) -> Machine:
    """A V100 in all but the instructions that it has."""
    return Machine(
        triple="nvptx64-nvidia-cuda",
        cpu=f"sm_{sm}",
        features="+ptx87",
        vector_bytes=16,
        vector_registers=64,
        has_fma=True,
        has_f16_conversion=True,
        has_rounding=True,
        l1_bytes=48 * 1024,
        l2_bytes=6 * 1024 * 1024,
        l3_bytes=0,
        threads=1,
    )


def link_libdevice(text: str) -> str:
    """A module with the `__nv_` functions that it calls. hlocc's own math needs none, but a hook may bring them in."""
    if "@__nv_" not in text:
        return text
    try:
        from cuda.pathfinder import find_bitcode_lib

        bitcode = Path(find_bitcode_lib("device")).read_bytes()
    except (ImportError, RuntimeError):
        raise UnsupportedError("cannot find libdevice", hint=f"set CUDA_HOME, or {install_hint('cuda')}") from None
    context = llvm.create_context()
    module, library = llvm.parse_assembly(text, context), llvm.parse_bitcode(bitcode, context)
    library.triple, library.data_layout = module.triple, module.data_layout
    names = [function.name for function in library.functions if not function.is_declaration]
    module.link_in(library)
    for name in names:  # so that the unused ones are dropped
        module.get_function(name).linkage = "internal"
    return str(module)
