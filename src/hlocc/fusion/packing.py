"""Chooses how each large dot and convolution meets its operands.

It picks the dimension of the result that lies along vectors, and gives an operand a new layout where the microkernel
would otherwise stride through it. A new layout is a `copy` instruction, so like any other it takes in its
producers, joins its user's tiles, and is hoisted out of loops.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from hlocc.fusion import cost, indexing, orientation, triangles
from hlocc.fusion.indexing import Read
from hlocc.fusion.pairs import paired
from hlocc.fusion.stage import Stage, loop_variable
from hlocc.fusion.staging import has_generator
from hlocc.hlo import ops
from hlocc.hlo.attributes import Literal
from hlocc.hlo.dtypes import F32, F64, S32
from hlocc.hlo.graph import Computation, Instruction
from hlocc.hlo.shapes import Layout
from hlocc.index import flat
from hlocc.index.expr import Variable, variables_of
from hlocc.machine import Machine
from hlocc.passes.control import edited, with_bodies
from hlocc.passes.hoisting import invariants
from hlocc.reference.evaluator import evaluate_computation

MICROKERNEL_TYPES = F32, F64, S32
PACKING_ROWS = 48  # an operand that is read this many times repays being copied into panels
OWN_PACKING_ROWS = range(12, 100)  # so few that one tile has them all, and can pack a large operand as it goes
PACKED_VECTOR_CACHES = 3  # sizes of L2; a larger matrix that meets one vector is read faster as it lies
SMALL_SHARE = 16  # an operand this much smaller than the other is worth turning for inner products
STAGGERED_STRIDE = 8192
FAR_STRIDE = 512  # bytes; steps this long use few of the cache's sets


def panel_vectors(machine: Machine) -> int:
    """Registers across one row of the microkernel's block of totals."""
    return 4 if machine.vector_bytes == 16 and machine.vector_registers >= 32 else 2


def _panel_lanes(product: Instruction, machine: Machine) -> int:
    return panel_vectors(machine) * machine.vector_bytes // cost.register_bytes(product.dtype)


def vector_factor(stage: Stage) -> tuple[Variable, Read]:
    """The variable of a contraction that lies along vectors, and the factor that is loaded as vectors."""
    product, _, at, terms, _ = stage.roots[0]
    (along,) = at[product["vector_dimension"]].variables
    factors = indexing.term(product, at, terms or ())
    return along, next(factor for factor in factors if any(i.stride(along) for i in factor.at))


def pack_contractions(computation: Computation, machine: Machine, is_loop_body: bool = False) -> Computation:
    if not any(each.opcode in ("dot", "convolution", "while", "conditional") for each in computation.instructions):
        return computation
    fixed: set[Instruction] = set()
    if is_loop_body:
        state = enumerate(computation.root.operands)
        passed_on = {x for k, x in state if x.operands == computation.parameters and x.attributes.get("index") == k}
        fixed = invariants(computation.instructions, passed_on)
    copy, widened_first = cache(_copy), cache(orientation.widened_first)
    masked = triangles.masked_dots(computation)

    def edit(old: Instruction, new: Instruction) -> Instruction:
        if old.opcode not in ("dot", "convolution") or has_generator(old):
            return with_bodies(new, lambda body: pack_contractions(body, machine, body is old.attributes.get("body")))
        new = new.with_operands(list(map(widened_first, new.operands)))
        new, is_fixed = paired(new, machine) or new, [x in fixed or _is_constant(x) for x in old.operands]
        if old in masked:
            return packed(new, is_fixed, masked[old])
        longer = orientation.with_longer_rows(new, _panel_lanes(new, machine))
        return ops.reshape(packed(longer, is_fixed), old.dims)

    def packed(product: Instruction, is_fixed: list[bool], needed: triangles.Triangle | None = None) -> Instruction:
        if not (choice := _Contraction(product, is_fixed, machine).best()):
            return product
        layouts, dimension, back = choice.layouts, choice.dimension, None
        if dimension is not None and not needed and (found := orientation.turned(product, dimension)):
            layouts = layouts[:: -1 if product.opcode == "dot" else 1]
            (product, back), dimension = found, product.shape.rank - 1
        is_symmetric = triangles.is_symmetric(product)
        operands = [copy(x, layout) if layout else x for x, layout in zip(product.operands, layouts, strict=True)]
        product = product.with_operands(operands)
        if dimension is None:
            return product
        product = product.with_attributes(vector_dimension=dimension, packs_in_tiles=choice.packs_in_tiles)
        if needed:
            return product.with_attributes(triangle=needed)
        product = triangles.mirrored(product) if is_symmetric else product
        return ops.transpose(product, back) if back else product

    return edited(computation, edit)


def _is_constant(x: Instruction) -> bool:
    while x.opcode in ("convert", "reshape", "transpose", "reverse", "slice"):
        x = x.operands[0]
    return x.opcode == "constant" and x["literal"] is not None


def _copy(x: Instruction, layout: Layout) -> Instruction:
    """Constant weights are packed here, once."""
    shape = x.shape._replace(layout=layout)
    if not _is_constant(x):
        return Instruction("copy", shape, [x])
    values = evaluate_computation(Computation("weights", (), x), [])
    return Instruction("constant", shape, (), {"literal": Literal(np.asarray(values))}, x.origin)


class _Choice(NamedTuple):
    cycles: float
    dimension: int | None  # None for inner products, which the ordinary loop schedule takes
    layouts: list[Layout | None]
    packs_in_tiles: bool


class _Contraction:
    def __init__(self, product: Instruction, is_fixed: list[bool], machine: Machine) -> None:
        self.product, self.is_fixed, self.machine, self.group = product, is_fixed, machine, 0
        self.width = machine.vector_bytes // cost.register_bytes(product.dtype)
        self.panel = _panel_lanes(product, machine)
        summed = indexing.reduced_dims(product)
        variables = [loop_variable(position, n) for position, n in enumerate(product.dims + summed)]
        self.kept, self.summed = variables[: len(product.dims)], [v for v in variables[len(product.dims) :] if v.high]
        index = tuple(variable.expr for variable in variables)
        self.factors = indexing.term(product, index[: len(self.kept)], index[len(self.kept) :])
        self.used = [variables_of(factor.at) for factor in self.factors]
        self.terms = math.prod(summed)
        if (groups := product.attributes.get("feature_group_count", 1)) > 1:
            feature = self.kept[product["dim_labels"].output_feature]
            self.group = (feature.high + 1) // groups
            self.used[0] -= {feature}  # within one group, all lanes meet the same element of the input

    def best(self) -> _Choice | None:
        """None if the ordinary loop schedule would do as well."""
        choices = [self._along(d) for d, v in enumerate(self.kept) if (v in self.used[0]) != (v in self.used[1])]
        best = min((choice for choice in reversed(choices) if choice), key=lambda choice: choice.cycles, default=None)
        inner = self._along_terms() if best and self.summed else None
        return inner if inner and best and inner.cycles <= best.cycles else best

    def _along_terms(self) -> _Choice | None:
        """Vectors of terms, from operands that lie that way already or are small enough to turn."""
        last, layouts = self.summed[-1], list[Layout | None]([None, None])
        cycles = self.product.size * (self.terms / (last.high + 1) * math.ceil((last.high + 1) / self.width) + 8)
        for side, factor in enumerate(self.factors):
            if _stride(factor, last) != 1:
                is_small = SMALL_SHARE * factor.array.size <= self.factors[1 - side].array.size
                if not is_small or self.product.opcode != "dot":
                    return None
                layouts[side] = self._layout(factor, factor.at.index(last.expr), 0, is_summed_last=True)
                cycles += factor.array.size
        return _Choice(cycles, None, layouts, False)

    def _along(self, dimension: int) -> _Choice | None:
        variable, result = self.kept[dimension], self.product
        side = int(variable in self.used[1])
        columns, extent = self.factors[side], variable.high + 1
        (minor,) = (d for d, i in enumerate(columns.at) if variable in i.variables)
        rows = math.prod(v.high + 1 for v in self.kept if v not in self.used[side])
        is_contiguous = _stride(columns, variable) == 1
        if self.group and (not side or self.group % self.width):
            return None
        is_kept_near = self.is_fixed[side] and columns.array.shape.bytes <= PACKED_VECTOR_CACHES * self.machine.l2_bytes
        if columns.at[minor].stride(variable) != 1 or (rows == 1 and (is_contiguous or not is_kept_near)):
            return None  # a matrix that is read once is best read as it lies, by a loop that fuses its producers

        layouts: list[Layout | None] = [None, None]
        cycles = result.size / extent * math.ceil(extent / self.width) * self.terms * (0.5 if rows >= 4 else 1)
        cycles += 1.5 * result.size if math.prod(result.dims[dimension + 1 :]) > 1 else 0
        panel = self.panel * (1 if rows > 2 else 2 if rows == 2 else 4)  # few rows need more columns in flight
        panel = math.gcd(panel, self.group)
        may_block = columns.at[minor] == variable.expr and extent > panel
        is_reread = rows >= PACKING_ROWS and may_block and extent * self.terms * result.dtype.bytes > 1 << 14
        packs_in_tiles = is_contiguous and may_block and rows in OWN_PACKING_ROWS and self._is_far(side, extent)
        if (is_reread and not packs_in_tiles) or self.group or not is_contiguous:
            layouts[side] = self._layout(columns, minor, panel if may_block else 0)
            cycles += columns.array.size * (0.25 if is_contiguous else 0.7) * (0.02 if self.is_fixed[side] else 1)

        scalars = self.factors[1 - side]
        step = _stride(scalars, self.summed[-1]) if self.summed else 1
        if extent >= 4 * self.panel and (step or 0) * result.dtype.bytes >= FAR_STRIDE and not self.group:
            (along,) = (d for d, i in enumerate(scalars.at) if self.summed[-1] in i.variables)
            layouts[1 - side] = self._layout(scalars, along, 0, is_summed_last=True)
            cycles += scalars.array.size * 0.7
        elif result.opcode == "dot" and extent >= 16 * self.panel and rows >= PACKING_ROWS and step == 1:
            layouts[1 - side] = self._staggered(scalars)
        return _Choice(cycles, dimension, layouts, packs_in_tiles)

    def _is_far(self, side: int, columns: int) -> bool:
        """Whether an operand of a plain matrix product is large, new at each call, and in memory as it is."""
        x, product = self.product.operands[side], self.product
        is_plain = product.opcode == "dot" and len(self.summed) == 1 and product.dtype in MICROKERNEL_TYPES
        while x.opcode in ("reshape", "dynamic-slice"):
            x = x.operands[0]
        size = self.terms * columns * x.dtype.bytes
        return is_plain and not (self.is_fixed[side] or has_generator(x)) and size > self.machine.l2_bytes

    def _staggered(self, factor: Read) -> Layout | None:
        """Rows a whole number of pages apart all fall in the same few sets of the cache, so pad them."""
        array = factor.array
        if factor.at[-1] != self.summed[-1].expr or array.dims[-1] * array.dtype.bytes % STAGGERED_STRIDE:
            return None
        return Layout(tuple(reversed(range(len(array.dims)))), ((array.dims[-1] + 64 // array.dtype.bytes,),))

    def _layout(self, factor: Read, minor: int, panel: int, is_summed_last: bool = False) -> Layout:
        """`minor` last, and what is summed over just before it. With a panel, each `panel` columns lie together."""
        others = [d for d in range(len(factor.at)) if d != minor]
        summed = [d for d in others if not factor.at[d].variables.isdisjoint(self.summed)]
        is_together = panel or is_summed_last or len(summed) < 2
        order = [*(d for d in others if d not in summed), *summed, minor] if is_together else [*others, minor]
        tiles = ((*(factor.array.dims[d] for d in summed), panel),) if panel else ()
        return Layout(tuple(reversed(order)), tiles)


def _stride(read: Read, variable: Variable) -> int | None:
    """How far apart in memory neighbours along `variable` are."""
    array, at = indexing.source_of(read)
    return flat.flatten(at, array.dims).stride(variable)
