"""Devices that are MPI ranks. mpi4py sets things up, and the native program then calls MPI itself."""

from __future__ import annotations

import ctypes
import functools
import os
import socket
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

from hlocc.errors import Error
from hlocc.hlo.dtypes import DTYPES
from hlocc.llvm import jit
from hlocc.llvm.template import expand
from hlocc.passes.expand.collectives import Exchange
from hlocc.runtime.abi import Image
from hlocc.runtime.collectives import mpi_calls
from hlocc.runtime.collectives.table import Device
from hlocc.runtime.collectives.watch import Post, watch_of
from hlocc.runtime.library import object_code
from hlocc.runtime.program import Program

T = TypeVar("T")


class RankError(Error):
    """The ranks cannot run together. Every one of them raises it."""


def together(communicator: MPI.Intracomm, work: Callable[[], T]) -> T:
    """Every rank does the work. If any fails, all do, so that none goes on to wait for it."""
    watch = watch_of(communicator)
    try:
        result = work()
    except BaseException as error:
        watch.all_gather(str(error) if isinstance(error, Error) else repr(error))
        raise
    for rank, message in enumerate(watch.all_gather(None)):
        if message is not None:
            raise RankError(f"rank {rank} failed: {message}")
    return result


def join(communicator: MPI.Intracomm, image: Image, program: Program, use_cache: bool) -> Program:
    """The program as this rank runs it. All the ranks must call this together."""
    name, rank, cores = image.signature.name, communicator.rank, os.sched_getaffinity(0)
    watch = watch_of(communicator)
    rows = watch.all_gather((name, image.digest, socket.gethostname(), cores, uuid.uuid4()))
    names, digests, hosts, core_sets, tags = zip(*rows, strict=True)
    for other, digest in enumerate(digests):
        if digest != digests[0]:
            raise RankError(
                f"the ranks have different programs: {names[0]} on rank 0 is not {names[other]} on rank {other}"
            )

    sites, groups = [], []
    for number, exchange in enumerate(Exchange(*row) for row in image.exchanges):
        # With a communicator each, exchanges of different kinds or sizes can never be matched with each other.
        color, members = next((color, group) for color, group in enumerate(exchange.groups) if rank in group)
        place = members.index(rank)
        groups.append(communicator.Split(color, place))
        sites.append(_site(exchange, groups[-1], use_cache))
        needs = [members[place - 1]] if exchange.kind == "shift" else members
        watch.posts[tags[0], number] = Post(f"a {exchange.kind} of {exchange.bytes} bytes in {name}", sites[-1], needs)

    table = (ctypes.c_void_p * len(sites))(*map(ctypes.addressof, sites))
    device: Any = Device(number=rank, sites=ctypes.addressof(table))
    device.pointees = table, sites
    weakref.finalize(device, _free, groups).atexit = False
    neighbours = sum(
        host == hosts[rank] and bool(theirs & cores) for host, theirs in zip(hosts, core_sets, strict=True)
    )
    return program.on_device(device, max(1, min(program.table.threads, len(cores) // neighbours)))


def _site(exchange: Exchange, group: MPI.Comm, use_cache: bool) -> Any:
    group.Set_errhandler(MPI.ERRORS_ARE_FATAL)
    datatype = MPI.Datatype.fromcode(DTYPES[exchange.element].numpy.char) if exchange.element else MPI.BYTE
    return mpi_calls.Site(
        run=_native(use_cache)[exchange.kind],
        communicator=group.handle,
        datatype=datatype.handle,
        operation=MPI.SUM.handle,
        count=exchange.bytes // datatype.size,
        next=(group.rank + 1) % group.size,
        previous=(group.rank - 1) % group.size,
    )


def _free(groups: list[MPI.Comm]) -> None:
    if not MPI.Is_finalized():
        for group in groups:
            group.Free()


@functools.cache
def _native(use_cache: bool) -> dict[str, int]:
    library = ctypes.CDLL(MPI.__file__)  # it finds the symbols of whichever MPI library mpi4py has loaded
    imports = {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in mpi_calls.IMPORTS}
    code = object_code("exchanges between ranks", lambda _: expand(mpi_calls.source(), mpi_calls.Site), use_cache)
    return jit.link_for_good(code, mpi_calls.EXPORTS, imports)
