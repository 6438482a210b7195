"""The passes that every target runs, in order."""

from __future__ import annotations

import dataclasses

from hlocc.hlo.graph import Module
from hlocc.passes.arithmetic import ARITHMETIC
from hlocc.passes.canonical import CANONICAL, EMPTY
from hlocc.passes.control import CONTROL, has_control_flow
from hlocc.passes.convolutions import CONVOLUTIONS
from hlocc.passes.expand import EXPANSIONS, physical_entry, prepare
from hlocc.passes.idioms import IDIOMS
from hlocc.passes.loops import tidy_control_flow
from hlocc.passes.movement import MOVEMENT
from hlocc.passes.rewrite import RuleSet, rewrite_module
from hlocc.passes.sorting import mark_extents_read

SIMPLIFY = RuleSet(
    EMPTY, EXPANSIONS, MOVEMENT, ARITHMETIC, CONTROL, IDIOMS, CONVOLUTIONS, CANONICAL, inlines_calls=True
)


def optimize(module: Module) -> Module:
    """A module of core instructions, without calls, whose entry takes and gives arrays as they lie in memory."""
    module = rewrite_module(prepare(physical_entry(module)), SIMPLIFY)
    if has_control_flow(module.entry):
        module = rewrite_module(dataclasses.replace(module, entry=tidy_control_flow(module.entry)), SIMPLIFY)
    return dataclasses.replace(module, entry=mark_extents_read(module.entry))
