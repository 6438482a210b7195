"""Every collective as a few exchanges, with ordinary ops around them.

An exchange is a custom call with an effect. So later passes never merge, hoist, drop or reorder one, and every device
meets them in the same order. A device that is alone in its group needs none.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from hlocc.hlo import devices, ops
from hlocc.hlo.attributes import Padding
from hlocc.hlo.dtypes import DTYPES, PRED, S32, U32
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.hlo.patterns import combining_opcode
from hlocc.hlo.replica_groups import Groups
from hlocc.hlo.shapes import Shape
from hlocc.passes.expand.building import build, move_dimension, pick, stack, take, translate, zeros
from hlocc.passes.expand.refusals import DYNAMIC_OPERAND
from hlocc.passes.expand.terms import Term

DEVICE_NUMBER_TARGET = "hlocc.device-number"
MAX_BLOCK_BYTES = 1 << 30  # MPI counts in 32 bits
GATHERED_BYTES = 1 << 15  # up to here, each device combines all the data itself, which saves an exchange

Kind = Literal["gather", "deal", "shift", "sum"]


class Exchange(NamedTuple):
    """What the runtime does for each member of a group. A block is `bytes` long.

    gather  one block in; every member's out, in the group's order
    deal    a block for each member in; the one that each had for this member out
    shift   one block in; that of the member before out, where the last comes before the first
    sum     one block in; the sum of all, read as `element` (f32, f64, u32 or u64), out
    """

    kind: Kind
    groups: Groups  # every device is in one
    bytes: int
    element: str = ""


def lower_collectives(module: Module) -> Module:
    grid = devices.grid_of(module)

    def visit(original: Instruction, op: Instruction) -> Instruction:
        if op.opcode not in devices.DEVICE_OPCODES:
            return op
        if any(leaf.dynamic for x in (op, *op.operands) for leaf in x.shape.leaves()):
            raise DYNAMIC_OPERAND.error(op)
        result = ops.nest(op.shape, _lower(op, grid))
        # What a bitcast means depends on the layout of its operand.
        return result if result.shape == op.shape else Instruction("copy", op.shape, [result], origin=op.origin)

    return translate(module, visit)


def _lower(op: Instruction, grid: devices.Grid) -> list[Instruction]:
    """The arrays of the result."""
    if op.opcode in ("replica-id", "partition-id"):
        ids = np.indices(grid, np.uint32)[int(op.opcode == "partition-id")]
        return [_own(ids.ravel())]
    if op.opcode.startswith("collective-permute"):
        pairs = devices.pairs_of(op, grid)
        results = _only_on({target for _, target in pairs}, grid, _Team(op, _rings(pairs, grid)).shift, op.operands)
    elif op.opcode == "collective-broadcast":
        groups = devices.groups_of(op, grid)
        members = {device for group in groups for device in group}
        team = _Team(op, (*groups, *((device,) for device in range(grid.size) if device not in members)))
        results = _only_on(members, grid, lambda x: pick(team.gather(x), 0, 0), op.operands)
    else:
        results = _lower_in_groups(op, _Team(op, devices.groups_of(op, grid)))
    if op.opcode in ("all-gather-start", "collective-permute-start"):  # done at once; the context is never read
        return [*op.operands, *results, *(leaf for shape in op.shape.elements[2:] for leaf in ops.leaves(zeros(shape)))]
    return results


def _lower_in_groups(op: Instruction, team: _Team) -> list[Instruction]:
    kind, count = op.opcode.removesuffix("-start"), team.size
    if kind == "all-reduce":
        return [_all_reduce(team, op["to_apply"], x) for x in op.operands]
    if kind == "ragged-all-to-all":
        return [_ragged_all_to_all(team, *op.operands)]
    if not op["dimensions"]:  # an all-to-all with an operand for each member
        dealt = team.deal(stack(op.operands, 0))
        return [pick(dealt, 0, member) for member in range(count)]
    (d,) = op["dimensions"]
    if kind == "all-gather":
        return [_joined(team.gather(x), d) for x in op.operands]
    blocks = [team.deal(_split(x, d, count)) for x in op.operands]
    return [_joined(x, d) if kind == "all-to-all" else _combined(team, op["to_apply"], x) for x in blocks]


class _Team:
    """The exchanges within some groups. Where there are several blocks, they lie along a new first dimension."""

    def __init__(self, op: Instruction, groups: Groups) -> None:
        self.origin, self.groups = op.origin, tuple(sorted(groups))
        self.size = max(map(len, groups))  # in a smaller group, the blocks past its own size hold anything
        self.is_even = min(map(len, groups)) == self.size

    def gather(self, x: Instruction) -> Instruction:
        return ops.reshape(self._exchange("gather", ops.reshape(x, (1, x.size)), self.size), (self.size, *x.dims))

    def deal(self, x: Instruction) -> Instruction:
        return ops.reshape(self._exchange("deal", ops.reshape(x, (self.size, x.size // self.size)), self.size), x.dims)

    def shift(self, x: Instruction) -> Instruction:
        return ops.reshape(self._exchange("shift", ops.reshape(x, (1, x.size)), 1), x.dims)

    def sum(self, x: Instruction) -> Instruction:
        return ops.reshape(self._exchange("sum", ops.reshape(x, (1, x.size)), 1), x.dims)

    def own_size(self) -> Instruction:
        sizes = {device: len(group) for group in self.groups for device in group}
        return _own(np.array([sizes[device] for device in range(len(sizes))], np.int32))

    def _exchange(self, kind: Kind, blocks: Instruction, count: int) -> Instruction:
        """From a matrix with a block in each row to one with `count` rows."""
        dtype, length = blocks.dtype, blocks.dims[1]
        shape, most = Shape(dtype, (count, length)), MAX_BLOCK_BYTES // dtype.bytes
        if self.size == 1 or not length:
            return blocks if length else zeros(shape)
        if length > most:
            parts = (ops.slice_along(blocks, 1, start, min(start + most, length)) for start in range(0, length, most))
            return ops.concatenate([self._exchange(kind, part, count) for part in parts], 1)
        element = dtype.real.name.replace("s", "u") if kind == "sum" else ""
        call = build(
            "custom-call",
            shape,
            [blocks],
            custom_call_target=f"hlocc.{kind}",
            custom_call_has_side_effect=True,
            operand_layout_constraints=(blocks.shape.without_layout(),),
            exchange=Exchange(kind, self.groups, length * dtype.bytes, element),
        )
        call.origin = self.origin
        return call


def _own(values: np.ndarray) -> Instruction:
    """The running device's entry in a table."""
    if (values == values[0]).all():
        return ops.constant(values[:1].reshape(()))
    number = build("custom-call", Shape(U32), [], custom_call_target=DEVICE_NUMBER_TARGET, exchange=None)
    return take(ops.constant(values), 0, number)


def _only_on(
    chosen: set[int], grid: devices.Grid, exchange: Callable[[Instruction], Instruction], sent: Sequence[Instruction]
) -> list[Instruction]:
    """What the exchange gives on the chosen devices, and zeros on the others."""
    is_chosen = _own(np.array([device in chosen for device in range(grid.size)]))
    return [ops.select(ops.broadcast(is_chosen, x.dims, ()), exchange(x), 0) for x in sent]


def _rings(pairs: Groups, grid: devices.Grid) -> Groups:
    """The cycles and chains of a permutation. A chain is closed too, and its head ignores what arrives."""
    following = {pair[0]: pair[1] for pair in pairs}
    heads = sorted(set(range(grid.size)).difference(following.values()))
    rings, placed = [], set()
    for first in (*heads, *following):
        ring, device = [], first
        while device not in placed:
            placed.add(device)
            ring.append(device)
            device = following.get(device, first)
        if ring:
            rings.append(tuple(ring))
    return tuple(rings)


def _split(x: Instruction, d: int, count: int) -> Instruction:
    return move_dimension(ops.reshape(x, (*x.dims[:d], count, x.dims[d] // count, *x.dims[d + 1 :])), d, 0)


def _joined(blocks: Instruction, d: int) -> Instruction:
    count, *dims = blocks.dims
    dims[d] *= count
    return ops.reshape(move_dimension(blocks, 0, d), dims)


def _is_sum(combiner: Computation) -> bool:
    return combining_opcode(combiner) == "add" and combiner.root.dtype is not PRED


def _all_reduce(team: _Team, combiner: Computation, x: Instruction) -> Instruction:
    if _is_sum(combiner) and team.size > 1:
        wide = x.dtype if x.dtype.bits >= 32 else DTYPES["f32"] if x.dtype.is_float else S32
        return ops.convert(team.sum(ops.convert(x, wide)), x.dtype)
    if x.shape.bytes * team.size <= GATHERED_BYTES or not team.is_even:
        return _combined(team, combiner, team.gather(x))
    # Each member combines its share, and then all gather the shares.
    flat = ops.pad(ops.reshape(x, [x.size]), ops.full(x.dtype, (), 0), [Padding(0, -x.size % team.size)])
    share = _combined(team, combiner, team.deal(_split(flat, 0, team.size)))
    return ops.reshape(ops.slice_along(_joined(team.gather(share), 0), 0, 0, x.size), x.dims)


def _combined(team: _Team, combiner: Computation, blocks: Instruction) -> Instruction:
    if _is_sum(combiner) and team.size > 1:
        return ops.reduce("add", blocks, complex(-0.0, -0.0) if blocks.dtype.is_complex else -0.0, [0])

    def include(total: Instruction, member: int) -> Instruction:
        more = build("map", total.shape, [total, pick(blocks, 0, member)], to_apply=combiner)
        return more if team.is_even else Term(more).unless(Term(team.own_size()) <= member, Term(total)).node

    return functools.reduce(include, range(1, team.size), pick(blocks, 0, 0))


def _ragged_all_to_all(team: _Team, source: Instruction, output: Instruction, *places: Instruction) -> Instruction:
    """Each member gets every source, learns which runs of rows are meant for it, and takes those."""
    runs = places[0].size // team.size
    origins, counts, targets = (team.deal(ops.reshape(x, (team.size, runs))) for x in places[:3])
    sources, row = team.gather(source), Term(ops.iota(origins.dtype, output.dims[:1], 0))
    for member in range(team.size):
        for run in range(runs):
            origin, count, target = (Term(pick(pick(x, 0, member), 0, run)) for x in (origins, counts, targets))
            taken = row - target + origin
            inside = (row >= target) & (row < target + count) & (taken >= 0) & (taken < source.dims[0])
            moved = take(pick(sources, 0, member), 0, taken.node)
            output = ops.select(ops.broadcast(inside.node, output.dims, [0]), moved, output)
    return output
