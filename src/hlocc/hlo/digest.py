"""A hash of what a module computes, which is the same wherever and under whatever names it was written."""

from __future__ import annotations

import hashlib

from hlocc.hlo.attributes import Literal
from hlocc.hlo.graph import Computation, Module


def digest_of(module: Module) -> str:
    digest = hashlib.sha256()
    numbers: dict[object, int] = {}

    def plain(value: object) -> object:
        if isinstance(value, Literal):
            return hashlib.sha256(value.array.tobytes()).digest()
        if type(value) is tuple:
            return tuple(map(plain, value))
        return numbers[value] if isinstance(value, Computation) else value

    for computation in module.computations():
        for op in computation.instructions:
            operands, attributes = [numbers[x] for x in op.operands], plain(tuple(op.attributes.items()))
            digest.update(ascii((op.opcode, str(op.shape), operands, attributes)).encode())
            numbers.setdefault(op, len(numbers))
        digest.update(b"root %d" % numbers[computation.root])
        numbers[computation] = len(numbers)
    return digest.hexdigest()
