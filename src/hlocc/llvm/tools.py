"""Runs LLVM in other processes: llvmlite's for a user's flags and IR, and the system's `opt` for what that lacks."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from hlocc.errors import Error, OptionError
from hlocc.llvm.child import Request
from hlocc.machine import Machine
from hlocc.options import Options

LLVM_MAJOR = llvm.llvm_version_info[0]
INSTALL_HINT = (
    f"install LLVM {LLVM_MAJOR} with Polly (on Debian or Ubuntu: apt-get install llvm-{LLVM_MAJOR}), "
    "or name its opt with the option llvm_opt"
)
_PYTHON = (sys.executable, "-P")


class Outcome(NamedTuple):
    product: bytes
    times: str  # LLVM's table of the passes that ran
    remarks: str = ""  # Polly's, in YAML


def run_llvmlite(request: Request, text: str) -> Outcome:
    with _files(text) as (source, output, times):
        command = [*_PYTHON, "-m", "hlocc.llvm.child", json.dumps(request), *map(str, (source, output, times))]
        return _run(command, output, times, {"PYTHONPATH": os.pathsep.join(sys.path)})


def run_opt(flags: Sequence[str], text: str, machine: Machine, options: Options) -> Outcome:
    with _files(text) as (source, output, times):
        remarks = output.with_name("remarks.yaml")
        command = [find_opt(options), f"-mcpu={machine.cpu}", f"-mattr={machine.features}", "-time-passes"]
        command += [f"-info-output-file={times}", f"-pass-remarks-output={remarks}", "-pass-remarks-filter=polly"]
        outcome = _run([*command, *flags, "-S", source, "-o", output], output, times, {})
        return outcome._replace(remarks=remarks.read_text() if remarks.exists() else "")


def find_opt(options: Options) -> str:
    name = options.llvm_opt or f"opt-{LLVM_MAJOR}"
    if not (path := shutil.which(name)):
        message = f"Polly, pass plug-ins and -passes need LLVM's opt, and {name} was not found"
        raise OptionError(message, hint=INSTALL_HINT)
    return path


def llvmlite_flags() -> frozenset[str]:
    return _listed_flags(*_PYTHON, "-c", "import llvmlite.binding as b; b.set_option('hlocc', '-help-list-hidden')")


def opt_flags(options: Options, plugins: Sequence[str]) -> frozenset[str]:
    """Plug-ins bring flags of their own."""
    return _listed_flags(find_opt(options), *plugins, "-help-list-hidden")


@functools.cache
def _listed_flags(*command: str) -> frozenset[str]:
    child = _spawn(command, {})
    if child.returncode:
        raise _failure(command, child)
    return frozenset(re.findall(r"^  --?([\w.-]+)", child.stdout, re.MULTILINE))


@contextmanager
def _files(text: str) -> Iterator[tuple[Path, Path, Path]]:
    """The input, the output and the times. They are files since LLVM's flags may print to either stream."""
    try:
        with tempfile.TemporaryDirectory(prefix="hlocc-") as folder:
            Path(folder, "input.ll").write_text(text)
            yield Path(folder, "input.ll"), Path(folder, "output"), Path(folder, "times.txt")
    except OSError as error:
        raise Error(f"cannot write LLVM's temporary files: {error.strerror}", hint="set TMPDIR") from None


def _run(command: Sequence[str | Path], output: Path, times: Path, environment: dict[str, str]) -> Outcome:
    child = _spawn(command, environment)
    # LLVM complains of some bad values and carries on.
    if complaint := re.search(r"^\S+: for the --?(\S+) option: (.*)", child.stdout, re.MULTILINE):
        raise OptionError(f"bad value for the flag -{complaint[1]}: {complaint[2]}")
    if complaint := re.search(r"Could not parse (.*)\.\.\. I'm going to ignore it", child.stdout):
        raise OptionError(f"bad value for the flag {complaint[1]}")
    if child.returncode or not output.exists():
        raise _failure(command, child)
    sys.stderr.write(child.stdout)
    return Outcome(output.read_bytes(), times.read_text() if times.exists() else "")


def _spawn(command: Sequence[str | Path], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | environment,
            check=False,
        )
    except OSError as error:
        raise Error(f"cannot run {command[0]}: {error.strerror}") from None


def _failure(command: Sequence[str | Path], child: subprocess.CompletedProcess[str]) -> Error:
    said = child.stdout.partition("PLEASE submit a bug report")[0].strip().splitlines()
    name = "LLVM" if command[0] == sys.executable else command[0]
    return Error("\n".join([f"{name} stopped without a result (status {child.returncode})", *said[-12:]]))
