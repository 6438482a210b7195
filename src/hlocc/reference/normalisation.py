"""Batch normalisation, worked out in f64 and rounded once."""

from __future__ import annotations

import numpy as np

from hlocc.hlo.attributes import Array
from hlocc.hlo.graph import Instruction
from hlocc.reference.evaluator import meaning
from hlocc.reference.numbers import convert, widest
from hlocc.reference.values import Value, nest


def _features_last(op: Instruction, x: Array) -> Array:
    return np.moveaxis(widest(x), op["feature_index"], -1)


def _sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=tuple(range(x.ndim - 1))))


def _mean(x: Array) -> Array:
    return np.asarray(_sum(x) / np.prod(x.shape[:-1]))


def _deviation(op: Instruction, variance: Array) -> Array:
    return np.asarray(np.sqrt(widest(variance) + float(np.float32(op["epsilon"]))))


def _result(op: Instruction, x: Array, *per_feature: Array) -> Value:
    arrays = (np.moveaxis(x, -1, op["feature_index"]), *per_feature)
    return nest(op.shape, (convert(x, shape.dtype) for x, shape in zip(arrays, op.shape.leaves(), strict=True)))


@meaning("batch-norm-inference")
def inference(op: Instruction, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Value:
    normalised = (_features_last(op, x) - widest(mean)) / _deviation(op, variance)
    return _result(op, normalised * widest(scale) + widest(offset))


@meaning("batch-norm-training")
def training(op: Instruction, x: Array, scale: Array, offset: Array) -> Value:
    x = _features_last(op, x)
    mean = _mean(x)
    variance = _mean((x - mean) ** 2)
    return _result(op, (x - mean) / _deviation(op, variance) * widest(scale) + widest(offset), mean, variance)


@meaning("batch-norm-grad")
def gradient(op: Instruction, x: Array, scale: Array, mean: Array, variance: Array, upstream: Array) -> Value:
    """The gradients of training with respect to x, scale and offset."""
    deviation, upstream = _deviation(op, variance), _features_last(op, upstream)
    normalised = (_features_last(op, x) - widest(mean)) / deviation
    projected = upstream - _mean(upstream) - normalised * _mean(upstream * normalised)
    return _result(op, projected * widest(scale) / deviation, _sum(upstream * normalised), _sum(upstream))
