"""Packs things that live for a while into one block of memory."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 64
PAGE = 4096


class Lifetime(NamedTuple):
    first: int
    last: int  # included
    bytes: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def spaced(size: int) -> int:
    """Arrays a whole number of pages apart would fight over cache sets when a loop walks them together."""
    return aligned(max(size, 1)) + (5 * ALIGNMENT if size >= PAGE else 0)


def pack(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each, and the size of the block. Each takes the smallest gap that fits when its life starts."""
    offsets, top, size = [0] * len(lifetimes), 0, 0
    gaps: list[tuple[int, int]] = []  # start and end, in order
    living: list[tuple[int, int, int]] = []
    for number in sorted(range(len(lifetimes)), key=lambda k: (lifetimes[k].first, -lifetimes[k].bytes)):
        first, last, wanted = lifetimes[number]
        while living and living[0][0] < first:
            _, start, end = heapq.heappop(living)
            at = bisect.bisect(gaps, (start, end))
            if at < len(gaps) and gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at -= 1
                start = gaps.pop(at)[0]
            if end == top:
                top = start
            else:
                gaps.insert(at, (start, end))
        wanted = spaced(wanted)
        fitting = [(end - start, at) for at, (start, end) in enumerate(gaps) if end - start >= wanted]
        if fitting:
            at = min(fitting)[1]
            start, end = gaps[at]
            gaps[at : at + 1] = [(start + wanted, end)] if start + wanted < end else []
        else:
            start, top = top, top + wanted
        offsets[number], size = start, max(size, top)
        heapq.heappush(living, (last, start, start + wanted))
    return offsets, size
