"""`hlocc run`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import click
import numpy as np

from hlocc.checking.agreement import disagreement
from hlocc.cli import array_files, common, devices, progress
from hlocc.errors import Error
from hlocc.hlo.devices import grid_of, with_grid
from hlocc.hlo.graph import Module
from hlocc.options import Options
from hlocc.reference import evaluate_devices, evaluate_module, leaves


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
    """Compile FILE and run it on the arrays in .npy or .npz files, or on random ones if none are given.

    A module for several devices runs on threads or, under mpirun, on the ranks. {device} in a file's name stands for
    the number of each; without it, all read the same arguments, and device 0's results are saved.
    """
    with devices.job() as job:
        options = common.resolve(flags)
        modules = common.read_modules(file, number)
        if output:
            common.require_one(modules, "--output")
        for module in modules:
            with progress.shown(f"compiling and running {module.name}"):
                runs = job.run(module, flags, functools.partial(devices.arguments_for, module, argument_files, seed))
            if output:
                for device, _, result in runs:
                    if device == 0 or devices.PLACEHOLDER in str(output):
                        array_files.write_results(devices.path_for(output, device), leaves(result))
            runs = job.collected(runs if check or not output else [])
            if runs and len(modules) > 1:
                click.echo(f"{module.name}:")
            if runs and not output:
                _print(module, runs)
            if runs and check:
                with progress.shown(f"checking {module.name}"):
                    _check(module, options, runs)
                click.echo("check passed: the results agree with the reference evaluator")


def _print(module: Module, runs: list[devices.Run]) -> None:
    """An array that is the same on every device is shown once."""
    results = zip(*(leaves(run.result) for run in runs), strict=True)
    for shape, arrays in zip(module.entry.root.shape.leaves(), results, strict=True):
        is_shared = all(array.tobytes() == arrays[0].tobytes() for array in arrays[1:])
        for device, array in enumerate(arrays[:1] if is_shared else arrays):
            place = "" if len(runs) == 1 else "every device: " if is_shared else f"device {device}: "
            label = f"{place}{shape.without_layout()} "
            click.echo(label + np.array2string(array, threshold=64, edgeitems=2, precision=6, prefix=label))


def _check(module: Module, options: Options, runs: list[devices.Run]) -> None:
    if len(runs) == 1:
        expected = [evaluate_module(module, runs[0].arguments)]
    else:
        partitions = grid_of(with_grid(module, options.replicas, options.partitions)).partitions
        placed = with_grid(module, len(runs) // partitions, partitions)
        expected = evaluate_devices(placed, [run.arguments for run in runs])
    for run, wanted in zip(runs, expected, strict=True):
        if difference := disagreement(run.result, wanted):
            place = f" on device {run.device}" if len(runs) > 1 else ""
            raise Error(f"{module.name} disagrees with the reference evaluator{place}: {difference}")
