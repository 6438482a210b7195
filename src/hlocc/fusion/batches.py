"""Finds the dimensions along which a loop is a batch of loops that never meet, as `vmap` makes them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from hlocc.fusion import indexing
from hlocc.fusion.indexing import PIECEWISE, SAME_INDEX, Read
from hlocc.fusion.stage import hero_stage, loop_stage
from hlocc.fusion.staging import has_generator
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.patterns import combining_opcode, splat_value
from hlocc.index.expr import Expr, Index, Lookup

Array = tuple[Instruction, int]  # an instruction and, if it is a tuple, the number of one of its arrays
Dimension = tuple[Array, int]


def array_of(value: Instruction) -> Array:
    return (value.operands[0], value["index"]) if value.opcode == "get-tuple-element" else (value, 0)


def arrays_of(value: Instruction) -> list[Array]:
    if value.opcode == "tuple":
        return [array_of(operand) for operand in value.operands]
    return [(value, k) for k in range(len(value.shape.elements))] if value.shape.is_tuple else [array_of(value)]


def dims_of(array: Array) -> tuple[int, ...]:
    instruction, k = array
    return instruction.shape.elements[k].dims if instruction.shape.is_tuple else instruction.dims


class Batches:
    """Sorts the dimensions of all arrays in a loop into classes that stay in step.

    A class is mixed if some element depends on one at another position along it. Any other may be cut into tiles.
    """

    def __init__(self, loop: Instruction) -> None:
        self._parent: dict[Dimension, Dimension] = {}
        self._mixed: list[Dimension] = []
        self._is_opaque = False
        self._arrays: list[Array] = []
        self._loop(loop)

    def class_of(self, array: Array, d: int) -> Dimension:
        dimension = array, d
        while (parent := self._parent.get(dimension, dimension)) != dimension:
            self._parent[dimension] = self._parent.get(parent, parent)
            dimension = parent
        return dimension

    def free_classes(self) -> set[Dimension]:
        mixed, seen = {self.class_of(*dimension) for dimension in self._mixed}, set()
        for array in self._arrays:
            classes = [self.class_of(array, d) for d in range(len(dims_of(array)))]
            mixed.update(each for each in classes if classes.count(each) > 1)
            seen.update(classes)
        return set() if self._is_opaque else seen - mixed

    def _join(self, first: Dimension, second: Dimension) -> None:
        first, second = self.class_of(*first), self.class_of(*second)
        if first != second:
            self._parent[first] = second

    def _same(self, firsts: Iterable[Array], seconds: Iterable[Array]) -> None:
        for first, second in zip(firsts, seconds, strict=True):
            for d in range(len(dims_of(first))):
                self._join((first, d), (second, d))

    def _loop(self, loop: Instruction) -> None:
        condition, body = loop["condition"], loop["body"]
        for other in (condition.parameters[0], body.parameters[0], body.root):
            self._same(arrays_of(loop), arrays_of(other))
        self._computation(body)
        if (masks := _masks(loop)) is None:
            self._computation(condition)
        else:  # each tile may stop when its own flags are clear
            self._computation(condition, skip=condition.root)
            self._same([array_of(condition.root.operands[0])] * len(masks), map(array_of, masks))

    def _computation(self, computation: Computation, skip: Instruction | None = None) -> None:
        for instruction in computation.instructions:
            if instruction is not skip and instruction.opcode not in ("tuple", "get-tuple-element"):
                self._arrays += arrays_of(instruction)
                self._instruction(instruction)

    def _instruction(self, instruction: Instruction) -> None:
        opcode, operands, outputs = instruction.opcode, instruction.operands, arrays_of(instruction)
        if opcode == "while":
            self._same(outputs, arrays_of(operands[0]))
            self._loop(instruction)
        elif opcode == "conditional":
            for branch, operand in zip(instruction["branch_computations"], operands[1:], strict=True):
                self._same(arrays_of(operand), arrays_of(branch.parameters[0]))
                self._same(outputs, arrays_of(branch.root))
                self._computation(branch)
        elif opcode == "custom-call" or instruction.attributes.get("feature_group_count", 1) > 1:
            self._is_opaque = True
        elif opcode in SAME_INDEX:
            self._same(outputs * len(operands), map(array_of, operands))
        elif operands:
            self._accesses(instruction, outputs)

    def _accesses(self, instruction: Instruction, outputs: list[Array]) -> None:
        """Dimensions that one loop variable walks from end to end stay in step. All others are mixed."""
        tested: list[Expr] = []
        if has_generator(instruction):
            stage, at = loop_stage(instruction)
            needs = indexing.reads(instruction, at)
            if instruction.opcode in PIECEWISE:
                tested += (condition for case in indexing.cases(instruction, at) for condition in case.conditions)
                needs += (Read(x, ()) for x in instruction.operands if all(x is not need.array for need in needs))
        else:
            shape = next(instruction.shape.leaves())
            stage, needs = hero_stage(instruction, (Instruction("parameter", shape),) * len(outputs))
            at = stage.roots[0].at
            if instruction.opcode == "scatter":
                moved = instruction["scatter_dims_to_operand_dims"]
                at = tuple(i * 2 if d in moved else i for d, i in enumerate(indexing.scatter_reads(instruction, at)[1]))
                self._mixed += ((outputs[0], d) for d in moved)
            else:
                tested += (stage.variables[position].expr for position in stage.whole)
            self._same(outputs[: len(stage.overwrites)], map(array_of, instruction.operands[: len(stage.overwrites)]))
        self._relate([*((output, at) for output in outputs), *((array_of(x), i) for x, i in needs)], tested)

    def _relate(self, accesses: Sequence[tuple[Array, Index]], tested: Sequence[Expr]) -> None:
        tangled = {variable for expr in tested for variable in expr.variables}
        walks: dict[object, list[Dimension]] = {}
        for array, index in accesses:
            for d, n in enumerate(dims_of(array)):
                terms = index[d].terms if index else ()
                is_walk = len(terms) == 1 and terms[0][0] in index[d].variables and terms[0][1] == 1
                if is_walk and (index[d].low, index[d].high) == (0, n - 1):
                    walks.setdefault(terms[0][0], []).append((array, d))
                else:
                    self._mixed.append((array, d))
                    tangled.update(v for atom, _ in terms if not isinstance(atom, Lookup) for v in atom.variables)
        for variable, (first, *others) in walks.items():
            for other in others:
                self._join(first, other)
            if variable in tangled or first[0] != accesses[0][0]:  # the latter: it is summed over
                self._mixed.append(first)


def _masks(loop: Instruction) -> list[Instruction] | None:
    """If a loop goes on while any of some flags is set, and changes nothing where its flag is clear: those flags."""
    test, body = loop["condition"].root, loop["body"]
    if test.opcode != "reduce" or combining_opcode(test["to_apply"]) != "or" or splat_value(test.operands[1]):
        return None
    names, masks = _structural_names(loop["condition"], body), []
    for k, result in enumerate(body.root.operands):
        state = body.parameters[0], k
        if array_of(result) != state:
            if result.opcode != "select" or array_of(result.operands[2]) != state:
                return None
            flag = result.operands[0]
            masks.append(flag.operands[0] if flag.opcode == "broadcast" else flag)
    return masks if all(names[mask] == names[test.operands[0]] for mask in masks) else None


def _structural_names(*computations: Computation) -> dict[Instruction, int]:
    """Equal numbers for equal values, in computations of the same parameter."""
    numbers: dict[Hashable, int] = {}
    names: dict[Instruction, int] = {}
    for computation in computations:
        for x in computation.instructions:
            key = x.opcode, x.shape, *x.attributes.items(), *(names[operand] for operand in x.operands)
            names[x] = numbers.setdefault(key, len(numbers))
    return names
