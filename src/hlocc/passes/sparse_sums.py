"""Adds an array that is nearly all zeros to a loop's state by touching only the rest.

The gradient of `x[i]` in a loop is `total + zeros.at[i].add(g)`, which as written costs all of `x` on every trip.
Results stay the same to the bit. Adding 0.0 changes -0.0, so the state must be known to hold none.
"""

from __future__ import annotations

import math

from hlocc.hlo import ops
from hlocc.hlo.dtypes import S64
from hlocc.hlo.graph import Instruction, post_order
from hlocc.hlo.patterns import combining_opcode, splat_value
from hlocc.passes.control import Body, Loop, copy_graph
from hlocc.passes.idioms import window_dims

MAX_TERMS = 8
SPARSITY = 16  # elements for each one that is touched


def add_sparse_sums_in_place(loop: Loop, trips: int | None) -> None:
    """May add slots to the loop's end."""
    instructions = post_order(loop.body.roots)
    if not any(_terms(x) for each in instructions if each.opcode == "add" for x in each.operands):
        return
    clean = _clean_state(loop, instructions, trips)

    def edit(old: Instruction, new: Instruction) -> Instruction:
        for side in (0, 1) if old.opcode == "add" else ():
            if old.operands[side] in clean and (terms := _terms(new.operands[1 - side])):
                return _added(loop, new.operands[side], terms)
        return new

    count, body = len(loop.slots), loop.body
    copies = copy_graph(instructions, {}, edit)
    results = [copies[x] for x in body.results[:count]] + body.results[count:]
    loop.body = Body(body.name, results, [copies[x] for x in body.effects])


def _clean_state(loop: Loop, instructions: list[Instruction], trips: int | None) -> set[Instruction]:
    """The slots that never hold -0.0, and what is made from them that holds none either."""
    uses = loop.use_counts()
    for k, (slot, result) in enumerate(zip(loop.slots, loop.body.results, strict=True)):
        is_total = result.opcode == "add" and slot in result.operands and uses[slot] == 1
        is_cleaned = is_total and any(_terms(x) and _is_clean(x, set()) for x in result.operands)
        if trips and is_cleaned and not _is_plain(loop.initial[k]):  # the first trip would do this anyway
            loop.initial[k] = ops.elementwise("add", loop.initial[k], 0.0)

    slots = {slot for slot, x in zip(loop.slots, loop.initial, strict=True) if _is_clean(x, set())}
    while True:
        clean = set(slots)
        for instruction in instructions:
            if any(x in clean for x in instruction.operands) and _is_clean(instruction, clean):
                clean.add(instruction)
        kept = {slot for slot, x in zip(loop.slots, loop.body.results, strict=True) if slot in slots and x in clean}
        if kept == slots:
            return clean
        slots = kept


def _is_plain(x: Instruction) -> bool:
    """Whether it is an array of integers, or of one number that is not -0.0."""
    if x.shape.is_tuple or not x.dims:
        return False
    value = splat_value(x)
    return x.dtype.is_integer or (x.dtype.is_float and value is not None and float(value).hex() != (-0.0).hex())


def _is_clean(x: Instruction, clean: set[Instruction]) -> bool:
    """Whether `x` holds no -0.0, given that `clean` hold none. A sum is -0.0 only if both its terms are."""
    known = [operand in clean or _is_plain(operand) for operand in x.operands]
    if x.opcode == "add":
        return any(known)
    if x.opcode == "select":
        return known[1] and known[2]
    if x.opcode == "dynamic-update-slice":
        return known[0] and known[1]
    if x.opcode == "scatter" and not x.shape.is_tuple:
        combiner = x["to_apply"]
        return known[0] and (_adds(x) or (combiner.root is combiner.parameters[1] and known[2]))
    return _is_plain(x)


def _adds(scatter: Instruction) -> bool:
    return combining_opcode(scatter["to_apply"]) == "add"


def _terms(total: Instruction) -> list[Instruction]:
    """If `total` is a few small updates of zeros, summed: those, in the order that they are added. Or else none."""
    later: list[Instruction] = []
    while total.opcode == "add" and len(later) < MAX_TERMS:
        last, total = sorted(total.operands, key=lambda x: (x.opcode == "add", _may_repeat(x)))
        later.insert(0, last)
    terms = [_as_update(term) for term in (total, *later)]
    if not all(map(_is_update_of_zeros, terms)) or any(map(_may_repeat, later)):
        return []
    return terms if sum(_values(term).size for term in terms) * SPARSITY <= total.size else []


def _as_update(x: Instruction) -> Instruction:
    if x.opcode != "pad" or any(min(p.low, p.high) < 0 or p.interior for p in x["padding"]):
        return x
    corner = [ops.full(S64, (), padding.low) for padding in x["padding"]]
    return ops.dynamic_update_slice(ops.broadcast(x.operands[1], x.dims, ()), x.operands[0], corner)


def _is_update_of_zeros(x: Instruction) -> bool:
    is_update = x.opcode == "dynamic-update-slice" or (x.opcode == "scatter" and not x.shape.is_tuple and _adds(x))
    return is_update and splat_value(x.operands[0]) == 0


def _may_repeat(term: Instruction) -> bool:
    """Whether an update may touch one element twice."""
    if term.opcode != "scatter":
        return False
    batches = math.prod(term.dims[d] for d in term["input_batching_dims"])
    return _values(term).size > batches * math.prod(window_dims(term))


def _added(loop: Loop, total: Instruction, terms: list[Instruction]) -> Instruction:
    if len(terms) == 1 and not _may_repeat(terms[0]):
        return _add_to(total, terms[0])
    # Terms that meet are summed before they join the total. They meet in zeros that each trip leaves as it found them.
    zeros = ops.parameter(len(loop.slots), total.shape)
    loop.slots.append(zeros)
    loop.initial.append(ops.full_like(total, 0))
    for term in terms:
        zeros = _add_to(zeros, term)
    for term, sums in [(term, ops.elementwise("add", _read(total, term), _read(zeros, term))) for term in terms]:
        total, zeros = _write(total, term, sums), _write(zeros, term, ops.full_like(sums, 0))
    loop.body.results.append(zeros)
    return total


def _values(term: Instruction) -> Instruction:
    return term.operands[2 if term.opcode == "scatter" else 1]


def _add_to(array: Instruction, term: Instruction) -> Instruction:
    if term.opcode == "scatter":
        return term.with_operands([array, *term.operands[1:]])
    return _write(array, term, ops.elementwise("add", _read(array, term), _values(term)))


def _read(array: Instruction, term: Instruction) -> Instruction:
    """The elements of `array` that `term` touches."""
    if term.opcode != "scatter":
        return ops.dynamic_slice(array, term.operands[2:], _values(term).dims)
    attributes = {
        "offset_dims": term["update_window_dims"],
        "collapsed_slice_dims": term["inserted_window_dims"],
        "start_index_map": term["scatter_dims_to_operand_dims"],
        "operand_batching_dims": term["input_batching_dims"],
        "start_indices_batching_dims": term["scatter_indices_batching_dims"],
        "index_vector_dim": term["index_vector_dim"],
        "slice_sizes": tuple(window_dims(term)),
        "indices_are_sorted": False,
    }
    return Instruction("gather", _values(term).shape, [array, term.operands[1]], attributes, term.origin)


def _write(array: Instruction, term: Instruction, values: Instruction) -> Instruction:
    if term.opcode != "scatter":
        return term.with_operands([array, values, *term.operands[2:]])
    replace = ops.computation("replace", [x.shape for x in term["to_apply"].parameters], lambda _, new: new)
    return term.with_operands([array, term.operands[1], values]).with_attributes(to_apply=replace)
