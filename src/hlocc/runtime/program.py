"""An image that has been linked into this process, and the calls that native code hands back to Python."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from hlocc.errors import ArgumentError, Error
from hlocc.hlo.arguments import check_arguments
from hlocc.hlo.attributes import Array
from hlocc.hlo.shapes import Shape
from hlocc.llvm import jit
from hlocc.runtime import arrays, blocks, entry, symbols, threads
from hlocc.runtime.abi import Image, Signature
from hlocc.runtime.library import Library

_SCRATCH_SPACING = 128  # threads share no pair of cache lines


class OutOfMemoryError(Error, MemoryError):
    """A call's results and temporaries do not fit in memory."""


class Program:
    """Nothing here refers back to a `Program`, so its code is unloaded as soon as the last caller lets go."""

    def __init__(self, image: Image, thread_count: int, library: Library) -> None:
        self._signature = signature = image.signature
        self._library, self._arena_bytes, self._scratch_bytes = library, image.arena_bytes, image.scratch_bytes
        self.parameters = [leaf for shape in signature.parameters for leaf in shape.leaves()]
        self.results = list(signature.result.leaves())

        imports = library.program_imports | {name: symbols.address_of(name) for name in image.imports}
        code = jit.link(image.objects, ["hlocc_main"], imports)
        constants = arrays.aligned_bytes(len(image.constants))
        constants[:] = np.frombuffer(image.constants, np.uint8)
        leaves = _leaf_table(self.parameters, self.results, signature)
        nest = _nesting(signature.result)
        scratch_offset = _round_up(image.arena_bytes, _SCRATCH_SPACING)
        scratch_stride = _round_up(image.scratch_bytes, _SCRATCH_SPACING)
        workspace_bytes = scratch_offset + scratch_stride * thread_count
        needed_bytes = workspace_bytes + sum(shape.bytes for shape in self.results)
        self.table = entry.Program(
            main=code["hlocc_main"],
            constants=arrays.address(constants),
            threads=thread_count,
            workspace_bytes=min(workspace_bytes, blocks.MAX_BYTES),
            scratch_offset=scratch_offset,
            scratch_stride=scratch_stride,
            direct_count=-1 if any(shape.is_tuple for shape in signature.parameters) else len(self.parameters),
            argument_count=len(self.parameters),
            arguments=ctypes.addressof(leaves),
            result_count=len(self.results),
            results=ctypes.addressof(leaves) + len(self.parameters) * ctypes.sizeof(entry.Leaf),
            nest=nest and id(nest),
            fail=functools.partial(_fail, signature.name, image.imports, needed_bytes),
        )
        pointees = (self.table, code, constants, leaves, nest)
        self._call_checked = library.builtin("hlocc_call_checked", ctypes.addressof(self.table), None, pointees)
        self._call_if_fit = library.builtin("hlocc_call", ctypes.addressof(self.table), lambda *_: None, pointees)

    @property
    def temporary_bytes(self) -> tuple[int, int]:
        return self._arena_bytes, self._scratch_bytes

    def function(self) -> Callable[..., Any]:
        return self._library.builtin("hlocc_call", ctypes.addressof(self.table), self._convert_and_call)

    def run_into(self, arguments: Sequence[Any], results: Sequence[Array], allocate: Callable[[int], Array]) -> None:
        leaves = self._leaves(arguments)
        given = [array.nbytes if arrays.is_dense(array) and array.flags.writeable else None for array in results]
        if given != (expected := [shape.bytes for shape in self.results]):
            raise ArgumentError(f"the results must be dense, writeable arrays of {expected} bytes")
        for result, argument in self._signature.aliases.items():
            ctypes.memmove(arrays.address(results[result]), arrays.address(leaves[argument]), expected[result])
        table = self.table
        arena = _allocated(allocate, self._arena_bytes)
        scratches = [_allocated(allocate, self._scratch_bytes) for _ in range(table.threads)]
        scratch_pointers = _pointers(scratches)
        call = threads.Call(threads=table.threads, scratches=ctypes.addressof(scratch_pointers))
        buffers = _pointers(leaves), _pointers(results), table.constants, arrays.address(arena)
        if status := self._library.run(table.main, *buffers, ctypes.byref(call)):
            table.fail(status)

    def _convert_and_call(self, *arguments: Any, donate: Iterable[int] | None = None) -> Any:
        # NumPy scalars and JAX arrays are common, and need no more than a view.
        views = arrays.views_of(arguments) if donate is None and self.table.direct_count > 0 else None
        if views and (outcome := self._call_if_fit(*views)) is not None:
            return outcome
        leaves = self._leaves(arguments)
        donated: list[Array | None] = [None] * len(self.results)
        if donate is not None:
            offered = self._leaf_numbers(donate)
            for result, argument in self._signature.aliases.items():
                if argument in offered and self._may_overwrite(leaves, argument, result):
                    offered.remove(argument)
                    donated[result] = leaves[argument]
        return self._call_checked(*leaves, *donated)

    def _leaves(self, arguments: Sequence[Any]) -> list[Array]:
        checked = check_arguments(self._signature.parameter_names, self._signature.parameters, arguments)
        return list(map(arrays.laid_out, checked, self.parameters))

    def _leaf_numbers(self, positions: Iterable[int]) -> set[int]:
        counts = (sum(1 for _ in shape.leaves()) for shape in self._signature.parameters)
        spans = dict(enumerate(itertools.pairwise(itertools.accumulate(counts, initial=0))))
        try:
            return {leaf for position in positions for leaf in range(*spans[position])}
        except (KeyError, TypeError):
            raise ArgumentError(f"donate takes a tuple of positions below {len(spans)}, not {positions!r}") from None

    def _may_overwrite(self, leaves: list[Array], argument: int, result: int) -> bool:
        array = leaves[argument]
        return (
            array.flags.writeable
            and self.parameters[argument] == self.results[result]
            and not any(np.may_share_memory(array, other) for n, other in enumerate(leaves) if n != argument)
        )


def _leaf_table(parameters: list[Shape], results: list[Shape], signature: Signature) -> ctypes.Array[Any]:
    shapes = parameters + results
    numbers = [min(n, blocks.MAX_BYTES) for shape in shapes for n in (*shape.dims, *arrays.strides_of(shape))]
    table: Any = (entry.Leaf * len(shapes))()
    table.dims_and_strides = (ctypes.c_int64 * len(numbers))(*numbers)
    position = ctypes.addressof(table.dims_and_strides)
    for index, shape in enumerate(shapes):
        width = shape.rank * ctypes.sizeof(ctypes.c_int64)
        table[index] = entry.Leaf(
            dtype=shape.dtype.numpy,
            rank=shape.rank,
            dims=position,
            strides=position + width,
            bytes=min(shape.bytes, blocks.MAX_BYTES),
            starts_as=signature.aliases.get(index - len(parameters), -1),
        )
        position += 2 * width
    return table  # type: ignore[no-any-return]


def _nesting(shape: Shape) -> Callable[[tuple[Array, ...]], Any] | None:
    if not shape.is_tuple:
        return operator.itemgetter(0)
    if any(element.is_tuple for element in shape.elements):
        return lambda leaves: arrays.nest(shape, iter(leaves))
    return None


def _fail(name: str, imports: Sequence[str], needed_bytes: int, status: int) -> NoReturn:
    if status != entry.OUT_OF_MEMORY:
        raise Error(f"{symbols.failure(imports, status)} in {name}")
    raise OutOfMemoryError(f"out of memory: the results and temporaries of {name} take {needed_bytes:,} bytes")


def _allocated(allocate: Callable[[int], Array], count: int) -> Array:
    """Rounding up lets a caller end the buffer at a guard page and still start it aligned."""
    rounded = _round_up(count, blocks.ALIGNMENT)
    array = allocate(rounded)
    if rounded and (array.nbytes < rounded or arrays.address(array) % blocks.ALIGNMENT):
        raise ArgumentError(f"allocate({rounded}) must give that many bytes, aligned to {blocks.ALIGNMENT}")
    return array


def _pointers(buffers: Sequence[Array]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(buffers))(*map(arrays.address, buffers))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
