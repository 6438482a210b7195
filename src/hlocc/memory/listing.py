"""A buffer assignment as text."""

from __future__ import annotations

from hlocc.memory.assignment import Assignment, Buffer, Home


def to_text(assignment: Assignment) -> str:
    lines = [f"arena: {assignment.arena_bytes} bytes", f"constants: {len(assignment.constants)} bytes"]
    for plan, frame in assignment.frames.items():
        lines += ["", f"{plan.computation.name}:"]
        lines += [f"  {value.name} {value.shape}: {_describe(buffer)}" for value, buffer in frame.buffers.items()]
        lines += [f"  workspace: {_describe(buffer)}" for buffer in frame.workspaces.values()]
        copies = [move for moves in (*frame.copies_before.values(), frame.copies_after) for move in moves]
        for verb, moves in ("copy", copies), ("swap", frame.swaps):
            lines += [f"  {verb} {_place(source.final())} -> {_place(target.final())}" for source, target in moves]
    return "\n".join(lines) + "\n"


def _place(buffer: Buffer) -> str:
    if buffer.home is Home.STACK:
        return "stack"
    if buffer.home in (Home.ARGUMENT, Home.RESULT):
        return f"{buffer.home.value} {buffer.place}" + (f"+{buffer.offset}" if buffer.offset else "")
    return f"{buffer.home.value}+{buffer.place}"


def _describe(buffer: Buffer) -> str:
    buffer = buffer.final()
    life = f", live in steps {buffer.first} to {buffer.last}" if buffer.home in (Home.ARENA, Home.STACK) else ""
    return f"{_place(buffer)}, {buffer.bytes} bytes{life}{', swapped' * buffer.is_swapped}"
