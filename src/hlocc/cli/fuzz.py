"""`hlocc fuzz`."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path

import click

from hlocc.checking import differential
from hlocc.checking.graphs import random_case
from hlocc.checking.parser_fuzz import fuzz_parser
from hlocc.cli import array_files, common, progress
from hlocc.errors import Error
from hlocc.options import flag_for

_PARSER_SAMPLES = 200


def _names(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    return [name for name in text.split(",") if name]


@click.command()
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="The first program's number.")
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="Stop after this many programs.")
@click.option("--seconds", type=click.FloatRange(min=0), metavar="S", help="Stop after this long.")
@click.option("--ops", default="", callback=_names, metavar="A,B", help="Make programs about these opcodes.")
@click.option("--types", default="", callback=_names, metavar="A,B", help="Make programs about these element types.")
@click.option(
    "--xla",
    type=click.FloatRange(0, 1),
    default=0.0,
    metavar="SHARE",
    help="Also compare the evaluator with XLA on this share of programs. Needs the jax extra.",
)
@click.option("--findings", type=click.IntRange(min=1), default=10, metavar="N", help="Stop at this many. Default: 10.")
@click.option("--output", "-o", type=Path, default="fuzz-findings", metavar="DIR", help="Default: fuzz-findings.")
@click.option("--target", type=click.Choice(["cpu", "cuda"]), default="cpu", help="With cuda, on an emulated GPU.")
@click.option("--parser", is_flag=True, help="Feed damaged text to the parser instead.")
def fuzz(
    seed: int,
    count: int | None,
    seconds: float | None,
    ops: list[str],
    types: list[str],
    xla: float,
    findings: int,
    output: Path,
    target: str,
    parser: bool,
) -> None:
    """Compile random programs in many ways and compare their results with the reference evaluator's.

    Each program that fails is shrunk and saved. Without a limit, it runs until Ctrl-C.
    """
    if parser:
        return _fuzz_parser(seed, count, seconds, output)
    tested, found = 0, 0
    with suppress(KeyboardInterrupt), progress.shown("fuzzing", "programs", count) as bar:
        for outcome in differential.run(seed, count, seconds, ops, types, xla, target=target):
            tested += 1
            for finding in outcome.findings:
                found += 1
                path = output / f"seed_{outcome.seed}_{finding.contestant.lower()}.hlo"
                _save(finding, path)
                bar.echo(f"{path}: {finding.problem.kind}: {finding.problem.details.strip().splitlines()[-1]}")
            bar.advance(f"{found} failed")
            if found >= findings:
                break
    _conclude(f"{tested} programs, {found} failed", found)


def _fuzz_parser(seed: int, count: int | None, seconds: float | None, output: Path) -> None:
    texts = [random_case(seed + number).text for number in range(_PARSER_SAMPLES)]
    with progress.shown("fuzzing the parser"):
        report = fuzz_parser(math.inf if seconds is None else seconds, seed, texts, count)
    for number, (text, trace) in enumerate(report.failures):
        path = output / f"parser_{seed}_{number}.hlo"
        _write(path, text)
        click.echo(f"{path}:\n{trace}")
    failed = len(report.failures)
    _conclude(f"{report.accepted} texts accepted, {report.refused} refused, {failed} failed", failed)


def _conclude(summary: str, failed: int) -> None:
    click.echo(summary)
    if failed:
        click.get_current_context().exit(1)


def _save(finding: differential.Finding, path: Path) -> None:
    """The program opens with the problem and a command that shows it. Its arguments lie beside it."""
    case, problem, arguments_path = finding.case, finding.problem, path.with_suffix(".npz")
    flags = [f"{flag_for(name)}={value}" for name, value in case.options.items()]
    command = " ".join(["hlocc run --check", *flags, str(path), str(arguments_path)])
    _write(path, "".join(f"// {line}\n" for line in [problem.kind, *problem.details.splitlines(), command]) + case.text)
    array_files.write_results(arguments_path, case.arguments)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make {path.parent}: {error.strerror}") from None
    with common.output_file(path) as file:
        file.write(text.encode(errors="backslashreplace"))
