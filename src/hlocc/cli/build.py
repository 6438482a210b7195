"""`hlocc build`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import click

from hlocc.cli import common, progress
from hlocc.errors import Error
from hlocc.libraries import building


@click.command()
@click.argument("file", type=Path)
@click.option("--output", "-o", type=Path, required=True, metavar="OUT", help="A .so or .o file.")
@click.option("--name", metavar="NAME", help="What the C names start with. Default: model, for libmodel.so.")
@click.option("--cc", envvar="CC", metavar="COMMAND", help="The C compiler that links a .so file. Default: $CC, or cc.")
@common.module_flag
@common.compiler_flags
def build(file: Path, output: Path, name: str | None, cc: str | None, number: int | None, **flags: Any) -> None:
    """Compile FILE to a shared library or an object file, and write its C header beside it."""
    options = common.resolve(flags)
    parts = re.fullmatch(r"(.+)\.(o|so(\.\d+)*)", output.name, re.DOTALL)
    if not parts:
        raise Error(f"cannot tell what to build from the name {output}", hint="end it with .so or .o")
    with progress.shown(f"building {output.name}"):
        modules = common.read_modules(file, number)
        common.require_one(modules, "a library")
        built = building.build(modules[0], options, building.name_for(output) if name is None else name)
        code = built.object_code if parts[2] == "o" else building.link(built, output.name, cc)
    # Neither file takes its place until both are whole.
    with common.output_file(output) as library:
        library.write(code)
        library.flush()
        with common.output_file(output.with_name(f"{parts[1]}.h")) as header:
            header.write(built.header.encode())
