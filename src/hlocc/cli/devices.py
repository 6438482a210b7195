"""Where `hlocc run` runs a module: on one device, on several threads, or on the ranks of the MPI job that it is in."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hlocc import compiler, distributed
from hlocc.checking.arguments import random_arguments
from hlocc.cli import array_files
from hlocc.errors import Error
from hlocc.hlo import devices
from hlocc.hlo.graph import Instruction, Module
from hlocc.options import Options
from hlocc.reference import Value

PLACEHOLDER = "{device}"
_LAUNCHER_VARIABLES = (*distributed.SIZE_VARIABLES, "PMIX_RANK")


class Run(NamedTuple):
    """What one device took and gave."""

    device: int
    arguments: list[Value]
    result: Value


class Job:
    """The devices of this process."""

    def run(self, module: Module, flags: dict[str, Any], arguments_for: Callable[[int], list[Value]]) -> list[Run]:
        options = Options.resolve(flags["target"], flags)
        grid = devices.grid_of(devices.with_grid(module, options.replicas, options.partitions))
        # XLA's header counts the partitions before there are any, when the module is still one whole program.
        is_whole = not (devices.device_ops(module) or options.replicas or options.partitions)
        if is_whole or grid.size == 1:
            executable = compiler.compile(module, **flags)
            return [Run(0, given := arguments_for(0), executable(*given))]
        on_threads = distributed.on_threads(module, **flags)
        arguments = list(map(arguments_for, range(grid.size)))
        return list(map(Run, range(grid.size), arguments, on_threads(*arguments)))

    def collected(self, runs: list[Run]) -> list[Run]:
        """The runs of all devices, in the process that reports on them, and none in any other."""
        return runs


class _Rank(Job):
    def __init__(self) -> None:
        self.world = distributed.world()

    def run(self, module: Module, flags: dict[str, Any], arguments_for: Callable[[int], list[Value]]) -> list[Run]:
        executable = distributed.on_ranks(module, **flags)
        return [Run(self.world.rank, given := arguments_for(self.world.rank), executable(*given))]

    def collected(self, runs: list[Run]) -> list[Run]:
        from hlocc.runtime.collectives.watch import watch_of

        watch_of(self.world).all_gather(None)  # this wait, unlike the next, ends if a rank never comes
        return [run for each in self.world.gather(runs) or () for run in each]


@contextmanager
def job() -> Iterator[Job]:
    """Under MPI, an error on one rank ends them all."""
    if not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        yield Job()
        return
    rank = _Rank()
    from hlocc.runtime.collectives.watch import abort

    try:
        yield rank
    except (Error, MemoryError) as error:
        abort(f"rank {rank.world.rank}: {error if getattr(error, 'at', None) else f'error: {error}'}")


def path_for(path: Path, device: int) -> Path:
    return Path(str(path).replace(PLACEHOLDER, str(device)))


def arguments_for(module: Module, files: tuple[Path, ...], seed: int, device: int) -> list[Value]:
    """Random arguments differ from device to device, save those that the module says are replicated."""
    if files:
        return array_files.read_arguments(module, [path_for(path, device) for path in files])
    shared = random_arguments(module, seed)
    own = random_arguments(module, seed + device) if device else shared
    return [(shared if _is_replicated(each) else own)[n] for n, each in enumerate(module.entry.parameters)]


def _is_replicated(parameter: Instruction) -> bool:
    notes = dict(parameter.origin.annotations) if parameter.origin else {}
    return notes.get("sharding") == "{replicated}" or "false" not in notes.get("parameter_replication", "false")
