"""A line on standard error that shows a long command at work. It appears after a second, and only on a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from tqdm import tqdm

DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.25


class Progress:
    def __init__(self, bar: tqdm[NoReturn] | None) -> None:
        self._bar = bar

    def advance(self, note: str = "") -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update()

    def echo(self, line: str) -> None:
        """Print to standard output without running into the bar."""
        if self._bar is not None:
            self._bar.clear()
        click.echo(line)


@contextmanager
def shown(doing: str, unit: str | None = None, total: int | None = None) -> Iterator[Progress]:
    """Without a unit to count, only the time so far is shown."""
    if not sys.stderr.isatty():
        yield Progress(None)
        return
    from tqdm import tqdm  # slow to load

    form = None if unit else "{desc} [{elapsed}]"
    bar = tqdm(desc=doing, total=total, unit=f" {unit}", bar_format=form, delay=DELAY_SECONDS, miniters=0, leave=False)
    is_over = threading.Event()

    def keep_time() -> None:
        while not is_over.wait(_REDRAW_SECONDS):
            bar.update(0)

    clock = threading.Thread(target=keep_time, name="hlocc-progress", daemon=True)
    clock.start()
    try:
        yield Progress(bar)
    finally:
        is_over.set()
        clock.join()
        bar.close()
