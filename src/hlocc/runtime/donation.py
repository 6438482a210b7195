"""Which of a caller's arrays a program may write its results over."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from hlocc.errors import ArgumentError
from hlocc.hlo.attributes import Array
from hlocc.runtime.abi import Signature


def donated_results(signature: Signature, leaves: Sequence[Array], positions: Iterable[int]) -> dict[int, Array]:
    """By result, the leaves of the arguments at `positions` that are safe to update in place."""
    offered, donated = _leaf_numbers(signature, positions), {}
    for result, argument in signature.aliases.items():
        if argument in offered and _may_overwrite(leaves, argument):
            offered.remove(argument)
            donated[result] = leaves[argument]
    return donated


def _leaf_numbers(signature: Signature, positions: Iterable[int]) -> set[int]:
    counts = (sum(1 for _ in shape.leaves()) for shape in signature.parameters)
    spans = dict(enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))))
    try:
        return {leaf for position in positions for leaf in range(*spans[position])}
    except (KeyError, TypeError):
        raise ArgumentError(f"donate takes a tuple of positions below {len(spans)}, not {positions!r}") from None


def _may_overwrite(leaves: Sequence[Array], argument: int) -> bool:
    array = leaves[argument]
    others = (other for number, other in enumerate(leaves) if number != argument)
    return array.flags.writeable and not any(np.may_share_memory(array, other) for other in others)
