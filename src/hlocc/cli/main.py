"""The `hlocc` command. A subcommand's module is imported only when it runs, so that `--help` is quick."""

from __future__ import annotations

import importlib
from typing import Any

import click

from hlocc.errors import Error
from hlocc.options import near_misses

# Each is the click command of the same name in the module of the same name.
_COMMANDS = {
    "run": "Compile a module and run it.",
    "emit": "Print a module at one stage of compiling.",
    "build": "Compile a module to a library with a C header.",
    "bench": "Time compiling and running a module.",
    "explain": "Write a web page that shows what a module compiles to.",
    "fuzz": "Compare compiled random programs with the evaluator.",
    "sweep": "Measure the math functions' errors in ulps.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in _COMMANDS:
            hint = near_misses(cmd_name, _COMMANDS)
            raise click.UsageError(f"no such command {cmd_name!r}" + (f"; {hint}" if hint else ""), ctx)
        command: click.Command = getattr(importlib.import_module(f"hlocc.cli.{cmd_name}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            click.echo(error if error.at else f"error: {error}", err=True)
        except MemoryError as error:
            click.echo(f"error: out of memory: {error}", err=True)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:  # standard output may be a file on a full disk
            click.echo(f"error: {error}", err=True)
        ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hlocc")
def main() -> None:
    """Compile XLA's HLO to native code."""
