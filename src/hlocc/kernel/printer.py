"""Kernel IR as text, for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from hlocc.kernel.ir import VOID, Aliasing, Block, Function, If, Loop, Type, Value, While


def to_text(function: Function) -> str:
    return "\n".join(_Printer().function(function)) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def function(self, function: Function) -> Iterator[str]:
        parameters = ", ".join(f"{self.name(parameter)}: {parameter.type}" for parameter in function.parameters)
        yield f"function {function.name}({parameters}):"
        for local in function.locals:
            yield f"  {self.name(local)} = local {local.detail[0]}[{local.detail[1]}]"
        yield from self.block(function.body)

    def name(self, value: Value) -> str:
        if value.op in ("constant", "function"):
            return str(value.detail)
        if value.op == "vector":
            return f"<{', '.join(map(self.name, value.detail))}>"
        prefix = value.detail if value.op in ("parameter", "counter") else "table" if value.op == "table" else "v"
        return self.names.setdefault(value, f"{prefix}{len(self.names)}")

    def block(self, block: Block) -> Iterator[str]:
        for statement in block.statements:
            yield from (f"  {line}" for line in self.statement(statement))

    def statement(self, statement: Value | Loop | While | If) -> Iterator[str]:
        match statement:
            case Loop(counter, start, stop, body):
                yield f"for {self.name(counter)} in {self.name(start)}..{self.name(stop)}:"
                yield from self.block(body)
            case While(test, condition, body):
                yield "loop:"
                yield from self.block(test)
                yield f"  leave unless {self.name(condition)}"
                yield from self.block(body)
            case If(condition, then, otherwise):
                yield f"if {self.name(condition)}:"
                yield from self.block(then)
                if otherwise:
                    yield "else:"
                    yield from self.block(otherwise)
            case Value():
                detail = statement.detail.name if isinstance(statement.detail, Function) else statement.detail
                operands = ", ".join(self.name(x) for x in statement.operands if x.op != "settled")
                is_shown = isinstance(detail, str | Type | tuple) and not isinstance(detail, Aliasing)
                text = f"{statement.op}{f' {detail}' if is_shown else ''}({operands})"
                yield text if statement.type == VOID else f"{self.name(statement)}: {statement.type} = {text}"
