"""`hlocc explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hlocc.checking.arguments import fill_elided, random_arguments
from hlocc.cli import array_files, common, progress
from hlocc.compiler import Compilation
from hlocc.errors import UnsupportedError
from hlocc.report.limits import limits_for
from hlocc.report.page import page
from hlocc.report.profile import profile

_PROFILE_SECONDS = 1.0


@click.command()
@click.argument("file", type=Path)
@click.argument("argument_files", metavar="[ARG.npy]...", nargs=-1, type=Path)
@click.option("--output", "-o", type=Path, required=True, metavar="OUT.html", help="Write the page to this file.")
@click.option("--profile", "is_profiled", is_flag=True, help="Run the program too, and show each kernel's time.")
@common.seed_flag
@common.module_flag
@common.compiler_flags
def explain(
    file: Path,
    argument_files: tuple[Path, ...],
    output: Path,
    is_profiled: bool,
    seed: int,
    number: int | None,
    **flags: Any,
) -> None:
    """Write one web page that shows what FILE compiles to: its kernels, why they are apart, its memory and its code."""
    options = common.resolve(flags)
    if options.target != "cpu":
        raise UnsupportedError("only programs for the cpu target can be explained")
    if argument_files and not is_profiled:
        raise click.UsageError("arguments are only used with --profile")
    modules = common.read_modules(file, number)
    common.require_one(modules, "a page")
    if is_profiled:
        module = fill_elided(modules[0], seed)
        given = array_files.read_arguments(module, argument_files) if argument_files else random_arguments(module, seed)
        compilation = Compilation(module, options)
        limits = limits_for(compilation.machine.threads)
        with progress.shown(f"profiling {module.name}"):
            html = page(compilation, profile(compilation, given, _PROFILE_SECONDS, limits), limits)
    else:
        with progress.shown(f"compiling {modules[0].name}"):
            html = page(Compilation(modules[0], options))
    with common.output_file(output) as stream:
        stream.write(html.encode())
