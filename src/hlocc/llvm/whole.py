"""The program as one LLVM module, for those who look at it or change it: listings, hooks, flags, Polly and dumps."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from functools import cached_property

import llvmlite.binding as llvm
from llvmlite import ir

from hlocc.dump import Dump
from hlocc.errors import Error
from hlocc.kernel.ir import Function
from hlocc.llvm import flags, libm, nvptx, pipeline, polly, tools
from hlocc.llvm.child import Request
from hlocc.llvm.lower import lower
from hlocc.machine import Machine
from hlocc.options import Hook, Options


class WholeModule:
    """The stages of the usual pipeline, each worked out when it is first asked for."""

    def __init__(self, functions: Iterable[Function], machine: Machine, options: Options) -> None:
        self.functions, self.machine, self.options = list(functions), machine, options
        self._unit = lower(self.functions, machine, options)
        self.text = pipeline.header(machine) + self._unit

    @cached_property
    def optimized_text(self) -> str:
        return pipeline.optimized_text(self._unit, self.machine, self.options)

    @cached_property
    def assembly(self) -> str:
        return pipeline.assembly(self._unit, self.machine, self.options)

    @cached_property
    def object_code(self) -> bytes:
        return pipeline.object_code(self._unit, self.machine, self.options)

    def object_code_with(self, link: Callable[[str], str]) -> bytes:
        """The object file of the module that `link` makes from this one's text."""
        return pipeline.object_code(link(self.text), self.machine, self.options)


class OpenModule(WholeModule):
    """The same stages with the user's hooks, flags and dumps. Hooks run here, once; LLVM runs in other processes."""

    def __init__(self, functions: Iterable[Function], machine: Machine, options: Options, dump: Dump | None) -> None:
        self._flags = flags.check(options)
        super().__init__(functions, machine, options)
        if machine.vector_bytes == 64:  # Functions that a hook adds lack the attribute that asks for this width.
            self.machine = dataclasses.replace(machine, features=f"{machine.features},-prefer-256-bit")
        self._write = dump.write if dump else lambda what, content: None

    @cached_property
    def optimized_text(self) -> str:
        module = self._parse(self.text, "hlocc wrote")
        module = self._hook(self.options.pre_optimization_hook, "pre_optimization_hook", module)
        self._write("ir-no-opt.ll", str(module))
        if self.machine.is_gpu:
            module = self._parse(nvptx.link_libdevice(str(module)), "libdevice left")
        else:
            libm.replace_calls(module, self.machine)
        if self.options.opt_level == 1:
            _hold_back_inliner(module)

        if self._flags.opt:
            outcome = tools.run_opt(self._flags.opt, str(module), self.machine, self.options)
        else:
            outcome = self._run("optimized", str(module))
        self._show_times("llvm-passes.txt", outcome.times)
        module = self._parse(outcome.product.decode(), "LLVM's passes left")
        if self.options.uses_polly:
            sys.stderr.write(polly.report(module, outcome.remarks, self.functions))
            polly.load_runtime(module)

        text = str(self._hook(self.options.post_optimization_hook, "post_optimization_hook", module))
        self._write("ir-with-opt.ll", text)
        return text

    @cached_property
    def assembly(self) -> str:
        return self._run("assembly", self.optimized_text).product.decode()

    @cached_property
    def object_code(self) -> bytes:
        code, times, _ = self._run("assembly" if self.machine.is_gpu else "object", self.optimized_text)
        self._show_times("llvm-codegen-passes.txt", times)
        if self.options.dump_to:
            self._write("obj-file.o", code)
            self._write("obj-file.s", self.assembly)
        return code

    def object_code_with(self, link: Callable[[str], str]) -> bytes:
        self.optimized_text = link(self.optimized_text)
        return self.object_code

    def _show_times(self, what: str, times: str) -> None:
        """Passes are always timed, into a file, which would leave LLVM's own flag with nothing to print."""
        self._write(what, times)
        if "-time-passes" in self.options.llvm_flags:
            sys.stderr.write(times)

    def _run(self, product: str, text: str) -> tools.Outcome:
        target = self.machine.triple, self.machine.cpu, self.machine.features
        return tools.run_llvmlite(Request(product, self._flags.llvmlite, target, self.options.opt_level), text)

    def _hook(self, hook: Hook | None, name: str, module: llvm.ModuleRef) -> llvm.ModuleRef:
        if not hook:
            return module
        replacement = hook(module)
        if not isinstance(replacement, llvm.ModuleRef | ir.Module | str | None):
            raise Error(
                f"{name} returned a value of type {type(replacement).__name__}",
                hint="return an LLVM module, its text or None",
            )
        module = self._parse(str(module if replacement is None else replacement), f"{name} left")
        defined = {function.name for function in module.functions if not function.is_declaration}
        for entry in self.functions if self.machine.is_gpu else self.functions[-1:]:
            if entry.name not in defined:
                raise Error(f"the module that {name} left does not define @{entry.name}")
        return module

    def _parse(self, text: str, origin: str) -> llvm.ModuleRef:
        try:
            # In the global context, which is where hooks parse what they link in, and which outlives every module.
            module = llvm.parse_assembly(text)
            module.verify()
        except RuntimeError as error:
            raise Error(f"the LLVM IR that {origin} is not valid:\n{str(error).strip()}") from None
        module.name = "hlocc"
        module.triple, module.data_layout = self.machine.triple, pipeline.data_layout(self.machine)
        return module


def _hold_back_inliner(module: llvm.ModuleRef) -> None:
    for function in module.functions:
        if not function.is_declaration and b"alwaysinline" not in b" ".join(function.attributes).split():
            function.add_function_attribute("noinline")
