"""Collectives, and running a module on several devices. Each device is a thread that evaluates the whole module."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from hlocc.errors import ArgumentError, Error
from hlocc.hlo import devices
from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.reference.evaluator import evaluate_module, evaluate_pointwise, meaning
from hlocc.reference.numbers import convert, widest
from hlocc.reference.reduction import as_monoid
from hlocc.reference.values import Value, leaves, nest, zeros


class _Post:
    """What each device has sent to each other one, in order."""

    def __init__(self, grid: devices.Grid) -> None:
        self.grid = grid
        self._changed = threading.Condition()
        self._letters: dict[tuple[Instruction, int, int], list[Value]] = {}
        self._awaited: dict[int, tuple[Instruction, int, int] | None] = {}  # None: the device has finished

    def send(self, op: Instruction, source: int, target: int, value: Value) -> None:
        with self._changed:
            self._letters.setdefault((op, source, target), []).append(value)
            self._changed.notify_all()

    def receive(self, op: Instruction, source: int, target: int) -> Value:
        with self._changed:
            key = self._awaited[target] = op, source, target
            while not self._letters.get(key):
                if len(self._awaited) == self.grid.size and not any(
                    self._letters.get(awaited) for awaited in self._awaited.values() if awaited
                ):
                    raise _StuckError(f"device {target} waits for device {source}, which never gets here", op.span)
                self._changed.wait()
            del self._awaited[target]
            return self._letters[key].pop(0)

    def leave(self, device: int) -> None:
        with self._changed:
            self._awaited[device] = None
            self._changed.notify_all()


class _StuckError(Error):
    """No device can go on."""


class _Device(threading.local):
    def __init__(self) -> None:
        self.number, self.post = 0, _Post(devices.Grid())


_here = _Device()


def evaluate_devices(module: Module, arguments: Sequence[Sequence[Any]]) -> list[Value]:
    """Run a verified module with a list of arguments for each device. Gives each device's result."""
    post = _Post(devices.grid_of(module))
    if len(arguments) != post.grid.size:
        raise ArgumentError(f"{module.name} runs on {post.grid}, and got arguments for {len(arguments)}")

    def evaluate_one(number: int) -> Value:
        _here.number, _here.post = number, post
        try:
            return evaluate_module(module, arguments[number])
        finally:
            post.leave(number)

    with ThreadPoolExecutor(len(arguments)) as threads:
        runs = [threads.submit(evaluate_one, number) for number in range(len(arguments))]
    for run in sorted(runs, key=lambda run: isinstance(run.exception(), _StuckError)):  # causes before effects
        run.result()
    return [run.result() for run in runs]


def _everyones(op: Instruction, operands: Sequence[Array]) -> tuple[list[Sequence[Array]], int]:
    """The operands of each member of this device's group, and its own place in it."""
    post, me = _here.post, _here.number
    group = next((group for group in devices.groups_of(op, post.grid) if me in group), ())
    for member in group:
        post.send(op, me, member, operands)
    return [post.receive(op, member, me) for member in group], group.index(me) if group else 0


def _result(op: Instruction, operands: Sequence[Array], received: Sequence[Array]) -> Value:
    """An op that starts an exchange gives its operands too, and context that nothing reads."""
    if op.opcode in ("all-gather-start", "collective-permute-start"):
        return nest(op.shape, [*operands, *received, *leaves([zeros(shape) for shape in op.shape.elements[2:]])])
    return nest(op.shape, received)


def _combine(combiner: Computation, arrays: Sequence[Array]) -> Array:
    monoid, total = as_monoid(combiner), arrays[0]
    for x in arrays[1:]:
        total = monoid.combine(widest(total), widest(x)) if monoid else evaluate_pointwise(combiner, [total, x])[0]
        total = np.asarray(total)
    return convert(total, combiner.root.dtype)


@meaning("replica-id", "partition-id")
def own_id(op: Instruction) -> Array:
    return np.array(divmod(_here.number, _here.post.grid.partitions)[op.opcode == "partition-id"], np.uint32)


@meaning("all-reduce", "all-reduce-start")
def all_reduce(op: Instruction, *operands: Array) -> Value:
    members, _ = _everyones(op, operands)
    return nest(op.shape, [_combine(op["to_apply"], arrays) for arrays in zip(*members, strict=True)])


@meaning("all-reduce-done")
def all_reduce_done(op: Instruction, started: Value) -> Value:
    return started


@meaning("reduce-scatter")
def reduce_scatter(op: Instruction, *operands: Array) -> Value:
    members, place = _everyones(op, operands)
    totals = [_combine(op["to_apply"], arrays) for arrays in zip(*members, strict=True)]
    return nest(op.shape, [np.split(total, len(members), *op["dimensions"])[place] for total in totals])


@meaning("all-gather", "all-gather-start")
def all_gather(op: Instruction, *operands: Array) -> Value:
    members, _ = _everyones(op, operands)
    return _result(op, operands, [np.concatenate(arrays, *op["dimensions"]) for arrays in zip(*members, strict=True)])


@meaning("all-to-all")
def all_to_all(op: Instruction, *operands: Array) -> Value:
    """Member k gets piece k from everyone. The pieces are parts of a dimension or, without one, the operands."""
    members, place = _everyones(op, operands)
    if not op["dimensions"]:
        return tuple(arrays[place] for arrays in members)
    (axis,) = op["dimensions"]
    pieces = [[np.split(x, len(members), axis)[place] for x in arrays] for arrays in zip(*members, strict=True)]
    return nest(op.shape, [np.concatenate(each, axis) for each in pieces])


@meaning("ragged-all-to-all")
def ragged_all_to_all(op: Instruction, *operands: Array) -> Array:
    """Each member has equally many runs of rows for every other, and says where in the output they go."""
    members, place = _everyones(op, operands)
    result = operands[1].copy()
    for x, _, *offsets_and_sizes in members:
        sources, sizes, destinations, _ = (np.split(each.ravel(), len(members))[place] for each in offsets_and_sizes)
        for source, size, destination in zip(sources.tolist(), sizes.tolist(), destinations.tolist(), strict=True):
            for row in range(max(0, -source, -destination), min(size, len(x) - source, len(result) - destination)):
                result[destination + row] = x[source + row]
    return result


@meaning("collective-broadcast")
def collective_broadcast(op: Instruction, *operands: Array) -> Value:
    """The first of a group sends. A device in no group gets zeros."""
    members, _ = _everyones(op, operands)
    return nest(op.shape, members[0]) if members else zeros(op.shape)


@meaning("collective-permute", "collective-permute-start")
def collective_permute(op: Instruction, *operands: Array) -> Value:
    """A device that nothing is sent to gets zeros."""
    post, me = _here.post, _here.number
    pairs = devices.pairs_of(op, post.grid)
    for source, target in pairs:
        if source == me:
            post.send(op, me, target, operands)
    received = [post.receive(op, source, me) for source, target in pairs if target == me]
    return _result(op, operands, received[0] if received else [np.zeros(x.shape, x.dtype) for x in operands])
