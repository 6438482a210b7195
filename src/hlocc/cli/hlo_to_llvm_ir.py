"""`hlo_to_llvm_ir`, with the job and the flags of XLA's tool of that name."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from hlocc import xla_flags
from hlocc.cli import common
from hlocc.dump import Dump
from hlocc.errors import Error, OptionError
from hlocc.gpu.as_written import kernels_as_written
from hlocc.gpu_compiler import whole_module
from hlocc.llvm.nvptx import DEFAULT_SM, gpu_machine
from hlocc.options import COMPUTE_CAPABILITIES, Options


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["-h", "--help"]})
@click.argument("words", nargs=-1, metavar="FILE [--xla_FLAG=VALUE ...]")
@click.option("--ptx", is_flag=True, help="Optimise, and print PTX.")
@click.option(
    "--sm", type=click.Choice(COMPUTE_CAPABILITIES), default=DEFAULT_SM, help="Compute capability. Default: 70."
)
def _command(words: tuple[str, ...], ptx: bool, sm: int) -> None:
    """Print the unoptimised NVPTX IR of the kernels of each module in FILE. No HLO optimisation runs."""
    options = _options([word for word in words if word.startswith("-")], sm)
    files = [word for word in words if not word.startswith("-")]
    if len(files) != 1:
        raise click.UsageError("Must specify a single input file")
    try:
        for module in common.read_modules(Path(files[0]), None):
            machine, dump = gpu_machine(sm), Dump(options.dump_to, module.name) if options.dump_to else None
            whole = whole_module(kernels_as_written(module, machine), machine, options, dump)
            click.echo(whole.assembly if ptx else whole.text)
    except Error as error:
        click.echo(error if error.at else f"error: {error}", err=True)
        raise SystemExit(1) from None


def _options(flags: list[str], sm: int) -> Options:
    """XLA has hundreds of debug flags. Those that mean nothing here are passed over."""
    keywords: dict[str, object] = {"sm": sm}
    for flag in flags:
        name, equals, value = flag.partition("=")
        if not name.startswith("--xla_"):
            raise click.NoSuchOption(name)
        if meaning := xla_flags.MEANINGS.get(name[2:]):
            keywords |= meaning(value if equals else "true")
    try:
        return Options.resolve("cuda", keywords)
    except OptionError as error:
        raise click.UsageError(str(error)) from None


def main(arguments: list[str] | None = None) -> None:
    """XLA's switches also take a value."""
    spellings = {"--ptx=true": ["--ptx"], "--ptx=1": ["--ptx"], "--ptx=false": [], "--ptx=0": []}
    words = sys.argv[1:] if arguments is None else arguments
    _command([new for word in words for new in spellings.get(word, [word])], "hlo_to_llvm_ir")
