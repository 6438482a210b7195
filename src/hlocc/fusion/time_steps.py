"""A stencil loop over more than the caches hold takes several steps on each trip.

The steps then fuse, with margins, into one kernel, and each tile goes through all of them while it is in cache.
"""

from __future__ import annotations

from hlocc.fusion.staging import has_generator
from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, post_order
from hlocc.machine import Machine
from hlocc.passes.control import Loop, edit_control_flow, with_bodies
from hlocc.passes.loops import trip_count

MAX_BODY = 100  # instructions
LARGE_STATE = 48  # times the size of L2; from the last-level cache, steps are as fast one by one


def block_time_steps(computation: Computation, machine: Machine) -> Computation:
    def edit(old: Instruction, new: Instruction) -> tuple[Instruction, Instruction]:
        new = with_bodies(new, lambda body: block_time_steps(body, machine))
        is_large = sum(shape.bytes for shape in new.shape.leaves()) >= LARGE_STATE * machine.l2_bytes
        if old.opcode != "while" or not is_large or "independent_trips" in old.attributes:
            return new, new
        loop = Loop.open(new)
        trips, body = trip_count(loop) or 1, post_order(loop.body.results, known=loop.slots)
        steps = next((steps for steps in (4, 3, 5, 2) if trips % steps == 0), 1)
        is_stencil = all(
            (has_generator(x) and x.opcode not in ("gather", "transpose")) or x.opcode == "constant" for x in body
        )
        if steps == 1 or old.has_effect or len(body) > MAX_BODY or not is_stencil:
            return new, new
        once = loop.body
        for _ in range(steps - 1):
            loop.body = once.substituted(dict(zip(loop.slots, loop.body.results, strict=True)))
        blocked, finals = loop.close(range(len(loop.slots)), {})
        return blocked, ops.make_tuple(finals)

    return edit_control_flow(computation, edit)
