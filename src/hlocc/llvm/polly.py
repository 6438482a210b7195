"""What Polly made of each kernel, from its remarks and from the IR that it left."""

from __future__ import annotations

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterable

import llvmlite.binding as llvm

from hlocc.errors import OptionError
from hlocc.kernel.ir import Block, Function, If, Loop, While

_REMARK = re.compile(r"^--- !(\w+)\n(.*?)^\.\.\.$", re.MULTILINE | re.DOTALL)
_BOUNDS = ("RejectionErrors", "InvalidScopEnd", "ScopEntry", "ScopEnd")  # remarks that only frame the others


def report(module: llvm.ModuleRef, remarks: str, functions: Iterable[Function]) -> str:
    """A line for each kernel that has loops. On the plain schedule, that is one nest."""
    nests = {function.name: function.subject for function in functions if function.subject and _loops(function.body)}
    reasons: defaultdict[str, dict[str, None]] = defaultdict(dict)
    found = set()
    for kind, body in _REMARK.findall(remarks):
        fields = dict(re.findall(r"^(\w+): +'?(.*?)'?$", body, re.MULTILINE))
        text = "".join(re.findall(r"^  - \w+: +'?(.*?)'?$", body, re.MULTILINE)).replace("''", "'")
        if fields["Name"] == "ScopEntry":
            found.add(fields["Function"])
        if fields["Name"] not in _BOUNDS and (kind == "Missed" or "dismissed" in text or "ignored" in text):
            reasons[fields["Function"]][text.strip().rstrip(".")] = None

    taken = {function.name for function in module.functions if b"polly-optimized" in b" ".join(function.attributes)}
    lines = []
    for name, what in nests.items():
        if name in taken:
            lines.append(f"polly: took {name} ({what})")
        else:
            otherwise = (
                "it found nothing to gain" if name in found else "no loop that it can model was left by earlier passes"
            )
            lines.append(f"polly: left {name} ({what}): {'; '.join(reasons[name]) or otherwise}")
    return "\n".join([*lines, f"polly: took {len(taken & set(nests))} of {len(nests)} loop nests", ""])


def _loops(block: Block) -> bool:
    branches = (part for each in block.statements if isinstance(each, If) for part in (each.then, each.otherwise))
    return any(isinstance(each, Loop | While) for each in block.statements) or any(map(_loops, filter(None, branches)))


def load_runtime(module: llvm.ModuleRef) -> None:
    """Code from `-polly-parallel` calls GNU OpenMP, which the linker then finds in this process."""
    if any(function.name.startswith("GOMP_") for function in module.functions):
        try:
            ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise OptionError(f"-polly-parallel needs OpenMP: {error}", hint="install libgomp1") from None
