"""The driver: the one native function that runs a whole program, calling its kernels from its loops and branches."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from hlocc.cpu.collectives import emit_exchange
from hlocc.cpu.custom_call import emit_custom_call
from hlocc.cpu.kernels import Buffers, Compiled, emit_kernel
from hlocc.cpu.lapack import Solver, emit_solver
from hlocc.fusion.kernel import Kernel
from hlocc.fusion.plan import Control, Plan, Step
from hlocc.hlo.dtypes import PRED
from hlocc.hlo.graph import Instruction
from hlocc.hlo.lapack import problem_of
from hlocc.kernel import formats
from hlocc.kernel.builder import Builder
from hlocc.kernel.identity import identity
from hlocc.kernel.ir import I1, I8, I32, I64, POINTER, Aliasing, Function, Pointer, Value
from hlocc.machine import Machine
from hlocc.memory.arena import aligned
from hlocc.memory.assignment import Assignment, Buffer, Home, Move
from hlocc.passes.expand.collectives import Exchange

INLINED_CYCLES = 3_000  # in a loop, a kernel this brief is inlined so that small state can stay in registers
CALL_CYCLES = 20  # anywhere else, only one that is less code than a call of it
INLINED_SIZE = 4_000  # of the driver, beyond which nothing more is inlined
POLL_CYCLES = 2_000_000
COPY_TASK_BYTES = 1 << 17


class Driver:
    """`functions()` builds the program. Afterwards the attributes say what it needs."""

    def __init__(self, plan: Plan, assignment: Assignment, machine: Machine, is_plain: bool) -> None:
        self.plan, self.frames, self.machine, self.is_plain = plan, assignment.frames, machine, is_plain
        b = Builder("hlocc_main", machine)
        arguments, results, constants, arena, call = (
            b.parameter(name, POINTER) for name in ("arguments", "results", "constants", "arena", "call")
        )
        homes = {
            Home.ARGUMENT: b.settle(Pointer(arguments, POINTER)),
            Home.RESULT: b.settle(Pointer(results, POINTER)),
            Home.CONSTANT: Pointer(constants, I8),
            Home.ARENA: Pointer(arena, I8),
        }
        self._enter(b, call, homes, b.pure("call", POINTER, (call,), "hlocc_scratch"))
        self._task_bytes = aligned(assignment.scratch_bytes)  # of each thread's scratch, for the buffers of a task
        self._compiled: dict[Hashable, Compiled] = {}
        self._copiers: dict[int, Function] = {}
        self._loop_depth = self._task_count = 0
        self._solvers: dict[Hashable, Solver] = {}
        self._spare = self.arena_bytes = aligned(assignment.arena_bytes)  # past the buffers: LAPACK's workspace
        self.scratch_bytes = 0
        self.imports: dict[str, None] = {}
        self.exchanges: dict[Exchange, int] = {}

    def _enter(self, b: Builder, call: Value, homes: dict[Home, Pointer], scratch: Value) -> None:
        """Start on a function: the driver itself, or a task that runs one trip of a loop."""
        self.b, self.call, self._homes, self._scratch = b, call, homes, scratch
        self._is_task = Home.SCRATCH in homes
        self._addresses: dict[Buffer, Value] = {}  # of buffers on the stack, and of those that a loop swaps
        self._tables: dict[int, Pointer] = {}
        self._fuel = b.variable(b.constant(I64, POLL_CYCLES))

    def functions(self) -> Iterator[Function]:
        """Each function as soon as it is built, so that LLVM can start on it. The driver itself comes last."""
        yield from self._run(self.plan)
        self.b.finish(self.b.constant(I32, 0))
        yield self.b.function

    def after(self, work: Step | Move, *functions: Function | None) -> None:
        """Called straight after the code of each kernel, custom call and copy, for the drivers of reports."""

    def _address(self, buffer: Buffer) -> Value:
        buffer = buffer.final()
        if buffer in self._addresses:
            return self._addresses[buffer]
        if buffer.home is Home.STACK:
            element = formats.memory_type(buffer.shape.dtype)
            return self._addresses.setdefault(
                buffer, self.b.local(element, max(buffer.bytes * 8 // element.bits, 1)).address
            )
        if buffer.home in (Home.ARGUMENT, Home.RESULT):
            return self.b.load(self._homes[buffer.home], buffer.place)
        return self.b.advance(self._homes[buffer.home], buffer.place).address

    def _run(self, plan: Plan) -> Iterator[Function]:
        frame = self.frames[plan]
        for step in plan.steps:
            yield from self._copy(frame.copies_before.get(step, ()))
            inputs, outputs = ([frame.buffers[array] for array in arrays] for arrays in (step.inputs, step.outputs))
            workspace = [frame.workspaces[step]] if step in frame.workspaces else []
            if isinstance(step, Kernel):
                yield from () if step.is_undefined else self._kernel(step, [*inputs, *outputs, *workspace])
            elif "independent_trips" in step.instruction.attributes:
                yield from self._independent_trips(step, outputs)
            elif step.instruction.opcode == "while":
                yield from self._while(step, *workspace)
            elif step.instruction.opcode == "conditional":
                yield from self._conditional(step, inputs[0])
            else:
                for result, operand in step.aliases.items():
                    inputs[operand] = outputs[result]
                yield from self._custom_call(step.instruction, [self._address(x) for x in (*inputs, *outputs)])
                self.after(step)
        yield from self._copy(frame.copies_after)

    # Kernels

    def _kernel(self, kernel: Kernel, buffers: Sequence[Buffer]) -> Iterator[Function]:
        b, finals = self.b, [buffer.final() for buffer in buffers]
        inputs = set(finals[: len(kernel.inputs)])
        known = Buffers(_aliasing(finals), any(buffer in inputs for buffer in finals[len(kernel.inputs) :]))
        is_brief = kernel.work < (INLINED_CYCLES if self._loop_depth else CALL_CYCLES)
        is_inlined = is_brief and kernel.tasks == 1 and b.function.size < INLINED_SIZE and not self.is_plain
        key = identity(kernel), known, is_inlined
        if key not in self._compiled:
            name = f"kernel.{len(self._compiled)}"
            function, finish, _ = self._compiled[key] = emit_kernel(name, kernel, known, self.machine, self.is_plain)
            function.is_inlined = is_inlined
            yield from (each for each in (function, finish) if each and not each.is_inlined)
        function, finish, scratch = self._compiled[key]
        self.scratch_bytes = max(self.scratch_bytes, scratch + self._is_task * self._task_bytes)
        addresses = [self._address(buffer) for buffer in buffers]
        if kernel.tasks > 1:
            self._share(function, addresses, kernel.tasks)
        else:
            b.call(function if is_inlined else function.name, *addresses, self._scratch)
        if finish:
            b.call(finish.name, *addresses, self._scratch)
        self.after(kernel, function, finish)

    def _custom_call(self, call: Instruction, addresses: Sequence[Value]) -> Iterator[Function]:
        b, problem = self.b, problem_of(call)
        if "exchange" in call.attributes:
            emit_exchange(b, call, self.call, addresses, self.exchanges)
            return
        if not problem:
            emit_custom_call(b, call, self._table(addresses), self.imports)
            return
        key = call["custom_call_target"], call["declared"], call["backend_config"]
        if key not in self._solvers:
            self._solvers[key] = emit_solver(f"{problem.function}.{len(self._solvers)}", call, problem, self.machine)
            yield self._solvers[key].function
        function, tasks, workspace, symbols = self._solvers[key]
        self.imports.update(dict.fromkeys(symbols))
        if tasks > 1:
            self.scratch_bytes = max(self.scratch_bytes, workspace)
            self._share(function, addresses, tasks)
        else:  # its workspace may be too large for every thread to have one
            self.arena_bytes = max(self.arena_bytes, self._spare + workspace)
            spare = b.advance(self._homes[Home.ARENA], self._spare)
            b.call(function.name, self._table(addresses).address, b.constant(I64, 0), spare.address)

    def _table(self, addresses: Sequence[Value]) -> Pointer:
        b, size = self.b, 1 << len(addresses).bit_length()
        table = self._tables.get(size) or self._tables.setdefault(size, b.local(POINTER, size))
        for k, address in enumerate(addresses):
            b.store(table, k, address)
        return table

    def _share(self, function: Function, addresses: Sequence[Value], tasks: int) -> None:
        b, kernel = self.b, self.b.leaf("function", POINTER, function.name)
        b.call("hlocc_parallel_for", self.call, kernel, self._table(addresses).address, b.constant(I64, tasks))

    def _copy(self, moves: Sequence[Move]) -> Iterator[Function]:
        for source, target in moves:
            size, addresses = target.bytes, [self._address(target), self._address(source)]
            tasks = -(-size // COPY_TASK_BYTES)
            if tasks > 2 and not self._is_task:
                if size not in self._copiers:
                    self._copiers[size] = _copier(size, self.machine)
                    yield self._copiers[size]
                self._share(self._copiers[size], addresses, tasks)
            elif size:
                _copy_bytes(self.b, addresses[0], addresses[1], self.b.constant(I64, size))
            self.after(Move(source, target))

    # Control flow

    def _while(self, loop: Control, verdict: Buffer) -> Iterator[Function]:
        b, (condition, body) = self.b, loop.plans
        swaps = [(source.final(), target.final()) for source, target in self.frames[body].swaps]
        homes = {buffer: self._address(buffer) for pair in swaps for buffer in pair}
        current = {buffer: b.variable(address) for buffer, address in homes.items()}
        built: list[Function] = []

        def test() -> Value:
            self._addresses.update({buffer: variable.get() for buffer, variable in current.items()})
            built.extend(self._run(condition))
            return b.compare("ne", b.load(Pointer(self._address(verdict), I8)), 0)

        self._loop_depth += 1
        with b.while_loop(test):
            yield from built
            yield from self._run(body)
            for source, target in swaps:
                current[source].set(self._addresses[target])
                current[target].set(self._addresses[source])
            self._poll(
                sum(step.work if isinstance(step, Kernel) else 1000 for plan in loop.plans for step in plan.steps)
            )
        self._loop_depth -= 1

        for source, target in swaps:  # after an odd number of trips, the state is in its partner's memory
            self._addresses[source], self._addresses[target] = current[target].get(), homes[target]
            with b.when(b.compare("ne", self._addresses[source], homes[target])):
                yield from self._copy([Move(source, target)])
            self._addresses[source] = homes[source]

    def _independent_trips(self, loop: Control, state: Sequence[Buffer]) -> Iterator[Function]:
        """Each trip is a task, with a counter and temporaries of its own."""
        counter, *shared = state
        given = [self.call, self._homes[Home.CONSTANT].address, *map(self._address, shared)]
        self._task_count += 1
        b = Builder(f"trip.{self._task_count}", self.machine)
        table, number, scratch = (
            b.parameter(*each) for each in (("buffers", POINTER), ("task", I64), ("scratch", POINTER))
        )
        call, constants, *addresses = (b.load(Pointer(table, POINTER), k) for k in range(len(given)))
        homes = {Home.CONSTANT: Pointer(constants, I8), Home.SCRATCH: Pointer(scratch, I8)}
        own_counter = b.local(I64, 1)
        b.store(own_counter, 0, number)
        with self._inside(b, call, homes):
            self._addresses = {
                x.final(): at for x, at in zip([*shared, counter], [*addresses, own_counter.address], strict=True)
            }
            self._stop_unless_zero(b.call("hlocc_poll_task", call, scratch, returns=I32))
            yield from self._run(loop.plans[1])
        yield b.function
        task, trips = self.b.leaf("function", POINTER, b.function.name), loop.instruction["independent_trips"]
        arguments = self.call, task, self._table(given).address, self.b.constant(I64, trips)
        self._stop_unless_zero(self.b.call("hlocc_parallel_loops", *arguments, returns=I32))
        self.after(loop, b.function)

    @contextmanager
    def _inside(self, b: Builder, call: Value, homes: dict[Home, Pointer]) -> Iterator[None]:
        outer = self.b, self.call, self._homes, self._scratch, self._addresses, self._tables, self._fuel
        self._enter(b, call, homes, b.advance(homes[Home.SCRATCH], self._task_bytes).address)
        yield
        self.b, self.call, self._homes, self._scratch, self._addresses, self._tables, self._fuel = outer
        self._is_task = False

    def _poll(self, work: int) -> None:
        """Now and then, let the caller interrupt."""
        b = self.b
        left = self._fuel.get() - (work + 10)
        self._fuel.set(left)
        with b.when(b.compare("slt", left, 0), is_rare=True):
            self._fuel.set(b.constant(I64, POLL_CYCLES))
            scratch = [self._homes[Home.SCRATCH].address] if self._is_task else []
            self._stop_unless_zero(
                b.call("hlocc_poll_task" if scratch else "hlocc_poll", self.call, *scratch, returns=I32)
            )

    def _stop_unless_zero(self, status: Value) -> None:
        with self.b.when(self.b.compare("ne", status, 0), is_rare=True):
            self.b.finish(None if self._is_task else status)

    def _conditional(self, step: Control, selector: Buffer) -> Iterator[Function]:
        b, last = self.b, len(step.plans) - 1
        if step.inputs[0].dtype is PRED:
            chosen = b.resize(b.compare("eq", b.load(Pointer(self._address(selector), I8)), 0), I32, signed=False)
        else:  # an index out of range picks the last branch
            chosen = b.intrinsic("umin", b.load(Pointer(self._address(selector), I32)), last)
        for number, branch in enumerate(step.plans):
            with b.when(b.compare("eq", chosen, number)):
                yield from self._run(branch)


def _aliasing(buffers: Sequence[Buffer]) -> tuple[Aliasing, ...]:
    """Buffers that are live together never overlap, so each gets a scope, numbered by its first place in the list."""
    scopes = {buffer: number for number, buffer in reversed(list(enumerate(buffers)))}
    return tuple(
        Aliasing(is_input=True, is_invariant=True)
        if buffer.home in (Home.ARGUMENT, Home.CONSTANT)
        else Aliasing(None if buffer.is_swapped else scopes[buffer])
        for buffer in buffers
    )


def _copy_bytes(b: Builder, target: Value, source: Value, size: Value) -> None:
    b.call("llvm.memcpy.p0.p0.i64", target, source, size, b.constant(I1, 0))


def _copier(size: int, machine: Machine) -> Function:
    b = Builder(f"copy.{size}", machine)
    table = Pointer(b.parameter("buffers", POINTER), POINTER)
    start = b.parameter("task", I64) * COPY_TASK_BYTES
    b.parameter("scratch", POINTER)
    target, source = (b.advance(Pointer(b.load(table, k), I8), start).address for k in range(2))
    _copy_bytes(b, target, source, b.intrinsic("umin", size - start, COPY_TASK_BYTES))
    return b.function
