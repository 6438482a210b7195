"""Which stages of a kernel ask for the next tile's inputs.

The processor fetches ahead only along a few streams, and only while they are being read. A tile that reads in its
first stage and computes in the rest would otherwise wait for memory.
"""

from __future__ import annotations

from hlocc.fusion import cost
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.placement import position_in
from hlocc.fusion.stage import Kind, Stage
from hlocc.hlo.graph import Instruction
from hlocc.machine import Machine

# In sizes of L2. From the last-level cache, a kernel that does little but load is faster left alone.
FAR, FAR_IF_LIGHT = 16, 64
LIGHT_OPERATIONS = 8


def distances(kernel: Kernel, machine: Machine) -> dict[Stage, dict[Instruction, int]]:
    """For each large input, the busiest stage that walks it, and how many elements further on the next tile's are."""
    found: dict[Stage, dict[Instruction, int]] = {}
    if not kernel.grid or len(kernel.stages) == 1:
        return found
    least = FAR_IF_LIGHT if sum(map(cost.operations, kernel.stages)) <= LIGHT_OPERATIONS else FAR
    far = {x for x in kernel.inputs if least <= x.shape.bytes / machine.l2_bytes <= kernel.tiles / 4}
    axis = kernel.grid[-1]
    walkers = (stage for stage in kernel.stages if stage.kind is Kind.LOOP and stage in axis.positions and far)
    for stage in sorted(walkers, key=cost.operations, reverse=True):
        for array, at in stage.loads:
            if array in far and array.size == stage.points:
                far.remove(array)
                if step := position_in(array.shape, at).stride(stage.variables[axis.positions[stage]]):
                    found.setdefault(stage, {})[array] = step * axis.tile
    return found
