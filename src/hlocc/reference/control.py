"""Tuples, tokens, calls, loops and branches."""

from __future__ import annotations

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import evaluate_computation, evaluate_pointwise, meaning
from hlocc.reference.values import Value, leaves, nest, zeros


@meaning("tuple", pointwise=True)
def make_tuple(op: Instruction, *elements: Value) -> Value:
    return elements


@meaning("get-tuple-element", pointwise=True)
def get_tuple_element(op: Instruction, elements: Value) -> Value:
    return elements[op["index"]]


@meaning("copy", "opt-barrier", "domain", "add-dependency", pointwise=True)
def identity(op: Instruction, x: Value, *tokens: Value) -> Value:
    return x


@meaning("after-all")
def after_all(op: Instruction, *tokens: Value) -> Value:
    return zeros(op.shape)


@meaning("call", "fusion")
def call(op: Instruction, *arguments: Value) -> Value:
    [callee] = op.called()
    return evaluate_computation(callee, arguments)


@meaning("map")
def map_elements(op: Instruction, *arrays: Array) -> Array:
    return evaluate_pointwise(op["to_apply"], arrays)[0]


@meaning("while")
def while_loop(op: Instruction, state: Value) -> Value:
    while evaluate_computation(op["condition"], [state]):
        state = evaluate_computation(op["body"], [state])
    return state


@meaning("conditional")
def conditional(op: Instruction, selector: Array, *arguments: Value) -> Value:
    index = branch_index(selector, len(arguments))
    return evaluate_computation(op["branch_computations"][index], [arguments[index]])


def branch_index(selector: Array, count: int) -> int:
    """True picks the first branch. An index out of range picks the last."""
    index = int(not selector) if selector.dtype == np.bool_ else int(selector)
    return index if 0 <= index < count else count - 1


@meaning("scan")
def scan(op: Instruction, *operands: Array) -> Value:
    """The body maps (slices, carries) to (slices, carries). The result is the stacked slices and the last carries."""
    [axis], input_count = op["dimensions"], len(operands) - op["num_carries"]
    inputs, carries = [np.moveaxis(x, axis, 0) for x in operands[:input_count]], list(operands[input_count:])
    shapes = list(op.shape.leaves())
    outputs = [zeros(shape) for shape in shapes[: len(shapes) - len(carries)]]
    slices = [np.moveaxis(output, axis, 0) for output in outputs]
    steps = range(len((inputs + slices)[0]))
    for step in reversed(steps) if op["is_reverse"] else steps:
        results = leaves(evaluate_computation(op["to_apply"], [x[step, ...] for x in inputs] + carries))
        for output, result in zip(slices, results, strict=False):
            output[step] = result
        carries = results[len(outputs) :]
    return nest(op.shape, outputs + carries)


# An asynchronous op is done as soon as it starts. What else its tuple holds is context that nothing reads.


@meaning("async-start")
def async_start(op: Instruction, *arguments: Value) -> Value:
    given = arguments if op.shape.elements[0].is_tuple else arguments[0]
    return (given, call(op, *arguments), *map(zeros, op.shape.elements[2:]))


@meaning("async-update")
def async_update(op: Instruction, started: Value) -> Value:
    return started


@meaning("async-done", "all-gather-done", "collective-permute-done")
def async_done(op: Instruction, started: Value) -> Value:
    return started[1]


@meaning("copy-start")
def copy_start(op: Instruction, x: Value) -> Value:
    return (x, x, *map(zeros, op.shape.elements[2:]))


@meaning("copy-done")
def copy_done(op: Instruction, started: Value) -> Value:
    return started[0]
