"""Kernel IR to LLVM text."""

from __future__ import annotations

import math
import struct
from collections.abc import Container, Iterable
from functools import cache

from hlocc.kernel.ir import KERNEL_ALIGNMENT, VOID, Block, Function, If, Loop, Type, Value, While
from hlocc.llvm.alias import Metadata
from hlocc.llvm.levels import has_full_inliner
from hlocc.machine import Machine
from hlocc.options import Options

_BINARY = {"add", "sub", "mul", "sdiv", "udiv", "srem", "urem", "and", "or", "xor", "shl", "lshr", "ashr"}
_BINARY |= {"fadd", "fsub", "fmul", "fdiv", "frem"}
_CASTS = {"trunc", "sext", "zext", "fptrunc", "fpext", "fptosi", "fptoui", "sitofp", "uitofp", "bitcast", "ptrtoint"}
_FLOATS = {16: "half", 32: "float", 64: "double"}
_PACKING = {16: "<e", 32: "<f", 64: "<d"}


@cache
def type_text(type: Type) -> str:
    if type == VOID:
        return "void"
    name = _FLOATS[type.bits] if type.is_float else "bfloat" if type.kind == "bf" else str(type.scalar)
    return name if type.lanes == 1 else f"<{type.lanes} x {name}>"


def _number_text(type: Type, number: float) -> str:
    if type.kind == "ptr":
        return "null"
    if not type.is_float:
        return str(number) if type.bits > 1 else "true" if number else "false"
    # LLVM spells every float as the bits of the equal double.
    (rounded,) = struct.unpack(_PACKING[type.bits], struct.pack(_PACKING[type.bits], number))
    return f"0x{struct.pack('>d', rounded).hex().upper()}"


def lower(
    functions: Iterable[Function], machine: Machine, options: Options | None = None, linked: Container[Function] = ()
) -> str:
    """A module that exports `functions`, and holds its own copy of whatever they call that is not to be `linked`."""
    unit = _Unit(options or Options())
    pending = [(function, "") for function in functions]
    defined = {function for function, _ in pending}
    for function, linkage in pending:
        unit.lines += _FunctionWriter(unit, function).write(linkage)
        copied = [callee for callee in function.callees if callee not in defined and callee not in linked]
        pending += [(callee, "internal ") for callee in copied]
        defined.update(copied)
    names = {function.name for function in defined}
    width = 8 * machine.vector_bytes
    widths = "" if machine.is_gpu else f'"min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" '
    return "\n".join(
        [
            *unit.lines,
            *(text for name, text in unit.globals.items() if name not in names),
            f"attributes #0 = {{ nounwind {widths}}}",
            *unit.metadata.definitions,
            "",
        ]
    )


class _Unit:
    def __init__(self, options: Options) -> None:
        self.lines: list[str] = []
        self.globals: dict[object, str] = {}
        self.metadata = Metadata(options)
        self.has_full_inliner = has_full_inliner(options.opt_level)


class _FunctionWriter:
    def __init__(self, unit: _Unit, function: Function) -> None:
        self.unit, self.function = unit, function
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}
        self.label = "entry"
        self.has_returned = False

    def write(self, linkage: str) -> list[str]:
        function = self.function
        parameters = ", ".join(f"{type_text(p.type)} {self._define(p, p.detail)}" for p in function.parameters)
        may_inline = linkage and self.unit.has_full_inliner  # never kernels: LLVM is slow on one huge function
        inlining = "alwaysinline " if function.is_inlined else "" if may_inline else "noinline "
        attributes = f'#0 "nvvm.reqntid"="{function.threads}"' if function.threads else f"{inlining}#0"
        linkage += "ptx_kernel " if function.threads else ""
        self.lines = [f"define {linkage}{type_text(function.returns)} @{function.name}({parameters}) {attributes} {{"]
        self._start("entry")
        for local in function.locals:
            element, count = local.detail
            alignment = min(64, 1 << (max(element.bits // 8, 1) * element.lanes * count - 1).bit_length())
            held = type_text(element) if count == 1 else f"[{count} x {type_text(element)}]"
            self.lines.append(f"  {self._define(local, 'local')} = alloca {held}, align {alignment}")
        self._block(function.body)
        self._end("ret void")
        return [*self.lines, "}", ""]

    def _define(self, value: Value, prefix: str = "v") -> str:
        name = self.names[value] = f"%{prefix}.{len(self.names)}"
        return name

    def _name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = self._leaf(value)
        return self.names[value]

    def _typed(self, value: Value) -> str:
        return f"{type_text(value.type)} {self._name(value)}"

    def _leaf(self, value: Value) -> str:
        type, detail, known = value.type, value.detail, self.unit.globals
        match value.op:
            case "constant":
                text = _number_text(type, detail)
                return text if type.lanes == 1 else f"splat ({type_text(type.scalar)} {text})"
            case "vector":
                return f"<{', '.join(map(self._typed, detail))}>"
            case "function":
                known.setdefault(detail, f"declare void @{detail}(ptr, i64, ptr)")
                return f"@{detail}"
            case "table":
                data = detail.array.tobytes()
                escaped = "\\" + data.hex("\\")
                body = f'[{len(data)} x i8] c"{escaped}"'
                line = known.setdefault(detail, f"@table.{len(known)} = private constant {body}, align 64")
                return line[: line.index(" ")]
        raise AssertionError(f"{value.op} is used outside its block")

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label, self.has_returned = label, False

    def _end(self, terminator: str) -> None:
        if not self.has_returned:
            self.lines.append(f"  {terminator}")

    def _block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Value):
                text = self._instruction(statement)
                self.lines.append(f"  {text}" if statement.type == VOID else f"  {self._define(statement)} = {text}")
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, While):
                self._while(statement)
            else:
                self._if(statement)

    def _loop(self, loop: Loop) -> None:
        counter, start, stop = (
            self._define(loop.counter, loop.counter.detail),
            *map(self._name, (loop.start, loop.stop)),
        )
        label, before, type = counter[1:], self.label, loop.counter.type
        if loop.start.op == loop.stop.op == "constant" and loop.start.number < loop.stop.number:
            self._end(f"br label %{label}.body")
        else:
            self.lines.append(f"  {counter}.any = icmp slt {type} {start}, {stop}")
            self._end(f"br i1 {counter}.any, label %{label}.body, label %{label}.end")
        self._start(f"{label}.body")
        phi = len(self.lines)
        self.lines.append("")
        self._block(loop.body)
        self.lines[phi] = f"  {counter} = phi {type} [{start}, %{before}], [{counter}.next, %{self.label}]"
        self.lines.append(f"  {counter}.next = add nsw {type} {counter}, 1")
        self.lines.append(f"  {counter}.more = icmp ne {type} {counter}.next, {stop}")
        self._end(f"br i1 {counter}.more, label %{label}.body, label %{label}.end")
        self._start(f"{label}.end")

    def _while(self, loop: While) -> None:
        label = f"while.{len(self.lines)}"
        self._end(f"br label %{label}.test")
        self._start(f"{label}.test")
        self._block(loop.test)
        self._end(f"br {self._typed(loop.condition)}, label %{label}.body, label %{label}.end")
        self._start(f"{label}.body")
        self._block(loop.body)
        self._end(f"br label %{label}.test")
        self._start(f"{label}.end")

    def _if(self, branch: If) -> None:
        label = f"if.{len(self.lines)}"
        skip = "else" if branch.otherwise else "end"
        weights = self.unit.metadata.node('!"branch_weights"', "i32 1", "i32 2000") if branch.is_rare else None
        odds = f", !prof {weights}" if weights else ""
        self._end(f"br {self._typed(branch.condition)}, label %{label}.then, label %{label}.{skip}{odds}")
        for name, block in (("then", branch.then), ("else", branch.otherwise)):
            if block:
                self._start(f"{label}.{name}")
                self._block(block)
                self._end(f"br label %{label}.end")
        self._start(f"{label}.end")

    def _instruction(self, value: Value) -> str:
        """The text that defines a value. Instructions that lead up to it are written at once."""
        op, operands, detail, type = value.op, value.operands, value.detail, type_text(value.type)
        if op in _BINARY:
            return f"{op} {type} {self._name(operands[0])}, {self._name(operands[1])}"
        if op in _CASTS:
            return f"{op} {self._typed(operands[0])} to {type}"
        match op:
            case "offset":
                return f"getelementptr {type_text(detail)}, {self._typed(operands[0])}, {self._typed(operands[1])}"
            case "load":
                tags = self.unit.metadata.tags(self.function, detail, is_load=True)
                return f"load {type}, {self._typed(operands[0])}, align {self._alignment(operands[0], value)}{tags}"
            case "store":
                address, stored = operands
                tags = self.unit.metadata.tags(self.function, detail, is_load=False)
                alignment = self._alignment(address, stored)
                return f"store {self._typed(stored)}, {self._typed(address)}, align {alignment}{tags}"
            case "bypass":
                place, moved = map(self._typed, operands)
                hint = self.unit.metadata.node("i32 1")
                return f"store {moved}, {place}, align {detail}, !nontemporal {hint}"
            case "get":
                return f"load {type}, {self._typed(operands[0])}"
            case "set":
                return f"store {self._typed(operands[1])}, {self._typed(operands[0])}"
            case "icmp" | "fcmp":
                return f"{op} {detail} {self._typed(operands[0])}, {self._name(operands[1])}"
            case "select" | "fneg" | "extractelement" | "insertelement":
                return f"{op} {', '.join(map(self._typed, operands))}"
            case "intrinsic":
                return f"call {type} @llvm.{detail}({', '.join(map(self._typed, operands))})"
            case "splat":
                first = self._step(f"insertelement {type} poison, {self._typed(operands[0])}, i64 0")
                return f"shufflevector {type} {first}, {type} poison, <{value.type.lanes} x i32> zeroinitializer"
            case "shuffle":
                mask = f"<{len(detail)} x i32> <{', '.join(f'i32 {lane}' for lane in detail)}>"
                return f"shufflevector {self._typed(operands[0])}, {self._typed(operands[1])}, {mask}"
            case "assemble":
                partial = "poison"
                for lane, scalar in enumerate(operands[:-1]):
                    partial = self._step(f"insertelement {type} {partial}, {self._typed(scalar)}, i64 {lane}")
                return f"insertelement {type} {partial}, {self._typed(operands[-1])}, i64 {len(operands) - 1}"
            case "gather":
                addresses = f"{type_text(operands[0].type)} align {value.type.bits // 8} {self._name(operands[0])}"
                tags = self.unit.metadata.tags(self.function, detail._replace(is_invariant=False), is_load=True)
                everywhere = f"<{value.type.lanes} x i1> splat (i1 true)"
                return f"call {type} @llvm.masked.gather({addresses}, {everywhere}, {type} poison){tags}"
            case "call":
                name = detail.name if isinstance(detail, Function) else detail
                types = ", ".join(type_text(operand.type) for operand in operands)
                self.unit.globals.setdefault(name, f"declare {type} @{name}({types})")
                return f"call {type} @{name}({', '.join(map(self._typed, operands))})"
            case "shared" | "static":  # a GPU kernel's memory: its block's, and a word that lasts between launches
                name, size = f"@{self.function.name}_{op}", self.function.shared_bytes if op == "shared" else 4
                space, initial = ("addrspace(3)", "undef") if op == "shared" else ("addrspace(1)", "zeroinitializer")
                self.unit.globals[name] = f"{name} = internal {space} global [{size} x i8] {initial}, align 16"
                return f"addrspacecast ptr {space} {name} to ptr"
            case "atomic" if detail == "load":
                return f'load atomic {type}, {self._typed(operands[0])} syncscope("device") monotonic, align 4'
            case "atomic":
                return f'atomicrmw {detail} {", ".join(map(self._typed, operands))} syncscope("device") monotonic'
            case "return":
                self.has_returned = True
                return f"ret {self._typed(operands[0])}" if operands else "ret void"
        raise AssertionError(f"no lowering for {op}")

    def _alignment(self, address: Value, moved: Value) -> int:
        """A GPU moves a vector in one instruction only if it is known to be aligned."""
        element, multiple = moved.type.bits // 8, KERNEL_ALIGNMENT if self.function.threads else 1
        while multiple > element and address.op == "offset":
            size, (address, step) = address.detail.bits // 8, address.operands
            factor = (step.operands[1] if step.op == "mul" else step).number
            multiple = math.gcd(multiple, size * (1 if factor is None else factor))
        return max(element, multiple) if moved.type.lanes > 1 and address.op in ("parameter", "shared") else element

    def _step(self, text: str) -> str:
        name = f"%partial.{len(self.lines)}"
        self.lines.append(f"  {name} = {text}")
        return name
