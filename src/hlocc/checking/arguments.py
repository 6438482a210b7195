"""Seeded values for a module's parameters, and for the constants that its text leaves out."""

from __future__ import annotations

import math

import numpy as np

from hlocc.checking.editing import edit_module
from hlocc.hlo.attributes import Array, Literal
from hlocc.hlo.graph import Instruction, Module
from hlocc.hlo.shapes import Shape
from hlocc.reference import Value, nest
from hlocc.reference.numbers import convert, make_complex


def random_arguments(module: Module, seed: int = 0) -> list[Value]:
    """One value for each parameter of the entry."""
    generator = np.random.default_rng(seed)
    shapes = [parameter.shape for parameter in module.entry.parameters]
    return [nest(shape, [random_array(leaf, generator) for leaf in shape.leaves()]) for shape in shapes]


def random_array(shape: Shape, generator: np.random.Generator) -> Array:
    """Values that most programs take in their stride.

    Integers are small, since they tend to be indices or trip counts. Floats are normal, and smaller in larger arrays,
    so that a chain of products with them neither overflows nor vanishes.
    """
    if shape.dtype.is_integer:
        return convert(np.asarray(generator.integers(0, min(shape.dtype.limits[1], 9) + 1, shape.dims)), shape.dtype)
    if not (shape.dtype.is_float or shape.dtype.is_complex):
        return np.asarray(generator.random(shape.dims) < 0.5)
    scale = math.sqrt(max(shape.dims, default=1) / max(shape.size, 1)) if shape.dtype.bits > 8 else 1.0
    precision = np.float64 if shape.dtype.real.bits == 64 else np.float32

    def draw() -> Array:
        return np.asarray(generator.standard_normal(shape.dims, precision) * scale, precision)

    # Vectors and scalars tend to be scales, variances and step sizes, which must be positive.
    real = np.asarray(np.abs(draw())) if shape.rank < 2 or shape.dtype.is_unsigned_float else draw()
    return convert(make_complex(real, draw()) if shape.dtype.is_complex else real, shape.dtype)


def fill_elided(module: Module, seed: int = 0) -> Module:
    """The module with random values in each constant that is written `{...}`."""
    generator = np.random.default_rng(seed)

    def fill(instruction: Instruction) -> Instruction:
        if instruction.opcode != "constant" or instruction["literal"] is not None:
            return instruction
        return instruction.with_attributes(literal=Literal(random_array(instruction.shape, generator)))

    return edit_module(module, fill)
