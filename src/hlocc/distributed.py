"""`hlocc.on_threads` and `hlocc.on_ranks`: one program on several devices."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from hlocc import hlo
from hlocc.compiler import Compilation
from hlocc.errors import ArgumentError, MissingExtraError, UnsupportedError
from hlocc.hlo.devices import Grid, grid_of
from hlocc.hlo.graph import Module
from hlocc.options import Options
from hlocc.runtime.abi import Image
from hlocc.runtime.collectives.team import Team, ThreadedExecutable
from hlocc.runtime.executable import Executable, link
from hlocc.runtime.program import Program

Given = str | bytes | os.PathLike[str] | Module

SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")  # which launchers set


def on_threads(program: Given, **keywords: object) -> ThreadedExecutable:
    """Compile for devices that are threads of this process. One call runs them all."""
    compilation = _compilation(program, keywords)
    return ThreadedExecutable(Team(*_linked(compilation), compilation.options.cache))


def on_ranks(program: Given, communicator: Any = None, **keywords: object) -> Executable:
    """Compile for devices that are the ranks of an mpi4py communicator, by default all. Each calls with its own arrays.

    Every rank must call this. Unless the module or an option states the replicas, there are as many as fill the ranks.
    """
    everyone = world()
    from hlocc.runtime.collectives import ranks  # it needs mpi4py

    communicator = everyone if communicator is None else communicator
    if not isinstance(communicator, type(everyone)) or not communicator:
        raise ArgumentError(f"communicator must be an mpi4py intracommunicator, not {communicator!r}")

    def prepare() -> tuple[Compilation, Image, Program]:
        compilation = _compilation(program, keywords)
        module = compilation.module
        grid = grid_of(module)
        if "replica_count" not in module.annotations:
            grid = Grid(max(grid.replicas, communicator.size // grid.partitions), grid.partitions)
        if grid.size != communicator.size:
            hint = f"start it with mpirun -n {grid.size}, or change the options replicas and partitions"
            raise ArgumentError(f"{module.name} is for {grid}, and the job has {communicator.size}", hint=hint)
        compilation = Compilation(compilation.source, replace(compilation.options, **grid._asdict()))
        return compilation, *_linked(compilation)

    compilation, image, linked = ranks.together(communicator, prepare)
    joined = ranks.join(communicator, image, linked, compilation.options.cache)
    return Executable(image.signature, compilation.listings(), joined)


def world() -> Any:
    """The communicator of all ranks. The first call initialises MPI."""
    try:
        from mpi4py import MPI
    except ModuleNotFoundError:
        raise MissingExtraError("running on MPI ranks", "mpi") from None
    except (ImportError, RuntimeError) as error:
        hint = "install Open MPI or MPICH, as with apt-get install openmpi-bin"
        raise UnsupportedError(f"mpi4py finds no MPI library: {error}", hint=hint) from None
    # Under another MPI's launcher, each process would quietly be a job of its own.
    for started in filter(None, map(os.environ.get, SIZE_VARIABLES)):
        if started != "1" and MPI.COMM_WORLD.size == 1:
            hint = "use that library's mpirun, or name the launcher's library in MPI4PY_LIBMPI"
            raise UnsupportedError(f"{started} ranks were started, but {MPI.get_vendor()[0]} sees one", hint=hint)
    return MPI.COMM_WORLD


def _compilation(program: Given, keywords: dict[str, object]) -> Compilation:
    return Compilation(program if isinstance(program, Module) else hlo.read(program), Options.resolve("cpu", keywords))


def _linked(compilation: Compilation) -> tuple[Image, Program]:
    image = compilation.cached_image()
    program = link(image, compilation.machine, compilation.options.cache)
    if isinstance(program, str):
        raise UnsupportedError(program)
    return image, program
