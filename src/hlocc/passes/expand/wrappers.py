"""Ops that only order, place or wrap other work. A program has no such concerns until it is scheduled."""

from __future__ import annotations

import re

from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import build, pick, take, zeros
from hlocc.passes.expand.refusals import SEVERAL_DEVICES
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term

ANNOTATION_TARGETS = frozenset(
    {
        "Sharding",
        "SPMDFullToShardShape",
        "SPMDShardToFullShape",
        "LayoutConstraint",
        "MoveToDevice",
        "MoveToHost",
        "annotate_device_placement",
        "xla.sdy.FuncResultSharding",
        "xla.sdy.GlobalToLocalShape",
        "xla.sdy.LocalToGlobalShape",
    }
)


@EXPANSIONS.on("copy", "opt-barrier", "domain", "add-dependency", "async-update", "all-reduce-done")
def drop_wrapper(wrapper: Instruction) -> Instruction:
    """Effects keep their order without these: a computation lists them."""
    return wrapper.operands[0]


@EXPANSIONS.on("after-all", "replica-id", "partition-id")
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


@EXPANSIONS.on("copy-start", "all-gather-start")
def expand_transfer_start(start: Instruction) -> Instruction:
    return _started(start, _own_operands(start, start.shape.elements[1]))


@EXPANSIONS.on("async-done", "copy-done", "all-gather-done", "collective-permute-done")
def expand_done(done: Instruction) -> Instruction:
    return ops.element(done.operands[0], 1)


def _own_operands(instruction: Instruction, shape: Shape) -> Instruction:
    """The operands, in the tuples of `shape`. On one device, that is all that an exchange can deliver."""
    sent = [leaf for operand in instruction.operands for leaf in ops.leaves(operand)]
    same_dims = [leaf.dims for leaf in sent] == [leaf.dims for leaf in shape.leaves()]
    if not same_dims or not _names_one_device(instruction.attributes.get("replica_groups", "{}")):
        raise SEVERAL_DEVICES.error(instruction)
    return ops.nest(shape, sent)


def _names_one_device(groups: str) -> bool:
    """Groups are lists of ids, such as {{0,1},{2,3}}, or else begin with their count and size: [2,2]<=[4]."""
    if groups.startswith("{"):
        return not re.search("[1-9]", groups)
    return all(size == "1" for size in re.findall(r"(?<=[\[,=])\s*(\d+)", groups.partition("]")[0]))


@EXPANSIONS.on("all-gather", "all-reduce", "all-reduce-start", "all-to-all", "collective-broadcast", "reduce-scatter")
def expand_collective(collective: Instruction) -> Instruction:
    return _own_operands(collective, collective.shape)


@EXPANSIONS.on("collective-permute", "collective-permute-start")
def expand_permute(permute: Instruction) -> Instruction:
    """A replica that nothing is sent to gets zeros."""
    pairs, is_start = permute["source_target_pairs"], permute.opcode.endswith("start")
    if any(pair != (0, 0) for pair in pairs):
        raise SEVERAL_DEVICES.error(permute)
    shape = permute.shape.elements[1] if is_start else permute.shape
    received = _own_operands(permute, shape) if pairs else zeros(shape)
    return _started(permute, received) if is_start else received


@EXPANSIONS.on("ragged-all-to-all")
def expand_ragged_exchange(exchange: Instruction) -> Instruction:
    """Each run of rows goes from its place in the input to its place in the output."""
    source, output, *places = exchange.operands
    if not _names_one_device(exchange["replica_groups"]):
        raise SEVERAL_DEVICES.error(exchange)
    row = Term(ops.iota(places[0].dtype, output.dims[:1], 0))
    for run in range(places[0].size):
        origin, count, target = (Term(pick(ops.reshape(x, [x.size]), 0, run)) for x in places[:3])
        inside = (row >= target) & (row < target + count)
        moved = take(source, 0, (row - target + origin).node)
        output = ops.select(ops.broadcast(inside.node, output.dims, [0]), moved, output)
    return output


@EXPANSIONS.on("custom-call")
def drop_annotation(call: Instruction) -> Instruction | None:
    return _own_operands(call, call.shape) if call["custom_call_target"] in ANNOTATION_TARGETS else None
