"""Compiles a program and the runtime that it needs into one object file, and links that as a shared library."""

from __future__ import annotations

import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from hlocc import natives
from hlocc.compiler import Compilation
from hlocc.errors import Error, OptionError, UnsupportedError
from hlocc.hlo import devices
from hlocc.hlo.graph import Module
from hlocc.libraries import elf, entry
from hlocc.libraries.header import header, identifier
from hlocc.libraries.interface import SECTION, Description
from hlocc.llvm import pipeline
from hlocc.llvm.target import architecture
from hlocc.options import Options
from hlocc.runtime.signature import refusal_of

MAX_CONSTANT_BYTES = 2_000_000_000  # code reaches its data by 32-bit offsets
_MOST_LETTER_ARGUMENTS = 4  # of any LAPACK or BLAS routine that programs call


class Built(NamedTuple):
    description: Description
    object_code: bytearray
    libraries: tuple[str, ...]  # the linker's flags for what it needs

    @property
    def header(self) -> str:
        return header(self.description, " ".join(self.libraries))


def name_for(path: Path) -> str:
    """`model` for libmodel.so."""
    name = identifier(path.name.split(".")[0].removeprefix("lib"))
    return name if _is_free(name) else identifier(f"model {name}")


def _is_free(name: str) -> bool:
    return bool(re.fullmatch(r"(?!(?i:hlocc)(_|$))[A-Za-z]\w*", name, re.ASCII))


def build(module: Module, options: Options, name: str) -> Built:
    """The object file exports `NAME_run` and `NAME_description`, and nothing else."""
    if not _is_free(name):
        raise OptionError(
            f"a library cannot be named {name!r}", hint="use a C identifier that starts with a letter, and not hlocc"
        )
    compilation = Compilation(module, options)
    machine = compilation.machine
    if options.target != "cpu" or not re.search("linux(-gnu|$)", machine.triple):
        raise UnsupportedError(f"libraries are built for CPUs under Linux with glibc, and not for {machine.triple}")
    if refusal := refusal_of(module):
        raise UnsupportedError(refusal)
    if devices.needs_several(compilation.module):
        grid = devices.grid_of(compilation.module)
        raise UnsupportedError(f"{module.name} is for {grid}, and a library runs on one")
    constants, driver = compilation.buffers.constants, compilation.driver()
    if len(constants) > MAX_CONSTANT_BYTES:
        raise UnsupportedError(
            f"a library holds {MAX_CONSTANT_BYTES:,} bytes of constants, and {module.name} has {len(constants):,}",
            hint="pass the largest as parameters",
        )
    program = compilation.whole_of(driver)
    for symbol in driver.imports:
        if not symbol.startswith(natives.LAPACK_PREFIX):
            raise UnsupportedError(f"a library cannot hold the call of {natives.target_of(symbol)!r}")

    description = Description(name, compilation.signature, machine.triple, machine.cpu)
    needs = entry.Needs(len(constants), driver.arena_bytes, driver.scratch_bytes, options.threads)
    runtime = pipeline.header(machine) + entry.source(description, needs, machine)
    code = bytearray(program.object_code_with(lambda text: _one_module(text, runtime, list(driver.imports), name)))
    for section, content in (SECTION, description.encode()), (entry.CONSTANTS_SECTION, constants):
        start = elf.section(code, section).start
        code[start : start + len(content)] = content
    return Built(description, code, ("-llapack", "-lblas") * bool(driver.imports) + ("-lm", "-pthread"))


def _one_module(program: str, runtime: str, imports: list[str], name: str) -> str:
    """Everything but the two exports is private, so that libraries never clash."""
    context = llvm.create_context()
    with llvm.parse_assembly(program, context) as module:
        adapters = [_fortran_call(symbol, len(list(module.get_function(symbol).arguments))) for symbol in imports]
        module.link_in(llvm.parse_assembly(runtime + "".join(adapters), context))
        for value in [*module.functions, *module.global_variables]:
            is_exported = value.name in (f"{name}_run", f"{name}_description")
            if value.linkage == llvm.Linkage.external and not (value.is_declaration or is_exported):
                value.linkage = "internal"
        return str(module)


def _fortran_call(symbol: str, count: int) -> str:
    """Fortran takes the length of each letter after the other arguments, and may write over where it expects them."""
    routine = symbol.removeprefix(natives.LAPACK_PREFIX) + "_"
    pointers = [f"ptr %argument{k}" for k in range(count)]
    return f"""
declare void @{routine}({", ".join(["ptr"] * count + ["i64"] * _MOST_LETTER_ARGUMENTS)})
define void @{symbol}({", ".join(pointers)}) {{
  call void @{routine}({", ".join(pointers + ["i64 1"] * _MOST_LETTER_ARGUMENTS)})
  ret void
}}
"""


def link(built: Built, file_name: str, compiler: str | None = None) -> bytes:
    """The shared library. `compiler` is the command of a C compiler for the target, which drives the linker."""
    target = architecture(built.description.triple)
    compiler = compiler or ("cc" if target == platform.machine() else f"{target}-linux-gnu-gcc")
    try:
        with tempfile.TemporaryDirectory(prefix="hlocc-") as folder:
            code, library = Path(folder, "program.o"), Path(folder, "program.so")
            code.write_bytes(built.object_code)
            # Workers outlive a call, so their code may never be unloaded.
            flags = ["-shared", "-Wl,-z,nodelete,-z,defs,--as-needed", "-Xlinker", f"-soname={file_name}"]
            _run_linker(compiler, [*flags, str(code), *built.libraries, "-o", str(library)])
            return library.read_bytes()
    except OSError as error:
        raise Error(f"cannot link {file_name} in {tempfile.gettempdir()}: {error.strerror}") from None


def _run_linker(compiler: str, arguments: list[str]) -> None:
    try:
        command = [*shlex.split(compiler), *arguments]
        outcome = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except (OSError, ValueError) as error:
        raise Error(
            f"linking a shared library needs a C compiler, and {compiler!r} cannot be run: {error}",
            hint="install one, name one with --cc, or build a .o file, which needs none",
        ) from None
    if outcome.returncode:
        lacks_lapack = re.search("find .*-l(lapack|blas)", outcome.stderr)
        hint = "install LAPACK for the target (liblapack-dev on Debian), or build a .o file" if lacks_lapack else None
        raise Error(f"{compiler} failed to link the library:\n{outcome.stderr.strip()}", hint=hint)
