"""Devices that are threads of this process."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import CFUNCTYPE, addressof, c_bool, c_int32, c_int64, c_void_p, py_object
from typing import Any

from hlocc.errors import ArgumentError, UnsupportedError
from hlocc.hlo.devices import Grid
from hlocc.llvm import host, jit
from hlocc.llvm.template import expand
from hlocc.options import MAX_THREADS
from hlocc.passes.expand.collectives import Exchange
from hlocc.runtime.abi import Image
from hlocc.runtime.collectives import launch, shared_memory
from hlocc.runtime.collectives.table import STOPPED
from hlocc.runtime.library import object_code
from hlocc.runtime.program import Program

_PATIENCE = 2000  # turns of spinning, about what sleeping and waking would cost
_Arrivals = c_int64 * 16  # a count, with a pair of cache lines to itself
_Work = CFUNCTYPE(c_void_p, py_object, c_int64)
_run_device = _Work(lambda run, number: int(not run(number)))


@functools.cache
def native(use_cache: bool) -> dict[str, int]:
    def source(architecture: str) -> str:
        return expand(shared_memory.source(architecture), *shared_memory.STRUCTURES)

    return jit.link_for_good(object_code("exchanges between threads", source, use_cache), shared_memory.EXPORTS, {})


class Team:
    """The tables that the devices share, and the program as each of them runs it."""

    def __init__(self, image: Image, program: Program, use_cache: bool) -> None:
        self.name, self.grid, self.code = image.signature.name, Grid(*image.grid), native(use_cache)
        size = self.grid.size
        if size > MAX_THREADS:
            raise UnsupportedError(f"{self.name} is for {self.grid}, and one process has at most {MAX_THREADS}")
        self._members: Any = (launch.Member * size)()
        # Without a core each, a thread that spins only keeps out the one that it waits for.
        patience = _PATIENCE if size <= host.usable_cores() else 0
        self._table = launch.Team(patience=patience, members=addressof(self._members), size=size)
        self.address = addressof(self._table)
        self._kept: list[Any] = []
        sites = [self._sites(Exchange(*exchange)) for exchange in image.exchanges]
        for number, member in enumerate(self._members):
            member.team, member.device.number = self.address, number
            member.device.sites = self._keep((c_void_p * len(sites))(*(site[number] for site in sites)))
        # One device at a time gets the pool's workers, and it leaves a core for each of the others.
        threads = max(1, program.table.threads - size + 1)
        self.programs = [program.on_device(member.device, threads) for member in self._members]

    def _keep(self, table: Any) -> int:
        self._kept.append(table)
        return addressof(table)

    def _sites(self, exchange: Exchange) -> dict[int, int]:
        sites = {}
        for group in exchange.groups:
            members = [addressof(self._members[number]) for number in group]
            shared = {"group": self._keep((c_void_p * len(group))(*members)), "arrivals": self._keep(_Arrivals())}
            for place, number in enumerate(group):
                site = shared_memory.Site(
                    run=self.code["exchange"],
                    move=self.code[exchange.kind if len(group) > 1 else "gather"],
                    add=self.code.get(f"add_{exchange.element}"),
                    team=self.address,
                    member=members[place],
                    size=len(group),
                    place=place,
                    bytes=exchange.bytes,
                    **shared,
                )
                sites[number] = self._keep(site)
        return sites


class ThreadedExecutable:
    """`executable(arguments_0, arguments_1, ...)` takes a sequence of arguments for each device, and lists results."""

    def __init__(self, team: Team) -> None:
        self._team, self.grid = team, team.grid
        self._functions = [program.function() for program in team.programs]
        self._begin = CFUNCTYPE(c_int32, c_void_p, _Work, py_object, c_int32)(team.code["hlocc_team_begin"])
        self._wait = CFUNCTYPE(c_bool, c_void_p)(team.code["hlocc_team_wait"])
        self._stop, self._end = (CFUNCTYPE(None, c_void_p)(team.code[f"hlocc_team_{n}"]) for n in ("stop", "end"))

    def __call__(self, *arguments: Sequence[Any], **keywords: Any) -> list[Any]:
        if len(arguments) != self.grid.size or not all(isinstance(each, tuple | list) for each in arguments):
            raise ArgumentError(f"{self._team.name} takes a tuple or list of arguments for each of {self.grid}")
        team, results, errors = self._team.address, list[Any](arguments), list[BaseException]()

        def run(number: int) -> bool:
            try:
                results[number] = self._functions[number](*arguments[number], **keywords)
            except BaseException as error:
                error.add_note(f"on device {number}")
                errors.append(error)
                return False
            return True

        try:
            status = self._begin(team, _run_device, run, STOPPED)
            while not self._wait(team):
                pass  # Python now handles any signal
        except BaseException:
            self._stop(team)
            raise
        finally:
            self._end(team)
        if status:
            self._team.programs[0].table.fail(status)
        if errors:
            raise errors[0]
        return results
