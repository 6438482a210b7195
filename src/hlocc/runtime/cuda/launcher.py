"""Puts a launch plan in the stream, or in a CUDA graph whose loops and branches run without the host."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from hlocc.gpu.launches import THREADS, Branch, Copy, Launch, LibraryCall, Loop, Slot, Step
from hlocc.memory.assignment import Home
from hlocc.runtime.cuda import libraries
from hlocc.runtime.cuda.device import Device

MAX_GRAPHS = 16
MIN_GRAPH_STEPS = 3  # fewer are launched as quickly one by one
BLOCKS_PER_PROCESSOR = 2  # of a cooperative kernel; the more there are, the longer they take to wait for each other


class Addresses(NamedTuple):
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    constants: int
    arena: int

    def of(self, slot: Slot) -> int:
        if slot.home in (Home.ARGUMENT, Home.RESULT):
            return (self.arguments if slot.home is Home.ARGUMENT else self.results)[slot.place]
        return (self.arena if slot.home is Home.ARENA else self.constants) + slot.place


def _leaves(steps: Sequence[Step]) -> Iterator[Launch | Copy | LibraryCall]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _leaves([*step.test, step.setter, *step.body])
        elif isinstance(step, Branch):
            yield from _leaves([step.setter, *itertools.chain(*step.arms)])
        else:
            yield step


def _is_control(step: Step) -> bool:
    return isinstance(step, Loop | Branch)


class Launcher:
    """A graph holds addresses, and the pool gives out the same ones call after call. So graphs are kept by address."""

    def __init__(self, device: Device, steps: Sequence[Step], modules: Mapping[bytes, Sequence[str]]) -> None:
        """`modules` has the names of the kernels in each piece of PTX."""
        self._device, self._steps = device, steps
        self._graphs: dict[Addresses, Any] = {}  # None after the first call with these addresses
        self._functions: dict[str, Any] = {}
        with ExitStack() as loaded:
            for code, names in modules.items():
                module = device.call("cuModuleLoadData", code + b"\0")
                loaded.callback(device.driver.cuModuleUnload, module)
                self._functions |= {name: device.call("cuModuleGetFunction", module, name.encode()) for name in names}
            leaves = list(_leaves(steps))
            self._calls = {
                x.problem: libraries.prepare(device, x.problem) for x in leaves if isinstance(x, LibraryCall)
            }
            self._room = {x.kernel: self._resident(x) for x in leaves if isinstance(x, Launch) and x.is_cooperative}
            self._loaded = loaded.pop_all()
        self._needs_graph = any(map(_is_control, steps))

    def close(self) -> None:
        self._device.driver.cuStreamSynchronize(self._device.stream)
        while self._graphs:
            self._forget_oldest()
        self._loaded.close()

    def _resident(self, launch: Launch) -> int:
        function = self._functions[launch.kernel]
        fitting: int = self._device.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, THREADS, 0)
        return min(fitting, BLOCKS_PER_PROCESSOR) * int(self._device.processors)

    def run(self, addresses: Addresses) -> None:
        is_repeat = addresses in self._graphs
        graph = self._graphs.pop(addresses, None)
        if graph is None and (self._needs_graph or (is_repeat and len(self._steps) >= MIN_GRAPH_STEPS)):
            graph = self._instantiate(addresses)
        self._graphs[addresses] = graph
        if len(self._graphs) > MAX_GRAPHS:
            self._forget_oldest()
        if graph is None:
            self._enqueue(self._steps, addresses)
        else:
            self._device.call("cuGraphLaunch", graph, self._device.stream)

    def _forget_oldest(self) -> None:
        if (graph := self._graphs.pop(next(iter(self._graphs)))) is not None:
            self._device.driver.cuGraphExecDestroy(graph)  # one that is running is freed when it ends

    def _enqueue(self, steps: Sequence[Step], addresses: Addresses) -> None:
        device = self._device
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step, [*map(addresses.of, step.slots), *step.numbers])
            elif isinstance(step, LibraryCall):
                self._calls[step.problem](*map(addresses.of, step.slots))
            else:
                assert isinstance(step, Copy)
                target, source = addresses.of(step.target), addresses.of(step.source)
                device.call("cuMemcpyDtoDAsync", target, source, step.target.bytes, device.stream)

    def _launch(self, launch: Launch, words: list[int]) -> None:
        device, function = self._device, self._functions[launch.kernel]
        values = (ctypes.c_uint64 * len(words))(*words)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        rest = 1, 1, THREADS, 1, 1, 0, device.stream, ctypes.addressof(pointers)
        if launch.is_cooperative:
            device.call("cuLaunchCooperativeKernel", function, min(launch.blocks, self._room[launch.kernel]), *rest)
        else:
            device.call("cuLaunchKernel", function, launch.blocks, *rest, 0)

    # Graphs

    def _instantiate(self, addresses: Addresses) -> Any:
        graph = self._device.call("cuGraphCreate", 0)
        try:
            self._fill(graph, self._steps, addresses)
            return self._device.call("cuGraphInstantiate", graph, 0)
        finally:
            self._device.driver.cuGraphDestroy(graph)

    def _fill(self, graph: Any, steps: Sequence[Step], addresses: Addresses, last: Sequence[Any] = ()) -> Sequence[Any]:
        """Add a chain of nodes after the nodes `last`, and give its end."""
        for is_control, run in itertools.groupby(steps, _is_control):
            if not is_control:
                last = self._capture(graph, list(run), addresses, last)
            for step in run if is_control else ():
                assert isinstance(step, Loop | Branch)
                last = [self._add_conditional(graph, step, addresses, last)]
        return last

    def _capture(self, graph: Any, steps: Sequence[Step], addresses: Addresses, last: Sequence[Any]) -> Sequence[Any]:
        device = self._device
        mode = device.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # libraries load kernels as they go
        device.call("cuStreamBeginCaptureToGraph", device.stream, graph, list(last), None, len(last), mode)
        try:
            self._enqueue(steps, addresses)
            end: list[Any] = device.call("cuStreamGetCaptureInfo", device.stream)[3]
        except BaseException:
            device.driver.cuStreamEndCapture(device.stream)  # or the stream would be of no more use
            raise
        device.call("cuStreamEndCapture", device.stream)
        return end

    def _add_conditional(self, graph: Any, step: Loop | Branch, addresses: Addresses, last: Sequence[Any]) -> Any:
        device, driver = self._device, self._device.driver
        handle = device.call("cuGraphConditionalHandleCreate", graph, device.context, 0, 0)
        decide = [*(step.test if isinstance(step, Loop) else ()), step.setter._replace(numbers=(int(handle),))]
        bodies = [[*step.body, *decide]] if isinstance(step, Loop) else step.arms
        last = self._fill(graph, decide, addresses, last)

        parameters, kinds = driver.CUgraphNodeParams(), driver.CUgraphConditionalNodeType
        parameters.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.handle, conditional.ctx, conditional.size = handle, device.context, len(bodies)
        conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if isinstance(step, Loop) else kinds.CU_GRAPH_COND_TYPE_SWITCH
        node = device.call("cuGraphAddNode", graph, list(last), None, len(last), parameters)
        for inner, body in zip(conditional.phGraph_out, bodies, strict=True):
            self._fill(inner, body, addresses)
        return node
