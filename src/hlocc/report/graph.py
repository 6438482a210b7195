"""A compiled program as plain data for the page: its steps in order, what flows between them, and why."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hlocc import hlo
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.plan import Control, Plan, Step
from hlocc.fusion.stage import Stage
from hlocc.hlo import ops
from hlocc.hlo.graph import Computation, Instruction, Module, Origin, post_order
from hlocc.memory.assignment import Assignment, Buffer, Frame, Home, Move
from hlocc.passes.control import copy_graph
from hlocc.report import work as pieces
from hlocc.report.places import Places
from hlocc.report.work import Work

Record = dict[str, Any]

_MOST_PLACES = 8


@dataclasses.dataclass
class _Scope:
    """One plan, while its steps are listed."""

    plan: Plan
    frame: Frame
    depth: int
    sources: dict[Instruction, int]  # the row that writes each array, or passes it in
    writers: dict[Instruction, Stage] = dataclasses.field(default_factory=dict)


class Graph:
    """`rows` has each kernel, copy and control step, nested ones too. `arena` has where each buffer lies, and when."""

    def __init__(self, plan: Plan, assignment: Assignment, places: Places, extras: Mapping[Work, Record]) -> None:
        self._frames, self._places, self._extras = assignment.frames, places, extras
        self._names: dict[Instruction, str] = {}
        self._repeats: Counter[str] = Counter()
        self._lives: dict[Buffer, Record] = {}
        self.rows: list[Record] = []
        self._add_plan(_Scope(plan, self._frames[plan], 0, {}))
        self.arena = list(self._lives.values())

    def _name(self, instruction: Instruction) -> str:
        """Unique, since inlining and rewriting leave many instructions with one name."""
        if instruction not in self._names:
            name = stem = instruction.name
            while self._repeats[name]:
                self._repeats[stem] += 1
                name = f"{stem}.{self._repeats[stem] - 1}"
            self._repeats[name] = 1
            self._names[instruction] = name
        return self._names[instruction]

    def _add_row(self, kind: str, title: str, depth: int, **fields: object) -> int:
        self.rows.append({"kind": kind, "title": title, "depth": depth, "inputs": [], "outputs": [], **fields})
        return len(self.rows) - 1

    def _add_work(self, kind: str, work: Work, scope: _Scope) -> int:
        places = self._places.of(pieces.instructions_of(work))[:_MOST_PLACES]
        return self._add_row(kind, pieces.describe(work), scope.depth, places=places, **self._extras.get(work, {}))

    def _keep_alive(self, buffer: Buffer, name: str, first: int) -> None:
        """From row `first`, if it is new, to the latest row."""
        buffer = buffer.final()
        if buffer.home is Home.ARENA:
            new = {"name": name, "shape": str(buffer.shape), "offset": buffer.place, "bytes": buffer.bytes}
            life = self._lives.setdefault(buffer, {**new, "first": first, "number": len(self._lives)})
            life.update(first=min(first, life["first"]), last=len(self.rows) - 1)

    def _add_plan(self, scope: _Scope) -> None:
        for step in scope.plan.steps:
            self._add_copies(scope.frame.copies_before.get(step, ()), scope, "the next step overwrites an array in use")
            self._add_step(step, scope)
        self._add_copies(scope.frame.copies_after, scope, "a result could not be written straight to its place")

    def _add_copies(self, moves: Iterable[Move], scope: _Scope, why: str) -> None:
        for move in moves:
            row = self._add_work("copy", move, scope)
            self.rows[row].update(why=why, bytes=2 * move.target.bytes)
            for buffer in move:
                self._keep_alive(buffer, "copy", row)

    def _add_step(self, step: Step, scope: _Scope) -> None:
        row = self._add_work("kernel" if isinstance(step, Kernel) else "control", step, scope)
        inputs = list(dict.fromkeys([*step.inputs, *(step.overwrites.values() if isinstance(step, Kernel) else ())]))
        self.rows[row]["inputs"] = [
            {**self._array(x, scope), "from": scope.sources.get(x), "why": _why_apart(x, step, scope)} for x in inputs
        ]
        self.rows[row]["outputs"] = [self._array(array, scope) for array in step.outputs]
        if isinstance(step, Kernel):
            self.rows[row].update(self._kernel(step, inputs))
            if step.is_undefined:
                self.rows[row].update(kind="reserve", title="reserve memory", bytes=0)
            scope.writers.update({output: stage for stage in step.stages for output in stage.outputs})
        else:
            self._add_branches(step, row, scope)
            for array in [*inputs, *step.outputs]:
                self._keep_alive(scope.frame.buffers[array], self._name(array), row)
        scope.sources.update(dict.fromkeys(step.outputs, row))
        if step in scope.frame.workspaces:
            self._keep_alive(scope.frame.workspaces[step], "workspace", row)

    def _add_branches(self, step: Control, row: int, scope: _Scope) -> None:
        for number, plan in list(enumerate(step.plans))[bool(pieces.trips_of(step)) :]:  # such a loop tests nothing
            title = ("condition", "body")[number] if step.instruction.opcode == "while" else f"branch {number}"
            self._add_row("heading", title, scope.depth + 1)
            self._add_plan(_Scope(plan, self._frames[plan], scope.depth + 1, dict.fromkeys(plan.parameters, row)))
            for partner, _ in self._frames[plan].swaps:
                self._keep_alive(partner, "next state", row)

    def _array(self, array: Instruction, scope: _Scope) -> Record:
        buffer, name = scope.frame.buffers[array].final(), self._name(array)
        self._keep_alive(buffer, name, len(self.rows) - 1)
        place = {"home": buffer.home.value, "buffer": self._lives.get(buffer, {}).get("number")}
        return {"name": name, "shape": str(array.shape), "bytes": array.shape.bytes, **place}

    def _kernel(self, kernel: Kernel, inputs: Sequence[Instruction]) -> Record:
        inner = post_order(kernel.outputs, known=inputs)
        numbers = {instruction: k for k, instruction in enumerate([*inputs, *inner])}
        stage_of = {member: k for k, stage in enumerate(kernel.stages) for member in stage.members}
        stage_of |= {x: k for k, s in enumerate(kernel.stages) for r in s.roots for x in (r.instruction, *r.outputs)}
        nodes = [
            {
                "name": self._name(instruction),
                "opcode": instruction.opcode,
                "shape": str(instruction.shape.without_layout()),
                "operands": [numbers[operand] for operand in instruction.operands],
                "stage": stage_of.get(instruction),
            }
            for instruction in inner
        ]
        largest = pieces.describe_stage(max(kernel.stages, key=lambda stage: stage.points))
        return {
            "title": largest + (f" in {len(kernel.stages)} stages" if len(kernel.stages) > 1 else ""),
            "nodes": nodes,  # numbered after the inputs
            "stages": [self._stage(stage, set(kernel.outputs)) for stage in kernel.stages],
            "tasks": kernel.tasks,
            "grid": [[axis.extent, axis.tile] for axis in kernel.grid],
            "operations": pieces.operations(kernel).total(),
            "bytes": sum(count for _, count in pieces.traffic(kernel)),
            "hlo": self._hlo(kernel, inputs, inner),
        }

    def _stage(self, stage: Stage, outputs: set[Instruction]) -> Record:
        writes = [
            {
                "name": self._name(array),
                "leaves": array in outputs,
                "why": stage.why_stored.get(array) or f"{root.instruction.opcode} needs loops of its own",
            }
            for root in stage.roots
            for array in root.outputs
        ]
        return {"title": pieces.describe_stage(stage), "writes": writes}

    def _hlo(self, kernel: Kernel, inputs: Sequence[Instruction], inner: list[Instruction]) -> str:
        """Under the page's names and without metadata. The kernel comes first, and then what it calls."""

        def named(old: Instruction, new: Instruction) -> Instruction:
            return Instruction(new.opcode, new.shape, new.operands, new.attributes, Origin(self._name(old)))

        parameters = {array: named(array, ops.parameter(k, array.shape)) for k, array in enumerate(inputs)}
        copies = copy_graph(inner, dict(parameters), named)
        results = [copies[output] for output in kernel.outputs]
        root = results[0] if len(results) == 1 else ops.make_tuple(results)
        text = hlo.to_text(Module("kernel", Computation("kernel", tuple(parameters.values()), root)))
        return "\n\n".join(reversed(text.strip().split("\n\n")[1:])).removeprefix("ENTRY ")


def _why_apart(array: Instruction, step: Step, scope: _Scope) -> str:
    """Why the step that writes an input is not part of this one."""
    writer = scope.writers.get(array)
    if array not in scope.sources:
        return ""
    if isinstance(step, Control) or not writer:
        return "control flow and custom calls pass whole arrays"
    reasons = (stage.why_apart[writer] for stage in step.stages if writer in stage.why_apart)
    return next(reasons, "the plain schedule gives each stage a kernel of its own")
