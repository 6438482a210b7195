"""Replaces calls of libm's exp, log and tanh by hlocc's own, which have no branches for LLVM's vectoriser to refuse."""

from __future__ import annotations

import dataclasses
import re

import llvmlite.binding as llvm

from hlocc.kernel.builder import Builder
from hlocc.kernel.ir import F32, F64
from hlocc.kernel.math.exponential import exp, tanh
from hlocc.kernel.math.logarithm import log
from hlocc.llvm.lower import lower, type_text
from hlocc.machine import Machine

_BODIES = {"exp": exp, "log": log, "tanh": tanh}
_NAME = re.compile(r"(?P<libm>exp|log|tanh)(?P<f>f?)|llvm\.(?P<llvm>exp|log|tanh)\.(v(?P<lanes>\d+))?f(?P<bits>32|64)")


def replace_calls(module: llvm.ModuleRef, machine: Machine) -> None:
    """The replacements are always inlined, and so take the width of whatever loop calls them."""
    functions = []
    for declaration in [function for function in module.functions if function.is_declaration]:
        if name := _NAME.fullmatch(declaration.name):
            type = (F32 if name["f"] or name["bits"] == "32" else F64).with_lanes(int(name["lanes"] or 1))
            if str(declaration.global_value_type) == f"{type_text(type)} ({type_text(type)})":
                declaration.name = f"hlocc.{declaration.name}"
                b = Builder(declaration.name, dataclasses.replace(machine, is_branch_free=True))
                b.finish(_BODIES[name["libm"] or name["llvm"]](b, b.parameter("x", type)))
                b.function.is_inlined = True
                functions.append(b.function)
    if functions:
        library = llvm.parse_assembly(lower(functions, machine))
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for function in functions:
            module.get_function(function.name).linkage = "internal"
