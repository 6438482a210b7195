"""`hlocc emit`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from hlocc import compiler
from hlocc.cli import common, progress
from hlocc.errors import Error
from hlocc.hlo.graph import Module
from hlocc.options import Options

# Each stage's listing, and what starts a comment in its language.
_STAGES = {
    "hlo": ("hlo", "//"),
    "kernel": ("kernel_ir", "//"),
    "llvm": ("llvm_ir", ";"),
    "opt-llvm": ("optimized_llvm_ir", ";"),
    "asm": ("assembly", "//"),
    "obj": ("object_code", ""),
}


@click.command()
@click.argument("file", type=Path)
@click.option("--stage", type=click.Choice(list(_STAGES)), default="llvm", show_default=True, help="What to print.")
@click.option("--output", "-o", type=Path, metavar="OUT", help="Write to this file.")
@common.module_flag
@common.compiler_flags
def emit(file: Path, stage: str, output: Path | None, number: int | None, **flags: Any) -> None:
    """Print FILE at one stage of compiling. Nothing is run, so any processor can be named."""
    options = common.resolve(flags)
    modules = common.read_modules(file, number)
    attribute, comment = _STAGES[stage]
    listings = (_listing(module, options, attribute) for module in modules)
    if stage == "obj":
        common.require_one(modules, "an object file")
        if not output and sys.stdout.isatty():
            raise Error("an object file is not text", hint="name a file with -o")
        content = next(listings)
    else:
        content = f"\n{comment} -----\n\n".join(text.rstrip("\n") + "\n" for text in listings).encode()
    if output:
        with common.output_file(output) as stream:
            stream.write(content)
    else:
        click.echo(content, nl=False)


def _listing(module: Module, options: Options, attribute: str) -> Any:
    with progress.shown(f"compiling {module.name}"):
        return getattr(compiler.listings(module, options), attribute)
