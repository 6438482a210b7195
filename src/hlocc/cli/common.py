"""What the subcommands share: the compiler's options as flags, reading modules, and writing files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import click

from hlocc import hlo
from hlocc.errors import Error
from hlocc.files import whole_file
from hlocc.hlo.graph import Module
from hlocc.options import DEFINITIONS, Options, flag_for

_SHORT_FLAGS = {"opt_level": ["-O"]}

seed_flag = click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For random values.")
module_flag = click.option(
    "--module", "number", type=click.IntRange(min=0), metavar="N", help="Only this module of the file, from 0."
)


def compiler_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add a flag for each option. Values arrive as text, or as None if not given, for `Options` to read."""
    for name, definition in reversed(DEFINITIONS.items()):
        flags = (flag_for(name), *_SHORT_FLAGS.get(name, ()))
        kind = definition["kind"]
        command = click.option(*flags, metavar=kind.metavar, multiple=kind.is_list, help=definition["help"])(command)
    return command


def resolve(flags: dict[str, Any]) -> Options:
    return Options.resolve(flags["target"], flags)


def read_modules(file: Path, number: int | None) -> list[Module]:
    """The verified modules of a file, or just the one with that number."""
    modules = hlo.parse_all(hlo.read(file))
    if number is not None:
        if number >= len(modules):
            raise Error(f"{file} has no module {number}; its last is {len(modules) - 1}")
        modules = [modules[number]]
    for module in modules:
        hlo.verify(module)
    return modules


def require_one(modules: list[Module], purpose: str) -> None:
    if len(modules) > 1:
        raise Error(f"{purpose} needs one module, and the file has {len(modules)}", hint="choose one with --module N")


@contextmanager
def output_file(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole. Devices and pipes are written directly."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        with whole_file(Path(os.path.realpath(path))) as file:
            yield file
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
