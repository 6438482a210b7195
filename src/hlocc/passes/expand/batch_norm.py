"""Batch normalisation, as reductions and elementwise ops."""

from __future__ import annotations

from hlocc.hlo import ops
from hlocc.hlo.graph import Instruction
from hlocc.passes.expand.building import working_type
from hlocc.passes.expand.registry import EXPANSIONS
from hlocc.passes.expand.terms import Term


class _BatchNorm:
    """Moves between the whole array and one value for each feature."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.operands = [Term(operand).to(working_type(operand.dtype)) for operand in instruction.operands]
        self.dims, self.feature = instruction.operands[0].dims, instruction["feature_index"]
        self.count = instruction.operands[0].size // max(self.dims[self.feature], 1)

    def spread(self, x: Term) -> Term:
        return Term(ops.broadcast(x.node, self.dims, [self.feature]))

    def sum(self, x: Term) -> Term:
        return Term(ops.reduce("add", x.node, 0, (d for d in range(len(self.dims)) if d != self.feature)))

    def inverse_deviation(self, variance: Term) -> Term:
        return (variance + float(self.instruction["epsilon"])).apply("rsqrt")

    def normalized(self, mean: Term, variance: Term) -> Term:
        x, scale, offset = self.operands[:3]
        return (x - self.spread(mean)) * self.spread(scale * self.inverse_deviation(variance)) + self.spread(offset)

    def result(self, *values: Term) -> Instruction:
        shape = self.instruction.shape
        return ops.nest(shape, (value.to(leaf.dtype).node for value, leaf in zip(values, shape.leaves(), strict=True)))


@EXPANSIONS.on("batch-norm-inference")
def expand_inference(instruction: Instruction) -> Instruction:
    norm = _BatchNorm(instruction)
    return norm.result(norm.normalized(*norm.operands[3:]))


@EXPANSIONS.on("batch-norm-training")
def expand_training(instruction: Instruction) -> Instruction:
    """The variance takes a second pass: E[x^2] - E[x]^2 would cancel where the mean is large."""
    norm = _BatchNorm(instruction)
    x = norm.operands[0]
    mean = norm.sum(x) / norm.count
    centered = x - norm.spread(mean)
    variance = norm.sum(centered * centered) / norm.count
    return norm.result(norm.normalized(mean, variance), mean, variance)


@EXPANSIONS.on("batch-norm-grad")
def expand_gradient(instruction: Instruction) -> Instruction:
    norm = _BatchNorm(instruction)
    x, scale, mean, variance, gradient = norm.operands
    centered, inverse = x - norm.spread(mean), norm.inverse_deviation(variance)
    by_offset, by_scale = norm.sum(gradient), norm.sum(gradient * centered) * inverse
    projected = gradient - norm.spread(by_offset / norm.count) - centered * norm.spread(by_scale * inverse / norm.count)
    return norm.result(projected * norm.spread(scale * inverse), by_scale, by_offset)
