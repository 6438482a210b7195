"""The devices that a module runs on, and which of them take part in each collective.

Devices form a grid of replicas by partitions, and are numbered row by row.
"""

from __future__ import annotations

import enum
import itertools
import re
from dataclasses import replace
from typing import NamedTuple

from hlocc.errors import ShapeError
from hlocc.hlo.graph import Instruction, Module
from hlocc.hlo.opcodes import OPCODES
from hlocc.hlo.replica_groups import Groups, read_groups
from hlocc.options import MAX_DEVICES

COLLECTIVES = frozenset(
    name for name, row in OPCODES.items() if row.attributes.keys() & {"replica_groups", "source_target_pairs"}
)
DEVICE_OPCODES = COLLECTIVES | {"replica-id", "partition-id"}
_HINT = "state the devices with the options replicas and partitions, or with replica_count and num_partitions"


class Grid(NamedTuple):
    replicas: int = 1
    partitions: int = 1

    @property
    def size(self) -> int:
        return self.replicas * self.partitions

    def __str__(self) -> str:
        return f"{self.size} device{'s' * (self.size > 1)} (replicas={self.replicas}, partitions={self.partitions})"


class _Ids(enum.Enum):
    """What the ids in a collective stand for."""

    REPLICAS = "replica"  # of one partition
    PARTITIONS = "partition"  # of one replica
    WHOLE_REPLICAS = "whole replica"
    DEVICES = "device"


def device_ops(module: Module) -> list[Instruction]:
    return [op for each in module.computations() for op in each.instructions if op.opcode in DEVICE_OPCODES]


def with_grid(module: Module, replicas: int | None, partitions: int | None) -> Module:
    """The module with the counts that are given in place of those in its header."""
    counts = {"replica_count": replicas, "num_partitions": partitions}
    return replace(module, annotations={**module.annotations, **{key: str(n) for key, n in counts.items() if n}})


def grid_of(module: Module) -> Grid:
    """What the header states or, where it is silent, the least that has every id that a collective names."""
    needed = dict.fromkeys(_Ids, 1)
    for op in device_ops(module):
        if op.opcode in COLLECTIVES:
            needed[_meaning(op)] = max(needed[_meaning(op)], max(map(max, _written(op)), default=0) + 1)
    replicas = _stated(module, "replica_count") or max(needed[_Ids.REPLICAS], needed[_Ids.WHOLE_REPLICAS])
    partitions = _stated(module, "num_partitions") or max(needed[_Ids.PARTITIONS], -(-needed[_Ids.DEVICES] // replicas))
    grid = Grid(replicas, partitions)
    if grid.size > MAX_DEVICES:
        raise ShapeError(f"{module.name} is for {grid}, and the limit is {MAX_DEVICES}")
    return grid


def needs_several(module: Module) -> bool:
    """Whether it cannot run as a device alone."""
    return bool(device_ops(module)) and grid_of(module).size > 1


def groups_of(op: Instruction, grid: Grid) -> Groups:
    """The devices that exchange data with each other. Only a broadcast may leave some out."""
    count, written = _id_count(op, grid), _written(op)
    groups = written or (tuple(range(count)),)
    ids = [number for group in groups for number in group]
    _check_ids(op, ids, grid)
    if len(ids) < count and op.opcode != "collective-broadcast":
        missing = min(set(range(count)).difference(ids))
        raise ShapeError(f"{_meaning(op).value} {missing} is in no group of this {op.opcode}, on {grid}", op.span)
    devices = _as_devices(op, groups, grid)
    for size in {len(group) for group in devices}:
        _check_group_size(op, size, grid)
    return devices


def pairs_of(permute: Instruction, grid: Grid) -> Groups:
    """Each device that sends, with the one that it sends to."""
    pairs = _written(permute)
    for side in zip(*pairs, strict=True):
        _check_ids(permute, list(side), grid)
    return _as_devices(permute, pairs, grid)


def exchanged_shapes(op: Instruction) -> list[tuple[int, ...]]:
    """The dimensions of each array that a collective delivers."""
    has_context = op.opcode in ("all-gather-start", "collective-permute-start")
    return [leaf.dims for leaf in (op.shape.elements[1] if has_context else op.shape).leaves()]


def _stated(module: Module, key: str) -> int | None:
    text = module.annotations.get(key)
    if text is not None and not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise ShapeError(f"{key} of {module.name} must be a positive whole number, not {text[:40]}")
    return int(text) if text else None


def _meaning(op: Instruction) -> _Ids:
    is_global = op.attributes.get("use_global_device_ids")
    if op["channel_id"] is None:
        if is_global:
            raise ShapeError("use_global_device_ids needs a channel_id", op.span)
        return _Ids.REPLICAS
    return _Ids.PARTITIONS if is_global is None else _Ids.DEVICES if is_global else _Ids.WHOLE_REPLICAS


def _written(op: Instruction) -> Groups:
    if "source_target_pairs" in op.attributes:
        return tuple(op["source_target_pairs"])
    try:
        return read_groups(op["replica_groups"])
    except (ValueError, OverflowError):
        hint = f"write {{{{0,1}},{{2,3}}}}, [2,2]<=[4] or mesh['x'=2,'y'=2] {{'y'}}, with at most {MAX_DEVICES} ids"
        raise ShapeError(f"cannot read the replica_groups of this {op.opcode}", op.span, hint) from None


def _id_count(op: Instruction, grid: Grid) -> int:
    return {_Ids.PARTITIONS: grid.partitions, _Ids.DEVICES: grid.size}.get(_meaning(op), grid.replicas)


def _check_ids(op: Instruction, ids: list[int], grid: Grid) -> None:
    kind, count, seen = _meaning(op).value, _id_count(op, grid), set()
    for number in ids:
        if not 0 <= number < count:
            raise ShapeError(f"this {op.opcode} names {kind} {number}, and runs on {grid}", op.span, _HINT)
        if number in seen:
            raise ShapeError(f"this {op.opcode} names {kind} {number} twice", op.span)
        seen.add(number)


def _as_devices(op: Instruction, groups: Groups, grid: Grid) -> Groups:
    replicas, partitions, width = range(grid.replicas), range(grid.partitions), grid.partitions
    match _meaning(op):
        case _Ids.REPLICAS:
            return tuple(tuple(r * width + p for r in group) for group in groups for p in partitions)
        case _Ids.PARTITIONS:
            return tuple(tuple(r * width + p for p in group) for group in groups for r in replicas)
        case _Ids.WHOLE_REPLICAS:
            return tuple(tuple(r * width + p for r, p in itertools.product(group, partitions)) for group in groups)
    return groups


def _check_group_size(op: Instruction, size: int, grid: Grid) -> None:
    kind, fits = op.opcode.removesuffix("-start"), True
    if kind == "ragged-all-to-all":
        fits = len({x.size for x in op.operands[2:]}) == 1 and op.operands[2].size % size == 0
    elif kind == "all-to-all" and not op["dimensions"]:
        fits = len(op.operands) == size and len({(x.dtype, x.dims) for x in op.operands}) == 1
    elif "dimensions" in op.attributes:
        (d,) = op["dimensions"]
        for x, result in zip(op.operands, exchanged_shapes(op), strict=True):
            part, whole = (x.dims[d], result[d]) if kind == "all-gather" else (result[d], x.dims[d])
            fits &= whole % size == 0 if kind == "all-to-all" else whole == part * size
    if not fits:
        raise ShapeError(f"the shapes of this {op.opcode} do not fit a group of {size}, on {grid}", op.span, _HINT)
