"""A profile as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from hlocc.report.profile import Row

_PLACES_SHOWN = 2
_WORDS_WIDTH = 90


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.2f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def total(rows: Sequence[Row], name: str, description: str = "") -> Row:
    """Several rows as one, bound by the limit that accounts for most of their least time."""
    bounds = {row.bound: 0.0 for row in rows}
    for row in rows:
        bounds[row.bound] += row.least_seconds if row.bound else row.seconds  # unknown work may outweigh the rest
    return Row(
        name=name,
        description=description,
        places=list(dict.fromkeys(place for row in rows for place in row.places)),
        tasks=max((row.tasks for row in rows), default=0),
        calls=sum(row.calls for row in rows),
        seconds=sum(row.seconds for row in rows),
        operations=sum(row.operations for row in rows),
        bytes=sum(row.bytes for row in rows),
        least_seconds=sum(row.least_seconds for row in rows),
        bound=max(bounds, key=bounds.__getitem__, default=""),
    )


def by_function(rows: Sequence[Row]) -> list[Row]:
    """Kernels that share their code share a row."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.name, row.description), []).append(row)
    return sorted((total(group, *key) for key, group in groups.items()), key=lambda row: -row.seconds)


RATES_HEADING = f"{'GB/s':>8}{'GFLOP/s':>9}  {'of limit':<11}"


def rates(row: Row) -> str:
    if not row.seconds or not row.bound:  # briefer than the timer can tell, or of unknown work
        return " " * len(RATES_HEADING)
    share = f"{row.least_seconds / row.seconds:4.0%} {row.bound}"
    return f"{row.bytes / row.seconds / 1e9:8.1f}{row.operations / row.seconds / 1e9:9.1f}  {share:<11}"


def lines(rows: Sequence[Row], most: int) -> Iterator[str]:
    """The `most` slowest functions, then the rest together, then all together."""
    rows = by_function(rows)
    whole = total(rows, "all")._replace(places=[], tasks=0)
    if rest := rows[most:]:
        rows[most:] = [total(rest, f"{len(rest)} more")._replace(places=[], tasks=0)]
    yield f"{'time':>10}{'share':>7}{'calls':>9}{'tasks':>6}{RATES_HEADING}  kernel"
    for row in [*rows, whole]:
        share = row.seconds / whole.seconds if whole.seconds else 0
        counts = f"{duration(row.seconds):>10}{share:7.1%}{row.calls:9,}{row.tasks or '':6}"
        places = ", ".join(PurePath(place).name for place in row.places[:_PLACES_SHOWN])
        numbers = f"{counts}{rates(row)}  "
        first, *others = _wrapped("  ".join(filter(None, [row.name, places and f"({places})", row.description])))
        yield numbers + first
        yield from (" " * (len(numbers) + 2) + line for line in others)


def _wrapped(text: str) -> list[str]:
    """Broken only between stages."""
    first, *stages = text.split(" > ")
    wrapped = [first]
    for stage in stages:
        if len(wrapped[-1]) + len(stage) < _WORDS_WIDTH:
            wrapped[-1] += f" > {stage}"
        else:
            wrapped.append(f"> {stage}")
    return wrapped
