"""Groups of stages, kept in an order that they can run in however they are merged."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from hlocc.fusion.kernel import Axis
from hlocc.fusion.stage import Stage

MAX_SEARCH = 200  # groups to look through for a cycle; past that the merge is given up, which keeps the pass linear

Position = tuple[int, ...]  # compared as words are, so that there is always room after one


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    axes: list[Axis]
    work: int
    position: Position = ()
    producers: set[Group] = field(default_factory=set)
    consumers: set[Group] = field(default_factory=set)


class Order:
    """Every group's position is after those of its producers."""

    def __init__(self) -> None:
        self._newest = itertools.count(-1, -1)

    @staticmethod
    def between(a: Group, b: Group, most: int) -> set[Group]:
        """The groups before `b` that depend on `a`, unless there are more than `most`."""
        return (_reached(a.consumers - {b}, b.position, most + 1) or set()) - {b}

    def merge(self, a: Group, b: Group, merged: Group) -> bool:
        """Put `merged` in place of two groups, unless some other group must run between them."""
        producers, consumers = (a.producers | b.producers) - {a, b}, (a.consumers | b.consumers) - {a, b}
        anchor = max([min(a.position, b.position), *(producer.position for producer in producers)])
        displaced = _reached(consumers, anchor)
        if displaced is None or not displaced.isdisjoint(producers):
            return False
        slot = (*anchor, next(self._newest))
        for rank, group in enumerate([merged, *sorted(displaced, key=lambda group: group.position)]):
            group.position = (*slot, rank)
        merged.producers, merged.consumers = producers, consumers
        for neighbours in [*(each.consumers for each in producers), *(each.producers for each in consumers)]:
            neighbours -= {a, b}
            neighbours.add(merged)
        return True


def _reached(starts: Iterable[Group], limit: Position, most: int = MAX_SEARCH) -> set[Group] | None:
    """The groups up to position `limit` that are in `starts` or depend on them; None if there are too many."""
    found: set[Group] = set()
    pending = list(starts)
    while pending:
        group = pending.pop()
        if group.position <= limit and group not in found:
            found.add(group)
            pending += group.consumers
            if len(found) > most:
                return None
    return found
