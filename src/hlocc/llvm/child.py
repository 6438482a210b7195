"""One step of LLVM in a process of its own: `python -m hlocc.llvm.child REQUEST INPUT OUTPUT TIMES`.

LLVM's flags hold for a whole process and cannot be reset, and it meets some bad flags and some IR by aborting.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from hlocc.llvm import levels
from hlocc.llvm.target import create_target_machine


class Request(NamedTuple):
    product: str  # "optimized", "assembly" or "object"
    flags: list[str]
    target: tuple[str, str, str]  # triple, cpu and features
    level: int | None


def main(request: Request, source: Path, output: Path, times: Path) -> None:
    for flag in request.flags:
        llvm.set_option("hlocc", flag)
    target = create_target_machine(*request.target)
    module = llvm.parse_assembly(source.read_text())
    if request.product == "optimized":
        times.write_text(_optimize(module, target, request.level))
        output.write_text(str(module))
        if "-stats" in request.flags:
            llvm.shutdown()  # which is when they are printed
    else:
        llvm.set_time_passes(True)
        output.write_bytes(
            target.emit_object(module) if request.product == "object" else target.emit_assembly(module).encode()
        )
        times.write_text(llvm.report_and_reset_timings())


def _optimize(module: llvm.ModuleRef, target: llvm.TargetMachine, level: int | None) -> str:
    builder = llvm.create_pass_builder(target, levels.tuning(level))
    if level is None:
        passes = llvm.create_new_module_pass_manager()
        for entry_point in levels.SHORT_PASSES:
            getattr(llvm.ffi.lib, entry_point)(passes)
    else:
        passes = builder.getModulePassManager()
    builder.start_pass_timing()
    passes.run(module, builder)
    return str(builder.finish_pass_timing())


if __name__ == "__main__":
    main(Request(*json.loads(sys.argv[1])), *map(Path, sys.argv[2:]))
