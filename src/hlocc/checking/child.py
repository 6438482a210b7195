"""A child process that calls functions for its parent, so that a crash or a hang is only a result."""

from __future__ import annotations

import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_CALLS_PER_PROCESS = 1000  # Compilers hold on to some memory for each program.
_PATIENCE = 5


class ChildError(Exception):
    """A call that gave no result. Two failures of one `kind` are likely to have one cause."""

    def __init__(self, kind: str, details: str) -> None:
        super().__init__(kind, details)
        self.kind, self.details = kind, details


class Child:
    """The process starts at the first call, and again after it dies.

    A call hangs if it uses `timeout` seconds of processor time, which a busy machine does not bring closer, or if it
    takes several times that long on the clock.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._calls = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The function, its arguments and its result go by pickle."""
        self._calls += 1
        if self._calls % _CALLS_PER_PROCESS == 0:
            self._stop()
        process, connection = self._running or self._start()
        try:
            connection.send((function, arguments))
            if not connection.poll(self._timeout * _PATIENCE):
                self._stop()
                raise ChildError("hang", f"no result after {self._timeout * _PATIENCE:g} seconds")
            reply: Result | ChildError = connection.recv()
        except (EOFError, ConnectionError):
            status = process.wait()
            self._stop()
            if status == -signal.SIGPROF:
                raise ChildError("hang", f"no result after {self._timeout:g} seconds of processor time") from None
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise ChildError(f"crash ({cause})", f"the process ended with {cause}") from None
        if isinstance(reply, ChildError):
            raise reply
        return reply

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        with theirs:
            program = f"from {__name__} import serve; serve({theirs.fileno()}, {self._timeout})"
            process = subprocess.Popen([sys.executable, "-c", program], pass_fds=[theirs.fileno()])
        self._running = process, ours
        return self._running

    def _stop(self) -> None:
        if self._running:
            process, connection = self._running
            self._running = None
            process.kill()
            process.wait()
            connection.close()


def serve(descriptor: int, timeout: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends this process.
    connection = Connection(descriptor)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, timeout)  # Its signal ends the process, even in native code.
        try:
            reply = function(*arguments)
        except Exception as error:
            kind = f"{type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}"
            reply = ChildError(kind, traceback.format_exc())
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(reply)
