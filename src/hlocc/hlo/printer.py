"""Writes a module as HLO text, which both `parse` and XLA read back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from hlocc.hlo.attribute_text import CODECS
from hlocc.hlo.dtypes import DTYPES, PRED
from hlocc.hlo.graph import Computation, Instruction, Module
from hlocc.hlo.literal_text import write_array
from hlocc.hlo.opcodes import OPCODES, Attribute

Named = TypeVar("Named", Instruction, Computation)

# What XLA's lexer takes for something other than a name, unless % comes first.
_RESERVED = re.compile(
    "|".join([*DTYPES, "tuple|opaque|buffer|true|false|inf|nan|ROOT|ENTRY|HloModule|maximal|replicated|manual|unknown"])
    + "|shard_as|shard_like|unreduced|last_tile_dim_replicate|FileNames|FunctionNames|FileLocations|StackFrames"
)


class _Names(Generic[Named]):
    """Gives each thing a legal name that no other has, as near to its own as can be."""

    def __init__(self) -> None:
        self.of: dict[Named, str] = {}
        self._repeats: dict[str, int] = {}

    def add(self, thing: Named) -> str:
        name = stem = _legal(thing.name)
        while name in self._repeats:
            self._repeats[stem] += 1
            name = f"{stem}.{self._repeats[stem]}"
        self._repeats[name] = 0
        self.of[thing] = f"%{name}" if _RESERVED.fullmatch(name) else name
        return self.of[thing]


def _legal(name: str) -> str:
    return re.sub(r"[^\w.\-]|^(?![A-Za-z_])", "_", name, flags=re.ASCII)


def to_text(module: Module) -> str:
    callees: _Names[Computation] = _Names()
    blocks = [_header(module), module.tables] if module.tables else [_header(module)]
    for computation in module.computations():
        title = ("ENTRY " if computation is module.entry else "") + callees.add(computation)
        blocks.append("\n".join([f"{title} {{", *_body(computation, callees), "}"]))
    return "\n\n".join(blocks) + "\n"


def _header(module: Module) -> str:
    name = _legal(module.name)
    parts = [f"HloModule {'%' if _RESERVED.fullmatch(name) else ''}{name}"]
    if module.aliases:
        parts.append(f"input_output_alias={CODECS['aliasing'].write(module.aliases)}")
    if module.entry_layout:
        parameters, result = module.entry_layout
        parts.append(f"entry_computation_layout={{({', '.join(map(str, parameters))})->{result}}}")
    return ", ".join([*parts, *(f"{key}={value}" for key, value in module.annotations.items())])


def _body(computation: Computation, callees: _Names[Computation]) -> Iterator[str]:
    names: _Names[Instruction] = _Names()
    for instruction in computation.instructions:
        if instruction.opcode == "parameter":
            inside = str(instruction["number"])
        elif instruction.opcode == "constant":
            inside = write_array(instruction["literal"].array) if instruction["literal"] else "{...}"
        else:
            inside = ", ".join(names.of[operand] for operand in instruction.operands)
        root = "ROOT " if instruction is computation.root else ""
        head = f"  {root}{names.add(instruction)} = {instruction.shape} {instruction.opcode}({inside})"
        yield ", ".join([head, *(f"{key}={value}" for key, value in _settings(instruction, callees))])


def _settings(instruction: Instruction, callees: _Names[Computation]) -> Iterator[tuple[str, str]]:
    row = OPCODES[instruction.opcode]
    if row.name == "conditional" and instruction.operands[0].dtype is PRED:
        for key, branch in zip(("true", "false"), instruction["branch_computations"], strict=False):
            yield f"{key}_computation", callees.of[branch]
    else:
        for key, attribute in row.attributes.items():
            value = instruction.attributes.get(key, attribute.default)
            if value != attribute.default or (row.name, key) == ("broadcast", "dimensions"):  # XLA insists on it
                yield key, _value_text(attribute, value, callees)
    for key, text in instruction.origin.annotations if instruction.origin else ():
        # Control predecessors name instructions that the graph may not hold any more.
        if key in row.annotations and key != "control-predecessors":
            yield key, text


def _value_text(attribute: Attribute, value: Any, callees: _Names[Computation]) -> str:
    if attribute.kind in CODECS:
        return CODECS[attribute.kind].write(value)
    if attribute.kind == "computation":
        return callees.of[value]
    items = map(str, value) if attribute.kind == "shapes" else (callees.of[callee] for callee in value)
    return f"{{{', '.join(items)}}}"
