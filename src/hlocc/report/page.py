"""The page of `hlocc explain`: one file that needs nothing else.

All that comes from the user's program travels as compressed JSON, and the script only ever shows it as text.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources
from string import Template

from hlocc.compiler import Compilation
from hlocc.kernel import printer
from hlocc.kernel.ir import Function
from hlocc.llvm.whole import WholeModule
from hlocc.report.graph import Graph, Record
from hlocc.report.limits import Limits
from hlocc.report.places import Places
from hlocc.report.profile import RecordingDriver, Row
from hlocc.report.work import Work

_LLVM_FUNCTION = re.compile(r'^define [^@\n]*@"?([^("]+)"?\(.*\n(?:[^}].*\n|\n)*\}', re.MULTILINE)
_ASSEMBLY_FUNCTION = re.compile(r'^"?([A-Za-z_][^":\s]*)"?:.*\n(?:(?!\.Lfunc_end).*\n)*', re.MULTILINE)
_DIRECTIVE = re.compile(r"^\s+\.(cfi_|p2align).*\n", re.MULTILINE)


def page(compilation: Compilation, timings: Sequence[Row] = (), limits: Limits | None = None) -> str:
    """`timings` come from a profile of the same compilation."""
    html, style, *scripts = (
        (resources.files("hlocc.report") / "assets" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "drawings.js", "page.js")
    )
    script = "\n".join(scripts)
    return Template(html).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        content=_packed(_content(compilation, timings, limits)),
    )


def _packed(value: object) -> str:
    return base64.b64encode(gzip.compress(json.dumps(value, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def _content(compilation: Compilation, timings: Sequence[Row], limits: Limits | None) -> Record:
    module, machine, buffers = compilation.module, compilation.machine, compilation.buffers
    driver = RecordingDriver(compilation)
    whole = compilation.whole_of(driver)
    extras: dict[Work, Record] = {work: {} for work, _ in driver.pieces}
    for work, functions in driver.pieces:
        if functions:
            extras[work]["functions"] = [function.name for function in _with_callees(functions)]
    for row in timings:
        if row.work in extras:
            extras[row.work]["timing"] = {
                key: getattr(row, key) for key in ("seconds", "calls", "least_seconds", "bound")
            }
    graph = Graph(compilation.plan, buffers, Places(module), extras)
    return {
        "module": module.name,
        "target": f"{machine.cpu}, {machine.triple}",
        "limits": str(limits or ""),
        "instructions": sum(len(computation.instructions) for computation in module.computations()),
        "memory": {
            "arguments": sum(leaf.bytes for shape in compilation.signature.parameters for leaf in shape.leaves()),
            "results": sum(leaf.bytes for leaf in compilation.signature.result.leaves()),
            "constants": len(buffers.constants),
            "arena": driver.arena_bytes,
            "scratch per thread": driver.scratch_bytes,
        },
        "rows": graph.rows,
        "arena": graph.arena,
        "driver": whole.functions[-1].name,
        "functions": {name: _packed(texts) for name, texts in _listings(whole).items()},  # unpacked when shown
    }


def _with_callees(functions: Sequence[Function]) -> list[Function]:
    found, seen = list(functions), set(functions)
    for function in found:
        found += [callee for callee in function.callees if callee not in seen]
        seen.update(function.callees)
    return found


def _listings(whole: WholeModule) -> dict[str, dict[str, str]]:
    """Each function at each stage. One that has been inlined is absent from the later ones."""
    listings = {function.name: {"kernel": printer.to_text(function)} for function in _with_callees(whole.functions)}
    stages = {
        "llvm": (_LLVM_FUNCTION, whole.text),
        "optimized": (_LLVM_FUNCTION, whole.optimized_text),
        "assembly": (_ASSEMBLY_FUNCTION, _DIRECTIVE.sub("", whole.assembly)),
    }
    for stage, (pattern, text) in stages.items():
        for match in pattern.finditer(text):
            if match[1] in listings:
                listings[match[1]][stage] = match[0]
    return listings
