"""The whole pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cached_property

from hlocc import hlo, runtime
from hlocc.cpu.driver import Driver
from hlocc.errors import Source
from hlocc.fusion.listing import as_hlo
from hlocc.fusion.packing import pack_contractions
from hlocc.fusion.plan import Plan, fuse
from hlocc.hlo.graph import Module
from hlocc.kernel import printer
from hlocc.kernel.ir import Function
from hlocc.llvm import pipeline
from hlocc.llvm.lower import lower
from hlocc.llvm.target import machine_for
from hlocc.memory.assignment import Assignment, assign
from hlocc.options import Options
from hlocc.passes.loops import hoist_invariants
from hlocc.passes.pipeline import optimize
from hlocc.runtime import cache
from hlocc.runtime.abi import Image, Signature
from hlocc.runtime.signature import refusal_of, signature_of

UNIT_SIZE = 150  # instructions; smaller functions share an LLVM module, which has a cost of its own


def compile(
    program: str | bytes | os.PathLike[str] | Module, target: str = "cpu", **keywords: object
) -> runtime.Executable:
    """Compile HLO, given as text or as a path, to native code. Bad input raises `hlocc.Error`."""
    options = Options.resolve(target, keywords)
    source = program if isinstance(program, Module) else hlo.read(program)
    compilation = Compilation(source, options)
    if options.cache:
        key = cache.key(
            hlo.to_text(source) if isinstance(source, Module) else source.text, options, compilation.machine
        )
        if not (image := cache.get(key)):
            cache.put(key, image := compilation.image())
    else:
        image = compilation.image()
    # A new one, so that the executable does not keep every stage of this compilation alive.
    return runtime.load(image, compilation.machine, Compilation(source, options), options.cache)


def listings(module: Module, options: Options) -> Compilation:
    return Compilation(module, options)


class Compilation:
    """The stages of compiling one module. Each is worked out when it is first asked for."""

    def __init__(self, source: Source | Module, options: Options) -> None:
        self.source, self.options, self.machine = source, options, machine_for(options)
        self.is_plain = options.schedule == "plain"

    @cached_property
    def module(self) -> Module:
        module = self.source if isinstance(self.source, Module) else hlo.parse(self.source)
        hlo.verify(module)
        return module

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.module)

    @cached_property
    def plan(self) -> Plan:
        entry = optimize(self.module).entry
        if not self.is_plain:
            entry = pack_contractions(entry, self.machine)
        return fuse(hoist_invariants(entry), self.machine, is_tiled=not self.is_plain)

    @cached_property
    def buffers(self) -> Assignment:
        return assign(self.plan, self.signature.aliases)

    def driver(self) -> Driver:
        return Driver(self.plan, self.buffers, self.machine, self.is_plain)

    def image(self) -> Image:
        driver = self.driver()
        objects = pipeline.compile_all(self._units(driver.functions()), self.machine, self.options)
        needs = self.buffers.constants, driver.arena_bytes, driver.scratch_bytes, tuple(driver.imports)
        return Image(self.signature, tuple(objects), *needs, refusal_of(self.module))

    def _units(self, functions: Iterable[Function]) -> Iterator[str]:
        batch: list[Function] = []
        for function in functions:
            batch.append(function)
            if sum(each.size for each in batch) >= UNIT_SIZE:
                yield lower(batch, self.machine, self.options.alias_scopes)
                batch = []
        if batch:
            yield lower(batch, self.machine, self.options.alias_scopes)

    # What people look at

    @cached_property
    def hlo(self) -> str:
        return hlo.to_text(Module(self.module.name, as_hlo(self.plan), tables=self.module.tables))

    @cached_property
    def kernel_ir(self) -> str:
        functions = list(self.driver().functions())
        return "\n".join(map(printer.to_text, {**dict.fromkeys(functions), **functions[-1].callees}))

    @cached_property
    def _whole_unit(self) -> str:
        return lower(self.driver().functions(), self.machine, self.options.alias_scopes)

    @cached_property
    def llvm_ir(self) -> str:
        return pipeline.header(self.machine) + self._whole_unit

    @cached_property
    def optimized_llvm_ir(self) -> str:
        return pipeline.optimized_text(self._whole_unit, self.machine, self.options)

    @cached_property
    def assembly(self) -> str:
        return pipeline.assembly(self._whole_unit, self.machine, self.options)

    @cached_property
    def object_code(self) -> bytes:
        return pipeline.object_code(self._whole_unit, self.machine, self.options)
