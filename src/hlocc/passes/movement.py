"""Rules for instructions that only move elements."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from hlocc.hlo import ops
from hlocc.hlo.attributes import Padding, Range
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.opcodes import ELEMENTWISE
from hlocc.hlo.patterns import REARRANGEMENTS, free_dimensions, splat_value
from hlocc.hlo.shapes import Shape
from hlocc.passes.control import edited, has_control_flow, with_bodies
from hlocc.passes.rewrite import RuleSet

MOVEMENT = RuleSet()

MAX_PARTS = 128  # of a concatenation; each is a loop in one function, and LLVM is superlinear in a function's size


@MOVEMENT.on("get-tuple-element")
def forward_tuple_element(element: Instruction) -> Instruction | None:
    (source,) = element.operands
    return source.operands[element["index"]] if source.opcode == "tuple" else None


@MOVEMENT.on("reshape", "slice", "convert", "bitcast-convert", "dynamic-slice")
def drop_no_op(instruction: Instruction) -> Instruction | None:
    """These change nothing unless they change the shape."""
    return instruction.operands[0] if instruction.shape == instruction.operands[0].shape else None


@MOVEMENT.on("broadcast", "transpose")
def drop_identity_map(instruction: Instruction) -> Instruction | None:
    return instruction.operands[0] if instruction["dimensions"] == tuple(range(len(instruction.dims))) else None


@MOVEMENT.on(*REARRANGEMENTS, "dynamic-slice", "gather")
def rearrange_uniform(instruction: Instruction) -> Instruction | None:
    """An array of one value looks the same however it is rearranged."""
    source = instruction.operands[0]
    if source.opcode == "broadcast" and not source.operands[0].dims:
        return ops.broadcast(source.operands[0], instruction.dims, ())
    if not source.dims and instruction.opcode != "broadcast":
        return ops.broadcast(source, instruction.dims, ())
    return None


def _long_dimensions(dims: Sequence[int]) -> list[int]:
    return [d for d, n in enumerate(dims) if n != 1]


def _unit_reshape_map(reshape: Instruction) -> dict[int, int] | None:
    """If a reshape only adds and drops dimensions of size 1: where each of its operand's other dimensions goes."""
    old, new = reshape.operands[0].dims, reshape.dims
    if [n for n in old if n != 1] != [n for n in new if n != 1]:
        return None
    return dict(zip(_long_dimensions(old), _long_dimensions(new), strict=True))


@MOVEMENT.on("reshape")
def merge_into_reshape(reshape: Instruction) -> Instruction | None:
    (source,) = reshape.operands
    if source.opcode == "reshape":
        return ops.reshape(source.operands[0], reshape.dims)
    if source.opcode == "broadcast" and (moved := _unit_reshape_map(reshape)) is not None:
        (small,) = source.operands
        long = _long_dimensions(small.dims)
        squeezed = ops.reshape(small, (small.dims[d] for d in long))
        return ops.broadcast(squeezed, reshape.dims, (moved[source["dimensions"][d]] for d in long))
    return None


@MOVEMENT.on("broadcast")
def merge_into_broadcast(broadcast: Instruction) -> Instruction | None:
    (source,), placed = broadcast.operands, broadcast["dimensions"]
    if source.opcode == "broadcast":
        return ops.broadcast(source.operands[0], broadcast.dims, (placed[d] for d in source["dimensions"]))
    if source.opcode == "iota":
        return ops.iota(source.dtype, broadcast.dims, placed[source["iota_dimension"]])
    return None


@MOVEMENT.on("transpose")
def merge_transposes(transpose: Instruction) -> Instruction | None:
    (source,), order = transpose.operands, transpose["dimensions"]
    if source.opcode == "transpose":
        return ops.transpose(source.operands[0], (source["dimensions"][d] for d in order))
    if source.opcode == "dot" and (swapped := swapped_dot(source, order)):
        return swapped
    long = [d for d in order if source.dims[d] != 1]
    return ops.reshape(source, transpose.dims) if long == sorted(long) else None


def swapped_order(dot: Instruction) -> tuple[int, ...]:
    batch = len(dot["lhs_batch_dims"])
    split = batch + len(free_dimensions(dot, "lhs"))
    return *range(batch), *range(split, dot.shape.rank), *range(batch, split)


def swapped_dot(dot: Instruction, order: tuple[int, ...]) -> Instruction | None:
    """(A B)^T is the same dot with its operands exchanged."""
    if order != swapped_order(dot):
        return None
    sides = [("lhs", "rhs"), ("rhs", "lhs")]
    exchanged = {f"{a}_{role}_dims": dot[f"{b}_{role}_dims"] for a, b in sides for role in ("batch", "contracting")}
    shape = Shape(dot.dtype, tuple(dot.dims[d] for d in order))
    return Instruction("dot", shape, dot.operands[::-1], {**dot.attributes, **exchanged}, dot.origin)


def share_swapped_dots(computation: Computation) -> Computation:
    """Where both A B and its transpose are used, compute only the one with longer rows."""

    def key(dot: Instruction) -> Hashable:
        return dot.shape, dot.operands, frozenset(dot.attributes.items())

    dots = {key(each): each for each in computation.instructions if each.opcode == "dot"}
    rows: dict[Instruction, Instruction] = {}  # the dot to compute, for each of a pair
    for dot in dots.values():
        swapped = swapped_dot(dot, swapped_order(dot))
        if swapped and (twin := dots.get(key(swapped), dot)) is not dot and dot not in rows:
            rows[dot] = rows[twin] = max(dot, twin, key=lambda each: each.dims[-1:])
    if not (rows or has_control_flow(computation)):
        return computation
    computed: dict[Instruction, Instruction] = {}

    def edit(old: Instruction, new: Instruction) -> Instruction:
        if not (kept := rows.get(old)):
            return with_bodies(new, share_swapped_dots)
        new = computed.setdefault(kept, new if old is kept else kept.with_operands(new.operands[::-1]))
        return new if old is kept else ops.transpose(new, swapped_order(kept))

    return edited(computation, edit)


@MOVEMENT.on("slice")
def slice_the_source(outer: Instruction) -> Instruction | None:
    """A slice of a slice is one slice, and a slice within one part of a concatenation is a slice of that part."""
    (source,), ranges = outer.operands, list(outer["slice"])
    if source.opcode == "slice":
        firsts = [inner.start + r.start * inner.stride for r, inner in zip(ranges, source["slice"], strict=True)]
        strides = [r.stride * inner.stride for r, inner in zip(ranges, source["slice"], strict=True)]
        rows = zip(firsts, outer.dims, strides, strict=True)
        return ops.slice_of(source.operands[0], (Range(at, at + (n - 1) * step + 1, step) for at, n, step in rows))
    if source.opcode == "concatenate":
        (d,) = source["dimensions"]
        start, limit, stride = ranges[d]
        for part in source.operands:
            if start < part.dims[d]:
                ranges[d] = Range(start, limit, stride)
                return ops.slice_of(part, ranges) if limit <= part.dims[d] else None
            start, limit = start - part.dims[d], limit - part.dims[d]
    return None


@MOVEMENT.on("dynamic-slice")
def slice_at_known_start(instruction: Instruction) -> Instruction | None:
    source, *starts = instruction.operands
    ranges = []
    for start, n, size in zip(starts, source.dims, instruction.dims, strict=True):
        if (known := 0 if n == size else splat_value(start)) is None:
            return None
        first = min(max(int(known), 0), n - size)
        ranges.append(Range(first, first + size))
    return ops.slice_of(source, ranges)


@MOVEMENT.on("dynamic-update-slice")
def replace_everything_or_nothing(instruction: Instruction) -> Instruction | None:
    target, update = instruction.operands[:2]
    return update if update.dims == target.dims else None if update.size else target


@MOVEMENT.on("pad")
def simplify_pad(pad: Instruction) -> Instruction | None:
    source, value = pad.operands
    if not source.size:
        return ops.broadcast(value, pad.dims, ())
    return source if all(padding == Padding(0, 0) for padding in pad["padding"]) else None


@MOVEMENT.on("concatenate")
def drop_empty_parts(concatenate: Instruction) -> Instruction | None:
    parts = [part for part in concatenate.operands if part.size]
    if len(parts) == 1:
        return parts[0]
    return concatenate.with_operands(parts) if 0 < len(parts) < len(concatenate.operands) else None


@MOVEMENT.on("concatenate")
def join_neighbouring_slices(concatenate: Instruction) -> Instruction | None:
    """concatenate(x[:k], x[k:]) -> x, as when a complex array is split into its parts and put together again."""
    parts, (d,), start = concatenate.operands, concatenate["dimensions"], 0
    if any(part.opcode != "slice" for part in parts) or (source := parts[0].operands[0]).shape != concatenate.shape:
        return None
    for part in parts:
        if part.operands[0] is not source or (part["slice"][d].start, part["slice"][d].stride) != (start, 1):
            return None
        start += part.dims[d]
    return source


@MOVEMENT.on("concatenate")
def concatenate_in_groups(concatenate: Instruction) -> Instruction | None:
    parts, (d,), size = concatenate.operands, concatenate["dimensions"], MAX_PARTS // 4
    if len(parts) <= MAX_PARTS:
        return None
    return ops.concatenate([ops.concatenate(parts[k : k + size], d) for k in range(0, len(parts), size)], d)


@MOVEMENT.on("concatenate")
def update_after_stacking(stack: Instruction) -> Instruction | None:
    """Arrays that are updated at one place and then stacked, as a complex array's parts are, need one update."""
    updates, (d,) = [part.operands[0] for part in stack.operands if part.opcode == "reshape"], stack["dimensions"]
    if len(updates) != len(stack.operands) or not all(x.opcode == "dynamic-update-slice" and x.dims for x in updates):
        return None
    if {x.dims for x in updates} != {stack.dims[:d] + stack.dims[d + 1 :]}:
        return None
    if len({(x.operands[1].dims, x.operands[2:]) for x in updates}) > 1:
        return None
    target, update = (
        ops.concatenate([ops.reshape(x, (*x.dims[:d], 1, *x.dims[d:])) for x in arrays], d)
        for arrays in zip(*(x.operands[:2] for x in updates), strict=True)
    )
    starts = updates[0].operands[2:]
    return ops.dynamic_update_slice(target, update, [*starts[:d], ops.full(starts[0].dtype, (), 0), *starts[d:]])


@MOVEMENT.on(*ELEMENTWISE)
def compute_before_broadcasting(instruction: Instruction) -> Instruction | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), if each is a scalar or all spread alike."""
    if not all(operand.opcode == "broadcast" for operand in instruction.operands):
        return None
    placements = {operand["dimensions"] for operand in instruction.operands} - {()}
    if len(placements) > 1:
        return None
    placed = placements.pop() if placements else ()
    dims = tuple(instruction.dims[d] for d in placed)
    if dims == instruction.dims:
        return None
    small = [x.operands[0] if x["dimensions"] else ops.broadcast(x.operands[0], dims, ()) for x in instruction.operands]
    computed = Instruction(
        instruction.opcode, Shape(instruction.dtype, dims), small, instruction.attributes, instruction.origin
    )
    return ops.broadcast(computed, instruction.dims, placed)
