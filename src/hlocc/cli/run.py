"""`hlocc run`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import numpy as np

from hlocc import compiler
from hlocc.checking.agreement import disagreement
from hlocc.checking.arguments import random_arguments
from hlocc.cli import array_files, common
from hlocc.errors import Error
from hlocc.reference import evaluate_module, leaves


@click.command()
@click.argument("file", type=Path)
@click.argument("argument_files", metavar="[ARG.npy]...", nargs=-1, type=Path)
@click.option("--check", is_flag=True, help="Compare the results with the reference evaluator's.")
@click.option("--output", "-o", type=Path, metavar="OUT.npz", help="Save the results in place of printing them.")
@common.seed_flag
@common.module_flag
@common.compiler_flags
def run(
    file: Path,
    argument_files: tuple[Path, ...],
    check: bool,
    output: Path | None,
    seed: int,
    number: int | None,
    **flags: Any,
) -> None:
    """Compile FILE and run it on the arrays in .npy or .npz files, or on random ones if none are given."""
    common.resolve(flags)
    modules = common.read_modules(file, number)
    if output:
        common.require_one(modules, "--output")
    for module in modules:
        executable = compiler.compile(module, **flags)
        if argument_files:
            arguments = array_files.read_arguments(module, argument_files)
        else:
            arguments = random_arguments(module, seed)
        result = executable(*arguments)
        if len(modules) > 1:
            click.echo(f"{module.name}:")
        if output:
            array_files.write_results(output, leaves(result))
        else:
            for shape, array in zip(module.entry.root.shape.leaves(), leaves(result), strict=True):
                label = f"{shape.without_layout()} "
                click.echo(label + np.array2string(array, threshold=64, edgeitems=2, precision=6, prefix=label))
        if check:
            if difference := disagreement(result, evaluate_module(module, arguments)):
                raise Error(f"{module.name} disagrees with the reference evaluator: {difference}")
            click.echo("check passed: the results agree with the reference evaluator")
