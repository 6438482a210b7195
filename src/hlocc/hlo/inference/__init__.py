"""Shape inference: for each opcode, a rule that checks an instruction's operands and attributes and gives its shape."""

from hlocc.hlo.inference import algebra, collectives, elementwise, indexing, movement, reductions, structure
from hlocc.hlo.inference.rules import NEEDS_STATED_SHAPE, infer, same

__all__ = [
    "NEEDS_STATED_SHAPE",
    "algebra",
    "collectives",
    "elementwise",
    "indexing",
    "infer",
    "movement",
    "reductions",
    "same",
    "structure",
]
