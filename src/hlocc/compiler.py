"""The whole pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial

from hlocc import hlo, runtime
from hlocc.cpu.driver import Driver
from hlocc.cpu.fft.planning import native_ffts
from hlocc.dump import Dump
from hlocc.errors import Source, UnsupportedError
from hlocc.fusion.listing import as_hlo
from hlocc.fusion.packing import pack_contractions
from hlocc.fusion.plan import Plan, fuse
from hlocc.fusion.scatters import share_scatters
from hlocc.fusion.splitting import split_batched_loops
from hlocc.fusion.time_steps import block_time_steps
from hlocc.hlo import devices
from hlocc.hlo.digest import digest_of
from hlocc.hlo.graph import Module
from hlocc.kernel import printer
from hlocc.kernel.ir import Function
from hlocc.llvm import linker, pipeline
from hlocc.llvm.target import machine_for, why_host_cannot_run
from hlocc.llvm.units import units_of
from hlocc.llvm.whole import OpenModule, WholeModule
from hlocc.memory import listing as buffer_listing
from hlocc.memory.assignment import Assignment, assign
from hlocc.options import Options
from hlocc.passes.hoisting import hoist_invariants
from hlocc.passes.pipeline import Runner, optimize
from hlocc.passes.sparse_dots import skip_known_zeros
from hlocc.runtime import cache, compiling
from hlocc.runtime.abi import MAIN, Image, Signature
from hlocc.runtime.signature import refusal_of, signature_of


def compile(
    program: str | bytes | os.PathLike[str] | Module, target: str = "cpu", **keywords: object
) -> runtime.Executable:
    """Compile HLO, given as text or as a path, to native code. Bad input raises `hlocc.Error`."""
    options = Options.resolve(target, keywords)
    source = program if isinstance(program, Module) else hlo.read(program)
    compilation = listings(source, options)
    with compiling.undisturbed():
        image = compilation.cached_image()
    return runtime.load(image, compilation.machine, compilation.listings(), options.cache)


def listings(source: Source | Module, options: Options) -> Compilation:
    if options.target == "cuda":
        from hlocc.gpu_compiler import GpuCompilation  # here, so that the CPU's users never wait for it to load

        return GpuCompilation(source, options)
    return Compilation(source, options)


class Compilation:
    """The stages of compiling one module. Each is worked out when it is first asked for."""

    target = "cpu"
    is_for_cpu = True

    def __init__(self, source: Source | Module, options: Options) -> None:
        if options.target != self.target:
            raise UnsupportedError(f"this is only for the {self.target} target")
        self.source, self.options, self.machine = source, options, machine_for(options)
        self.is_plain = options.schedule == "plain"

    @cached_property
    def module(self) -> Module:
        module = self.source if isinstance(self.source, Module) else hlo.parse(self.source)
        hlo.verify(module)
        return devices.with_grid(module, self.options.replicas, self.options.partitions)

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.module)

    @cached_property
    def dump(self) -> Dump | None:
        if not self.options.dump_to:
            return None
        dump = Dump(self.options.dump_to, self.module.name)
        dump.write("before_optimizations.txt", hlo.to_text(self.module))
        return dump

    @cached_property
    def plan(self) -> Plan:
        run = Runner(self.options.disable_passes, self.dump)
        own_rules = [native_ffts(self.machine)] if self.is_for_cpu and not self.is_plain else []
        plan = self.fused(optimize(self.module, run, *own_rules), run)
        if self.dump:
            self.dump.write("after_optimizations.txt", self._as_text(plan))
        return plan

    def fused(self, module: Module, run: Runner) -> Plan:
        if not self.is_plain:
            module = run.on_entry("skip-known-zeros", skip_known_zeros, module)
            module = run.on_entry("split-batched-loops", partial(split_batched_loops, machine=self.machine), module)
            module = run.on_entry("block-time-steps", partial(block_time_steps, machine=self.machine), module)
            module = run.on_entry("share-scatters", partial(share_scatters, machine=self.machine), module)
            module = run.on_entry("pack-contractions", partial(pack_contractions, machine=self.machine), module)
        module = run.on_entry("hoist-invariants", hoist_invariants, module)
        return fuse(module.entry, self.machine, is_tiled=not self.is_plain)

    @cached_property
    def buffers(self) -> Assignment:
        buffers = assign(self.plan, self.signature.aliases, self.is_for_cpu)
        if self.dump:
            self.dump.write("after_optimizations-buffer-assignment.txt", buffer_listing.to_text(buffers))
        return buffers

    def driver(self) -> Driver:
        return Driver(self.plan, self.buffers, self.machine, self.is_plain)

    def image(self, driver: Driver | None = None) -> Image:
        driver = driver or self.driver()
        if self.options.needs_whole_module:
            self.whole = self.whole_of(driver)
            objects = [self.whole.object_code]
        else:
            objects = pipeline.compile_all(self._units(driver.functions()), self.machine, self.options)
        linked = () if why_host_cannot_run(self.machine) else (linker.link(objects, [MAIN]),)
        needs = self.buffers.constants, driver.arena_bytes, driver.scratch_bytes, tuple(driver.imports)
        grid = devices.grid_of(self.module)
        digest = digest_of(self.module) if devices.needs_several(self.module) else ""
        return Image(self.signature, linked, *needs, refusal_of(self.module), grid, (*driver.exchanges,), digest)

    def cached_image(self) -> Image:
        if not self.options.cache:
            return self.image()
        text = hlo.to_text(self.source) if isinstance(self.source, Module) else self.source.text
        key = cache.key(text, self.options, self.machine)
        if not (image := cache.get(key)):
            cache.put(key, image := self.image())
        return image

    def listings(self) -> Compilation:
        """A new one, so that an executable does not keep every stage alive; but what hooks have made must be shown."""
        return self if self.options.needs_whole_module else type(self)(self.source, self.options)

    def _units(self, functions: Iterable[Function]) -> Iterator[str]:
        return units_of(functions, self.machine, self.options)

    # What people look at

    @cached_property
    def hlo(self) -> str:
        return self._as_text(self.plan)

    def _as_text(self, plan: Plan) -> str:
        return hlo.to_text(Module(self.module.name, as_hlo(plan), tables=self.module.tables))

    @cached_property
    def kernel_ir(self) -> str:
        functions = list(self.driver().functions())
        return "\n".join(map(printer.to_text, {**dict.fromkeys(functions), **functions[-1].callees}))

    @cached_property
    def whole(self) -> WholeModule:
        return self.whole_of(self.driver())

    def whole_of(self, driver: Driver) -> WholeModule:
        if self.options.needs_whole_module:
            return OpenModule(driver.functions(), self.machine, self.options, self.dump)
        return WholeModule(driver.functions(), self.machine, self.options)

    @property
    def llvm_ir(self) -> str:
        return self.whole.text

    @property
    def optimized_llvm_ir(self) -> str:
        return self.whole.optimized_text

    @property
    def assembly(self) -> str:
        return self.whole.assembly

    @property
    def object_code(self) -> bytes:
        return self.whole.object_code
