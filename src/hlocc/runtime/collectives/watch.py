"""Ends an MPI job whose ranks would otherwise wait for ever.

The launcher sees a rank that is killed. It does not see one that leaves early, since that rank waits for the others in
MPI_Finalize; nor ranks that wait in different collectives. So a rank tells the others how far it has come when it
leaves, and when it has waited for a while. From these reports each can prove that its wait will never end. A peer that
is only slow is never taken for a dead one, so there is no timeout to choose.
"""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from mpi4py import MPI

_LOOK_SECONDS = 0.25
_FAREWELL_SECONDS = 0.005
_WATCH = MPI.Comm.Create_keyval()


class Post(NamedTuple):
    """One exchange of one program, as this rank takes part in it."""

    name: str
    site: Any
    needs: Sequence[int]  # the ranks without whose data it cannot finish


class Wait(NamedTuple):
    key: Hashable
    steps: int
    name: str
    needs: Sequence[int]


class Report(NamedTuple):
    steps: dict[Hashable, int]
    wait: Wait | None  # None: the rank has left


def abort(message: str) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.write(f"{message}\n")
    sys.stderr.flush()
    time.sleep(_LOOK_SECONDS)  # a launcher may drop what it has not yet passed on
    MPI.COMM_WORLD.Abort(1)


def hopeless(rank: int, reports: dict[int, Report]) -> str | None:
    """Why the wait of `rank` cannot end, if it cannot: it depends on a rank that has left, or on itself.

    An old report does no harm: its rank cannot leave that wait before those it needs have come to it.
    """
    first, pending, seen = reports[rank].wait, [rank], {rank}
    assert first
    while pending:
        wait = reports[pending.pop()].wait
        assert wait
        for other in wait.needs:
            if other not in reports or reports[other].steps.get(wait.key, 0) >= wait.steps:
                continue
            if not reports[other].wait:
                return f"rank {rank} waits in {first.name}, but rank {other} has left"
            if other == rank:
                return f"rank {rank} waits in {first.name}, while ranks that it needs wait for it in {wait.name}"
            if other not in seen:
                seen.add(other)
                pending.append(other)
    return None


class Watch:
    """Watches the exchanges in `posts`, whose keys are the same on all the ranks of a communicator."""

    def __init__(self, communicator: MPI.Intracomm) -> None:
        self._communicator, self._meetings = communicator.Dup(), SimpleNamespace(steps=0)
        self.posts: dict[Hashable, Post] = {
            "meetings": Post("a meeting of all ranks", self._meetings, range(communicator.size))
        }
        self._reports: dict[int, Report] = {}
        self._sends: list[MPI.Request] = []
        self._is_leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hlocc-mpi-watch", daemon=True)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread.start()
        # MPI_Finalize starts by deleting these attributes. When Python exits, it is called too late to run Python.
        self._key = MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        MPI.COMM_SELF.Set_attr(self._key, None)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        if not MPI.Is_finalized():
            MPI.COMM_SELF.Delete_attr(self._key)

    def all_gather(self, value: object) -> list[Any]:
        """Every rank's value. This wait is watched too."""
        self._meetings.steps += 1
        values = self._communicator.allgather(value)
        self._meetings.steps += 1
        return values

    def _report(self) -> Report:
        posts = self.posts.copy()
        steps = {key: post.site.steps for key, post in posts.items()}
        waits = (Wait(key, count, posts[key].name, posts[key].needs) for key, count in steps.items() if count % 2)
        return Report(steps, next(waits, None))

    def _watch(self) -> None:
        rank, before, told = self._communicator.rank, None, None
        while not self._is_leaving.wait(_LOOK_SECONDS):
            self._listen()
            report = self._report()
            if report.wait and report == before:  # so its counts were all true at one moment
                if report != told:
                    self._tell(told := report)
                if reason := hopeless(rank, self._reports | {rank: report}):
                    abort(f"error: {reason}")
            before = report

    def _tell(self, report: Report) -> None:
        others = (rank for rank in range(self._communicator.size) if rank != self._communicator.rank)
        self._sends = [send for send in self._sends if not send.Test()]
        self._sends += [self._communicator.isend(report, rank) for rank in others]

    def _listen(self) -> None:
        status = MPI.Status()
        while message := self._communicator.improbe(status=status):
            self._reports[status.source] = message.recv()

    def _leave(self) -> None:
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):  # the traceback has been printed
            abort(f"error: rank {self._communicator.rank} ended with an exception")
        self._is_leaving.set()
        if self._thread.ident:
            self._thread.join()
        self._tell(self._report()._replace(wait=None))
        while sum(not report.wait for report in self._reports.values()) < self._communicator.size - 1:
            time.sleep(_FAREWELL_SECONDS)
            self._listen()
        MPI.Request.Waitall(self._sends)


def watch_of(communicator: MPI.Intracomm) -> Watch:
    """The first time, all its ranks must ask."""
    if communicator.Get_attr(_WATCH) is None:
        communicator.Set_attr(_WATCH, Watch(communicator))
    watch: Any = communicator.Get_attr(_WATCH)
    assert isinstance(watch, Watch)
    return watch
