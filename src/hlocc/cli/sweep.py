"""`hlocc sweep`."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

from hlocc import compiler
from hlocc.checking import math_sweep
from hlocc.checking.math_sweep import FUNCTIONS, TYPES, Reference
from hlocc.cli import common, progress
from hlocc.errors import Error
from hlocc.hlo.dtypes import F32, DType

_SAMPLES = {"f32": 4_000_000, "f64": 100_000, "c64": 200_000, "c128": 10_000}  # mpmath is slow


@click.command()
@click.argument("opcodes", nargs=-1, type=click.Choice(list(FUNCTIONS)), metavar="[OPCODE]...")
@click.option("--type", "types", multiple=True, type=click.Choice(list(TYPES)), help="May be repeated. Default: all.")
@click.option("--stride", type=click.IntRange(1, 1 << 14), default=1, metavar="N", help="Try every Nth f32 only.")
@click.option("--samples", type=click.IntRange(1, 10**8), metavar="N", help="Default: 4,000,000 in f32, or fewer.")
@click.option("--against", type=click.Choice(["xla"]), help="Measure XLA too, on the samples and our worst inputs.")
@common.seed_flag
@common.compiler_flags
def sweep(
    opcodes: tuple[str, ...],
    types: tuple[str, ...],
    stride: int,
    samples: int | None,
    against: str | None,
    seed: int,
    **flags: Any,
) -> None:
    """Measure the errors of math functions (by default, all), and fail if one is beyond its bound.

    Functions of one f32 are tried on every input, and the rest on random samples.
    """
    common.resolve(flags)
    heading = f"{'function':<22}{'type':<5}{'bound':>6}{'ulps':>9}{'eps':>9}"
    click.echo(heading + (f"{'XLA ulps':>10}{'XLA eps':>10}" if against else "") + "  worst at")
    beyond = []
    wanted = [(opcode, TYPES[name]) for opcode in opcodes or FUNCTIONS for name in types or TYPES]
    measured = [pair for pair in wanted if math_sweep.is_measured(*pair)]
    with progress.shown("sweeping", "functions", len(measured)) as bar:
        for opcode, dtype in measured:
            arguments = math_sweep.samples(opcode, dtype, samples or _SAMPLES[dtype.name], seed)
            if dtype is F32 and len(arguments) == 1:
                arguments = [np.concatenate([*arguments, math_sweep.hardest_f32(opcode, stride, **flags)])]
            row, is_within = _row(opcode, dtype, Reference(opcode, arguments), against, flags)
            bar.echo(row)
            bar.advance()
            if not is_within:
                beyond.append(f"{dtype} {opcode}")
    if beyond:
        raise Error(f"beyond the bound: {', '.join(beyond)}")


def _row(
    opcode: str, dtype: DType, reference: Reference, against: str | None, flags: dict[str, Any]
) -> tuple[str, bool]:
    """A row of the table, and whether it is within its bound."""
    arguments, bound = reference.arguments, math_sweep.bound(opcode, dtype)
    module = math_sweep.program(opcode, arguments)
    ours = reference.errors(compiler.compile(module, **flags)(*arguments))
    row = f"{opcode:<22}{dtype.name:<5}{bound:>6g}{ours.ulps:>9.3f}{ours.epsilons:>9.3f}"
    if against:
        got = math_sweep.run_on_xla(opcode, arguments)
        theirs = ["-"] * 2 if got is None else [f"{e:.3g}" for e in reference.errors(got, only_moderate=True)[:2]]
        row += "".join(column.rjust(10) for column in theirs)
    return f"{row}  {', '.join(map(str, ours.at))}", bool(ours.ulps <= bound)
