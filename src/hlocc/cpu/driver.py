"""The driver: the one native function that runs a whole program, calling its kernels from its loops and branches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from hlocc.cpu import call_table, copies, side_by_side
from hlocc.cpu.collectives import emit_exchange
from hlocc.cpu.custom_call import emit_custom_call
from hlocc.cpu.fft.kernel import emit_transform
from hlocc.cpu.kernels import Compiled, Site, emit_kernel
from hlocc.cpu.lanes.frame import BatchKernel
from hlocc.cpu.lapack import emit_solver
from hlocc.cpu.routine import Routine, start_task
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.plan import Control, Plan, Step
from hlocc.hlo.dtypes import PRED, U8
from hlocc.hlo.graph import Instruction
from hlocc.hlo.lapack import problem_of
from hlocc.hlo.shapes import Shape
from hlocc.kernel.identity import identity
from hlocc.kernel.ir import I8, I32, I64, Aliasing, Function, Pointer, Value
from hlocc.machine import Machine
from hlocc.memory.arena import aligned
from hlocc.memory.assignment import Assignment, Buffer, Frame, Home, Move
from hlocc.passes.expand.collectives import Exchange

INLINED_CYCLES = 3_000  # in a loop, a kernel this brief is inlined so that small state can stay in registers
CALL_CYCLES = 20  # anywhere else, only one that is less code than a call of it
INLINED_SIZE = 4_000  # of the driver, beyond which nothing more is inlined


class Driver:
    """`functions()` builds the program. Afterwards the attributes say what it needs."""

    groups_kernels = True  # side by side, or as rows of a table; otherwise `after` follows each one

    def __init__(self, plan: Plan, assignment: Assignment, machine: Machine, is_plain: bool) -> None:
        self.plan, self.frames, self.machine, self.is_plain = plan, assignment.frames, machine, is_plain
        self.routine = Routine.main(machine)
        self._task_bytes = aligned(assignment.scratch_bytes)  # of each thread's scratch, for the buffers of a task
        self._compiled: dict[Hashable, Compiled] = {}
        self._starts = assignment.starts
        self._copier: Function | None = None
        self._solvers: dict[Hashable, BatchKernel] = {}
        self._task_numbers = itertools.count()
        self._loop_depth = 0
        self._spare = self.arena_bytes = aligned(assignment.arena_bytes)  # past the buffers: a solver's workspace
        self.scratch_bytes = 0
        self.imports: dict[str, None] = {}
        self.exchanges: dict[Exchange, int] = {}

    def functions(self) -> Iterator[Function]:
        """Each function as soon as it is built, so that LLVM can start on it. The driver itself comes last."""
        b = self.routine.b
        yield from self._start_results()
        yield from self._run(self.plan)
        b.finish(b.constant(I32, 0))
        yield b.function

    def after(self, work: Step | Move, *functions: Function | None) -> None:
        """Called straight after the code of each kernel, custom call and copy, for the drivers of reports."""

    def _run(self, plan: Plan) -> Iterator[Function]:
        frame = self.frames[plan]
        is_serial = self.is_plain or self.routine.is_task or not self.groups_kernels
        runs = ([step] for step in plan.steps) if is_serial else side_by_side.runs_of(plan, frame)

        def is_only_a_call(run: list[Step]) -> bool:
            step, *others = run
            return isinstance(step, Kernel) and not (others or step.is_undefined or step in frame.copies_before)

        for are_calls, group in itertools.groupby(runs, is_only_a_call):
            if len(alike := list(group)) >= call_table.MIN_CALLS and are_calls and not is_serial:
                yield from self._many_kernels([step for (step,) in alike if isinstance(step, Kernel)], frame)
            else:
                for run in alike:
                    yield from self._steps(run, frame)
        yield from self._copy(frame.copies_after)

    def _steps(self, together: Sequence[Step], frame: Frame) -> Iterator[Function]:
        step, *others = together
        yield from self._copy(frame.copies_before.get(step, ()))
        if others:
            yield from self._side_by_side([each for each in together if isinstance(each, Kernel)], frame)
        elif isinstance(step, Kernel):
            yield from () if step.is_undefined else self._kernel(step, _buffers_of(step, frame))
        else:
            yield from self._control(step, frame)

    def _control(self, step: Control, frame: Frame) -> Iterator[Function]:
        inputs, outputs = ([frame.buffers[array] for array in arrays] for arrays in (step.inputs, step.outputs))
        if "independent_trips" in step.instruction.attributes:
            yield from self._independent_trips(step, outputs)
        elif step.instruction.opcode == "while":
            yield from self._while(step, frame.workspaces[step])
        elif step.instruction.opcode == "conditional":
            yield from self._conditional(step, inputs[0])
        else:
            for result, operand in step.aliases.items():
                inputs[operand] = outputs[result]
            yield from self._custom_call(step.instruction, [self.routine.address(x) for x in (*inputs, *outputs)])
            self.after(step)

    # Kernels

    def _compile(
        self, kernel: Kernel, buffers: Sequence[Buffer], is_inlined: bool
    ) -> Generator[Function, None, Compiled]:
        finals = [buffer.final() for buffer in buffers]
        inputs = set(finals[: len(kernel.inputs)])
        is_in_place = any(buffer in inputs for buffer in finals[len(kernel.inputs) :])
        site = Site(_aliasing(finals), is_in_place, self._loop_depth > 0)
        key = identity(kernel), site, is_inlined
        if key not in self._compiled:
            name = f"kernel.{len(self._compiled)}"
            function, finish, _ = self._compiled[key] = emit_kernel(name, kernel, site, self.machine, self.is_plain)
            function.is_inlined = is_inlined
            yield from (each for each in (function, finish) if each and not each.is_inlined)
        needed = self._compiled[key].scratch_bytes + self.routine.is_task * self._task_bytes
        self.scratch_bytes = max(self.scratch_bytes, needed)
        return self._compiled[key]

    def _kernel(self, kernel: Kernel, buffers: Sequence[Buffer]) -> Iterator[Function]:
        routine, b = self.routine, self.routine.b
        is_brief = kernel.work < (INLINED_CYCLES if self._loop_depth else CALL_CYCLES)
        is_inlined = is_brief and kernel.tasks == 1 and b.function.size < INLINED_SIZE and not self.is_plain
        compiled = yield from self._compile(kernel, buffers, is_inlined)
        call_table.emit_call(routine, compiled, kernel.tasks, [routine.address(buffer) for buffer in buffers])
        self.after(kernel, compiled.function, compiled.finish)

    def _many_kernels(self, kernels: Sequence[Kernel], frame: Frame) -> Iterator[Function]:
        calls = []
        for kernel in kernels:
            buffers = _buffers_of(kernel, frame)
            calls.append(call_table.Call((yield from self._compile(kernel, buffers, False)), kernel.tasks, buffers))
        call_table.emit_calls(self.routine, calls)

    def _side_by_side(self, kernels: Sequence[Kernel], frame: Frame) -> Iterator[Function]:
        functions, addresses = [], []
        for kernel in kernels:
            buffers = _buffers_of(kernel, frame)
            functions.append((yield from self._compile(kernel, buffers, is_inlined=False)).function)
            addresses += [self.routine.address(buffer) for buffer in buffers]
        yield (function := side_by_side.dispatcher(f"together.{next(self._task_numbers)}", functions, self.machine))
        self.routine.share(function, addresses, len(kernels))

    def _custom_call(self, call: Instruction, addresses: Sequence[Value]) -> Iterator[Function]:
        if "exchange" in call.attributes:
            emit_exchange(self.routine.b, call, self.routine.call, addresses, self.exchanges)
        elif problem := problem_of(call):
            key = call["custom_call_target"], call["declared"], call["backend_config"]
            yield from self._batch(key, problem.function, partial(emit_solver, call=call, problem=problem), addresses)
        elif "transform" in call.attributes:
            yield from self._batch(call["transform"], "fft", partial(emit_transform, call=call), addresses)
        else:
            emit_custom_call(self.routine.b, call, self.routine.table(addresses), self.imports)

    def _batch(
        self, key: Hashable, name: str, emit: Callable[..., BatchKernel], addresses: Sequence[Value]
    ) -> Iterator[Function]:
        routine, b = self.routine, self.routine.b
        if key not in self._solvers:
            self._solvers[key] = emit(f"{name}.{len(self._solvers)}", machine=self.machine)
            yield self._solvers[key].function
        function, tasks, workspace, symbols = self._solvers[key]
        self.imports.update(dict.fromkeys(symbols))
        if tasks > 1:
            self.scratch_bytes = max(self.scratch_bytes, workspace)
            routine.share(function, addresses, tasks)
        else:  # its workspace may be too large for every thread to have one
            self.arena_bytes = max(self.arena_bytes, self._spare + workspace)
            spare = b.advance(routine.homes[Home.ARENA], self._spare)
            b.call(function.name, routine.table(addresses).address, b.constant(I64, 0), spare.address)

    def _copy(self, moves: Sequence[Move]) -> Iterator[Function]:
        routine = self.routine
        for move in moves:
            size, target, source = move.target.bytes, routine.address(move.target), routine.address(move.source)
            if copies.is_long(move) and not routine.is_task:
                function = yield from self._shared_copier()
                copies.share_copy(routine, function, target, source, routine.b.table(np.array([size], np.int64)))
            elif size:
                copies.copy_bytes(routine.b, target, source, routine.b.constant(I64, size))
            self.after(move)

    def _start_results(self) -> Iterator[Function]:
        copies.start_results(self.routine, [move for move in self._starts if not copies.is_long(move)], None)
        if long := list(filter(copies.is_long, self._starts)):
            copies.start_results(self.routine, long, (yield from self._shared_copier()))
        if self._starts:
            together = Buffer(Shape(U8, (sum(move.target.bytes for move in self._starts),)), Home.RESULT)
            self.after(Move(together, together))

    def _shared_copier(self) -> Generator[Function, None, Function]:
        if not self._copier:
            self._copier = copies.copier(self.machine)
            yield self._copier
        return self._copier

    # Control flow

    def _while(self, loop: Control, verdict: Buffer) -> Iterator[Function]:
        routine, b, (condition, body) = self.routine, self.routine.b, loop.plans
        swaps = [(source.final(), target.final()) for source, target in self.frames[body].swaps]
        outside = {x: routine.addresses[x] for pair in swaps for x in pair if x in routine.addresses}
        homes = {buffer: routine.address(buffer) for pair in swaps for buffer in pair}
        current = {buffer: b.variable(address) for buffer, address in homes.items()}
        built: list[Function] = []

        def test() -> Value:
            routine.addresses.update({buffer: variable.get() for buffer, variable in current.items()})
            built.extend(self._run(condition))
            return b.compare("ne", b.load(Pointer(routine.address(verdict), I8)), 0)

        self._loop_depth += 1
        with b.while_loop(test):
            yield from built
            yield from self._run(body)
            for source, target in swaps:
                current[source].set(routine.addresses[target])
                current[target].set(routine.addresses[source])
            steps = (step for plan in loop.plans for step in plan.steps)
            routine.spend(10 + sum(step.work if isinstance(step, Kernel) else 1000 for step in steps))
        self._loop_depth -= 1

        for source, target in swaps:  # after an odd number of trips, the state is in its partner's memory
            routine.addresses[source], routine.addresses[target] = current[target].get(), homes[target]
            with b.when(b.compare("ne", routine.addresses[source], homes[target])):
                yield from self._copy([Move(source, target)])
        for buffer in homes:  # the loop may be in a branch, whose values no other branch can use
            if buffer in outside:
                routine.addresses[buffer] = outside[buffer]
            else:
                del routine.addresses[buffer]

    def _independent_trips(self, loop: Control, state: Sequence[Buffer]) -> Iterator[Function]:
        """Each trip is a task, with a counter and temporaries of its own."""
        outer, (counter, *shared) = self.routine, state
        given = [outer.call, outer.homes[Home.CONSTANT].address, *map(outer.address, shared)]
        b, table, number, scratch = start_task(f"trip.{next(self._task_numbers)}", self.machine)
        call, constants, *addresses = (b.load(table, k) for k in range(len(given)))
        homes = {Home.CONSTANT: Pointer(constants, I8), Home.SCRATCH: scratch}
        self.routine = Routine(b, call, homes, b.advance(scratch, self._task_bytes).address)
        self.routine.addresses = {buffer.final(): at for buffer, at in zip(shared, addresses, strict=True)}
        b.store(own_counter := b.local(I64, 1), 0, number)
        self.routine.addresses[counter.final()] = own_counter.address
        self.routine.poll()
        yield from self._run(loop.plans[1])
        yield b.function
        self.routine = outer
        outer.share(b.function, given, loop.instruction["independent_trips"], has_loops=True)
        self.after(loop, b.function)

    def _conditional(self, step: Control, selector: Buffer) -> Iterator[Function]:
        b, address = self.routine.b, self.routine.address(selector)
        if step.inputs[0].dtype is PRED:
            chosen = b.resize(b.compare("eq", b.load(Pointer(address, I8)), 0), I32, signed=False)
        else:  # an index out of range picks the last branch
            chosen = b.intrinsic("umin", b.load(Pointer(address, I32)), len(step.plans) - 1)
        for number, branch in enumerate(step.plans):
            with b.when(b.compare("eq", chosen, number)):
                yield from self._run(branch)


def _buffers_of(kernel: Kernel, frame: Frame) -> list[Buffer]:
    workspace = [frame.workspaces[kernel]] if kernel in frame.workspaces else []
    return [*(frame.buffers[array] for array in (*kernel.inputs, *kernel.outputs)), *workspace]


def _aliasing(buffers: Sequence[Buffer]) -> tuple[Aliasing, ...]:
    """Buffers that are live together never overlap, so each gets a scope, numbered by its first place in the list."""
    scopes = {buffer: number for number, buffer in reversed(list(enumerate(buffers)))}
    return tuple(
        Aliasing(is_input=True, is_invariant=True)
        if buffer.home in (Home.ARGUMENT, Home.CONSTANT)
        else Aliasing(None if buffer.is_swapped else scopes[buffer])
        for buffer in buffers
    )
