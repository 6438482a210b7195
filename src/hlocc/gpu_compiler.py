"""The pipeline for NVIDIA's GPUs, where it differs from the CPU's."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial

from hlocc.compiler import Compilation
from hlocc.dump import Dump
from hlocc.errors import OptionError, Source, UnsupportedError
from hlocc.fusion.plan import Plan, fuse
from hlocc.gpu.launches import Step
from hlocc.gpu.program import Kernels, adapt
from hlocc.gpu.tiling import BlockGrouping, LoneGrouping
from hlocc.gpu.work import Scheduler
from hlocc.hlo import devices
from hlocc.hlo.graph import Module
from hlocc.kernel import printer
from hlocc.kernel.ir import Function
from hlocc.llvm import pipeline
from hlocc.llvm.nvptx import gpu_machine
from hlocc.llvm.whole import OpenModule, WholeModule
from hlocc.machine import Machine
from hlocc.options import Options
from hlocc.passes.hoisting import hoist_invariants
from hlocc.passes.pipeline import Runner
from hlocc.runtime.abi import Image
from hlocc.runtime.cuda.device import default_sm
from hlocc.runtime.cuda.program import image_objects
from hlocc.runtime.signature import refusal_of

_CPU_OPTIONS = ("cpu", "features", "triple")


def whole_module(functions: Iterable[Function], machine: Machine, options: Options, dump: Dump | None) -> WholeModule:
    if options.needs_whole_module:
        return OpenModule(functions, machine, options, dump)
    return WholeModule(functions, machine, options)


class GpuCompilation(Compilation):
    """The plain schedule gives each stage a kernel of its own, and calls no library."""

    target = "cuda"
    is_for_cpu = False  # kernels have no stack in common

    def __init__(self, source: Source | Module, options: Options) -> None:
        if given := [name for name in _CPU_OPTIONS if getattr(options, name)]:
            raise OptionError(f"option {given[0]} is for the cpu target", hint="choose a GPU's instructions with sm")
        super().__init__(source, dataclasses.replace(options, sm=(sm := options.sm or default_sm())))
        self.machine = gpu_machine(sm)

    def fused(self, module: Module, run: Runner) -> Plan:
        if devices.needs_several(self.module):
            raise UnsupportedError("a program for several devices cannot run on a GPU", hint="use the cpu target")
        for_gpu = partial(adapt, machine=self.machine, uses_libraries=not self.is_plain)
        module = run.on_entry("hoist-invariants", hoist_invariants, run.on_entry("adapt-to-gpu", for_gpu, module))
        return fuse(module.entry, self.machine, grouping=LoneGrouping if self.is_plain else BlockGrouping)

    @cached_property
    def scheduled(self) -> tuple[Sequence[Step], list[Function], int]:
        """The launch plan, its kernels, and the size of the arena."""
        scheduler, kernels = Scheduler(self.buffers), Kernels(self.machine, may_persist=not self.is_plain)
        steps = kernels.steps(scheduler.works(self.plan, {}))
        return steps, list(kernels.functions.values()), scheduler.arena_bytes

    def image(self, driver: object = None) -> Image:
        steps, functions, arena_bytes = self.scheduled
        is_whole = self.options.needs_whole_module
        units = [self.whole.text] if is_whole else list(self._units(functions))
        names = [re.findall(r"^define ptx_kernel void @(\w+)", unit, re.MULTILINE) for unit in units]
        objects = image_objects(steps, names, [self.whole.object_code] if is_whole else self.generate_code(units))
        return Image(self.signature, objects, self.buffers.constants, arena_bytes, 0, refusal=refusal_of(self.module))

    def generate_code(self, units: Sequence[str]) -> list[bytes]:
        threads = dataclasses.replace(self.machine, threads=self.options.threads or len(units) or 1)
        return pipeline.compile_all(units, threads, self.options)

    @cached_property
    def kernel_ir(self) -> str:
        return "\n".join(map(printer.to_text, self.scheduled[1]))

    @cached_property
    def whole(self) -> WholeModule:
        return whole_module(self.scheduled[1], self.machine, self.options, self.dump)
