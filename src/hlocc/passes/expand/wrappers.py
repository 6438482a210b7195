"""Ops that only order, place or wrap other work. A program has no such concerns until it is scheduled."""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.hlo.patterns import ANNOTATION_TARGETS
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import build, zeros
from hlocc.passes.expand.refusals import UNPARTITIONED
from hlocc.passes.expand.registry import EXPANSIONS


@EXPANSIONS.on("copy", "opt-barrier", "domain", "add-dependency", "async-update", "all-reduce-done")
def drop_wrapper(wrapper: Instruction) -> Instruction:
    """Effects keep their order without these: a computation lists them."""
    return wrapper.operands[0]


@EXPANSIONS.on("after-all")
def expand_to_zeros(instruction: Instruction) -> Instruction:
    return zeros(instruction.shape)


@EXPANSIONS.on("fusion")
def fusion_to_call(fusion: Instruction) -> Instruction:
    return build("call", fusion.shape, fusion.operands, to_apply=fusion["calls"])


def _started(start: Instruction, result: Instruction) -> Instruction:
    """An asynchronous op is done once it starts. Its tuple holds the operands, the result, and unread context."""
    given, _, *context = start.shape.elements
    return ops.make_tuple([_own_operands(start, given), result, *map(zeros, context)])


@EXPANSIONS.on("async-start")
def expand_async_start(start: Instruction) -> Instruction:
    return _started(start, build("call", start.shape.elements[1], start.operands, to_apply=start["calls"]))


@EXPANSIONS.on("copy-start")
def expand_transfer_start(start: Instruction) -> Instruction:
    return _started(start, _own_operands(start, start.shape.elements[1]))


@EXPANSIONS.on("async-done", "copy-done", "all-gather-done", "collective-permute-done")
def expand_done(done: Instruction) -> Instruction:
    return ops.element(done.operands[0], 1)


def _own_operands(instruction: Instruction, shape: Shape) -> Instruction:
    """The operands, in the tuples of `shape`. Only what marks the shards of an array changes dimensions."""
    sent = [leaf for operand in instruction.operands for leaf in ops.leaves(operand)]
    if [leaf.dims for leaf in sent] != [leaf.dims for leaf in shape.leaves()]:
        raise UNPARTITIONED.error(instruction)
    return ops.nest(shape, sent)


@EXPANSIONS.on("custom-call")
def drop_annotation(call: Instruction) -> Instruction | None:
    return _own_operands(call, call.shape) if call["custom_call_target"] in ANNOTATION_TARGETS else None
