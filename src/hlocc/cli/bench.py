"""`hlocc bench`."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import click

from hlocc import compiler, hlo
from hlocc.checking.agreement import disagreement
from hlocc.checking.arguments import fill_elided, random_arguments
from hlocc.checking.xla import XlaProgram, text_for_xla
from hlocc.cli import array_files, common, progress
from hlocc.errors import Error
from hlocc.hlo.graph import Module
from hlocc.reference import Value
from hlocc.report import table
from hlocc.report.limits import limits_for
from hlocc.report.profile import profile
from hlocc.report.table import duration

T = TypeVar("T")

# Compiled first, so that starting each compiler is not counted against the module.
_WARM_UP = "HloModule warm_up\nENTRY main {\n x = f32[8] parameter(0)\n ROOT y = f32[8] add(x, x)\n}\n"


class Timing(NamedTuple):
    compile: float
    median: float
    fastest: float
    calls: int
    result: Value
    memory: str

    def __str__(self) -> str:
        run = f"{duration(self.median)} (median of {self.calls:,}; fastest {duration(self.fastest)})"
        return f"compile {duration(self.compile):>10}   run {run}   temporaries {self.memory}"


@click.command()
@click.argument("file", type=Path)
@click.argument("argument_files", metavar="[ARG.npy]...", nargs=-1, type=Path)
@click.option("--against", type=click.Choice(["xla"]), help="Time XLA:CPU too, and compare the results.")
@click.option("--profile", "is_profiled", is_flag=True, help="Time each kernel too, against this machine's limits.")
@click.option("--rows", type=click.IntRange(min=0), default=25, metavar="N", help="Kernels to list. Default: 25.")
@click.option("--seconds", type=click.FloatRange(0, 86400), default=1.0, metavar="S", help="Time to spend on calls.")
@common.seed_flag
@common.module_flag
@common.compiler_flags
def bench(
    file: Path,
    argument_files: tuple[Path, ...],
    against: str | None,
    is_profiled: bool,
    rows: int,
    seconds: float,
    seed: int,
    number: int | None,
    **flags: Any,
) -> None:
    """Time compiling FILE and calling it. Constants written {...} get random values; the cache is off by default."""
    flags["cache"] = flags["cache"] or False
    options = common.resolve(flags)
    if is_profiled and options.target != "cpu":
        raise Error("only programs for the cpu target can be profiled")
    modules = common.read_modules(file, number)
    compiler.compile(_WARM_UP, cache=flags["cache"])
    if against:
        XlaProgram(hlo.parse(hlo.read(_WARM_UP)))
    differences = []
    for module in (fill_elided(module, seed) for module in modules):
        if argument_files:
            arguments = array_files.read_arguments(module, argument_files)
        else:
            arguments = random_arguments(module, seed)
        with progress.shown(f"timing {module.name}"):
            ours = _time_hlocc(module, arguments, seconds, flags)
        click.echo(f"{module.name}\n  hlocc  {ours}")
        difference = None
        if against:
            with progress.shown(f"timing {module.name} on XLA"):
                theirs = _time_xla(module, arguments, seconds)
            click.echo(f"  XLA    {theirs}")
            ratios = f"compile {theirs.compile / ours.compile:.2f}x, run {theirs.median / ours.median:.2f}x"
            click.echo(f"  XLA's time over hlocc's: {ratios}")
            difference = disagreement(ours.result, theirs.result)
        if is_profiled:
            _print_profile(compiler.Compilation(module, options), arguments, seconds, rows)
        if difference:
            differences.append(f"{module.name} disagrees with XLA: {difference}")
    if differences:
        raise Error("\n".join(differences), hint="ask `hlocc run --check`")


def _print_profile(compilation: compiler.Compilation, arguments: list[Value], seconds: float, rows: int) -> None:
    limits = limits_for(compilation.machine.threads)
    click.echo(f"  {limits}")
    for line in table.lines(profile(compilation, arguments, seconds, limits), rows):
        click.echo(line)


def _time_hlocc(module: Module, arguments: list[Value], seconds: float, flags: dict[str, Any]) -> Timing:
    text = hlo.to_text(module)
    executable, compile_seconds = _timed(lambda: compiler.compile(text, **flags))
    call = functools.partial(executable, *arguments)
    if flags["target"] == "cuda":
        from hlocc.runtime.cuda.arrays import finished, to_device

        call = functools.partial(finished, executable, *map(to_device, arguments))
    result = call()
    arena, scratch = executable.temporary_bytes
    memory = f"{arena:,} B, and {scratch:,} B for each thread"
    return Timing(compile_seconds, *_time_calls(call, seconds), result, memory)


def _time_xla(module: Module, arguments: list[Value], seconds: float) -> Timing:
    _, our_share = _timed(lambda: text_for_xla(module))  # XlaProgram starts with this, which is not XLA's work
    program, compile_seconds = _timed(lambda: XlaProgram(module))
    result = program(*arguments)
    call = functools.partial(program.execute, program.put(arguments))
    return Timing(compile_seconds - our_share, *_time_calls(call, seconds), result, f"{program.temporary_bytes:,} B")


def _time_calls(call: Callable[[], object], seconds: float) -> tuple[float, float, int]:
    deadline = time.perf_counter() + seconds
    samples = [_timed(call)[1]]
    while time.perf_counter() < deadline:
        samples.append(_timed(call)[1])
    return statistics.median(samples), min(samples), len(samples)


def _timed(action: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = action()
    return result, time.perf_counter() - start
