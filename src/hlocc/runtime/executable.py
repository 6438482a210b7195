"""What `hlocc.compile` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from hlocc.errors import UnsupportedError
from hlocc.hlo.attributes import Array
from hlocc.hlo.devices import Grid
from hlocc.machine import Machine
from hlocc.runtime.abi import Image, Signature

if TYPE_CHECKING:
    from hlocc.runtime.cuda.program import GpuProgram
    from hlocc.runtime.program import Program


class Listings(Protocol):
    """A program at each stage of compiling, worked out when it is first asked for."""

    @property
    def hlo(self) -> str: ...
    @property
    def kernel_ir(self) -> str: ...
    @property
    def llvm_ir(self) -> str: ...
    @property
    def optimized_llvm_ir(self) -> str: ...
    @property
    def assembly(self) -> str: ...
    @property
    def object_code(self) -> bytes: ...


def load(image: Image, machine: Machine, listings: Listings, use_cache: bool = True) -> Executable:
    """Link an image into this process. One that cannot run here can still be looked at, and says why when called."""
    if image.digest and not image.refusal:
        hint = "hint: compile it with hlocc.on_threads or hlocc.on_ranks"
        return Executable(image.signature, listings, f"{image.signature.name} is for {Grid(*image.grid)}\n{hint}")
    if machine.is_gpu:
        from hlocc.runtime.cuda.program import GpuProgram

        return Executable(image.signature, listings, image.refusal or GpuProgram(image))
    return Executable(image.signature, listings, link(image, machine, use_cache))


def link(image: Image, machine: Machine, use_cache: bool) -> Program | str:
    """The program, or why it cannot run here."""
    # These bring in LLVM, which `hlocc.load` does without though it uses other parts of this package.
    from hlocc.llvm.target import why_host_cannot_run
    from hlocc.runtime.library import library
    from hlocc.runtime.program import Program

    refusal = image.refusal
    if not refusal and (reason := why_host_cannot_run(machine)):
        refusal = f"cannot run {image.signature.name}: {reason}"
    return refusal or Program(image, machine.threads, library(use_cache))


class Executable:
    """A compiled program. `executable(*arguments)` gives an array, or tuples of them as the root nests.

    `donate=(0, 2)` lets the program write its results over those arguments, where the module aliases them.
    """

    # With `__call__` in a slot, a call goes straight to native code with no Python frame between.
    __slots__ = ("__call__", "__weakref__", "_listings", "_program", "signature")
    __call__: Callable[..., Any]

    def __init__(
        self, signature: Signature, listings: Listings, program_or_refusal: Program | GpuProgram | str
    ) -> None:
        self.signature, self._listings, self._program = signature, listings, program_or_refusal
        if isinstance(program_or_refusal, str):
            self.__call__ = functools.partial(_refuse, program_or_refusal)
        else:
            self.__call__ = program_or_refusal.function()

    def run_into(self, arguments: Sequence[Any], results: Sequence[Array], allocate: Callable[[int], Array]) -> None:
        """Run in the caller's memory, so that tests can put every buffer against a guard page.

        `results` has a dense array for each leaf. `allocate(bytes)` supplies the arena and each thread's scratch,
        aligned to 64; it is only asked for multiples of 64.
        """
        if isinstance(self._program, str):
            _refuse(self._program)
        self._program.run_into(arguments, results, allocate)

    @property
    def temporary_bytes(self) -> tuple[int, int]:
        """The memory that a call needs besides its arguments and results: an arena, and scratch for each thread."""
        if isinstance(self._program, str):
            _refuse(self._program)
        return self._program.temporary_bytes

    @property
    def hlo(self) -> str:
        """The module after hlocc's passes, with a fusion for each kernel."""
        return self._listings.hlo

    @property
    def kernel_ir(self) -> str:
        return self._listings.kernel_ir

    @property
    def llvm_ir(self) -> str:
        return self._listings.llvm_ir

    @property
    def optimized_llvm_ir(self) -> str:
        return self._listings.optimized_llvm_ir

    @property
    def assembly(self) -> str:
        return self._listings.assembly

    @property
    def object_code(self) -> bytes:
        return self._listings.object_code

    def __repr__(self) -> str:
        parameters = ", ".join(map(str, self.signature.parameters))
        return f"<hlocc executable {self.signature.name}({parameters}) -> {self.signature.result}>"


def _refuse(reason: str, /, *arguments: object, **keywords: object) -> NoReturn:
    raise UnsupportedError(reason)
