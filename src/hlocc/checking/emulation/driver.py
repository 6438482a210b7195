"""A stand-in for `cuda.bindings.driver`, with its real types. It is strict wherever the real one is documented to be.

Work in a stream is put off until something waits for it, so whatever relies on luck for its order goes wrong here.
"""

from __future__ import annotations

import ctypes
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cuda.bindings import driver as real

from hlocc.checking.emulation import fibers
from hlocc.checking.guards import guarded_bytes
from hlocc.gpu.launches import THREADS
from hlocc.runtime.arrays import address

Work = Callable[[], object]

_ATTRIBUTES = {"COMPUTE_CAPABILITY_MAJOR": 8, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 3}
_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")
_GRAPHS_OFFSET = 16  # of phGraph_out in CUDA_CONDITIONAL_NODE_PARAMS


class RefusedError(Exception):
    """Becomes the status `CUDA_ERROR_` and its text."""


def _require(condition: object, status: str = "INVALID_VALUE") -> None:
    if not condition:
        raise RefusedError(status)


@dataclass(eq=False)
class Stream:
    pending: deque[Work] = field(default_factory=deque)
    done: int = 0
    captured: Graph | None = None

    def run_until(self, count: float) -> None:
        while self.pending and self.done < count:
            self.done += 1
            self.pending.popleft()()


@dataclass(eq=False)
class Graph:
    """A chain, which is all that hlocc builds."""

    nodes: list[Work] = field(default_factory=list)
    end: list[int] = field(default_factory=list)
    kept: list[object] = field(default_factory=list)

    def run(self) -> None:
        for node in self.nodes:
            node()


class Driver:
    """`calls` lists what it has been asked. `failures` has a status for the next call of some functions."""

    def __init__(self) -> None:
        self.calls: deque[tuple[str, tuple[Any, ...]]] = deque(maxlen=10_000)
        self.failures: dict[str, str] = {}
        self.capacity = 1 << 32
        self.memory: dict[int, Any] = {}
        self.objects: dict[int, Any] = {1: Stream()}  # by handle; 1 is the legacy stream
        self._handles = itertools.count(16)
        self._depth = 0

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("cu"):
            return getattr(real, name)
        function = object.__getattribute__(self, f"_{name[2:]}")

        def checked(*arguments: Any) -> tuple[Any, ...]:
            self.calls.append((name, arguments))
            try:
                _require(self._depth or name.startswith(_WITHOUT_CONTEXT), "INVALID_CONTEXT")
                _require(name not in self.failures, self.failures.pop(name, ""))
                result = function(*arguments)
            except RefusedError as refusal:
                return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"),)
            return real.CUresult.CUDA_SUCCESS, *(
                result if type(result) is tuple else [] if result is None else [result]
            )

        return checked

    def _new(self, type: Any, thing: object) -> Any:
        self.objects[handle := next(self._handles)] = thing
        return type(handle)

    def _get(self, handle: Any) -> Any:
        _require(int(handle) in self.objects, "INVALID_HANDLE")
        return self.objects[int(handle)]

    def _destroy(self, handle: Any) -> None:
        self._get(handle)
        del self.objects[int(handle)]

    _EventDestroy = _GraphDestroy = _GraphExecDestroy = _destroy

    def enqueue(self, stream: Any, work: Work) -> None:
        if graph := self._get(stream).captured:
            self._add_node(graph, work)
        else:
            self._get(stream).pending.append(work)

    # The device

    def _Init(self, flags: int) -> None:
        _require(flags == 0)

    def _DriverGetVersion(self) -> int:
        return 13000

    def _DeviceGet(self, ordinal: int) -> Any:
        return real.CUdevice(ordinal)

    def _DeviceGetAttribute(self, attribute: Any, device: Any) -> int:
        return _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _DevicePrimaryCtxRetain(self, device: Any) -> Any:
        return self._new(real.CUcontext, None)

    def _CtxPushCurrent(self, context: Any) -> None:
        self._depth += 1

    def _CtxPopCurrent(self) -> None:
        self._depth -= 1

    def _CtxSynchronize(self) -> None:
        for handle in [handle for handle, thing in self.objects.items() if isinstance(thing, Stream)]:
            self._StreamSynchronize(handle)

    # Streams and events

    def _StreamCreate(self, flags: int) -> Any:
        return self._new(real.CUstream, Stream())

    def _StreamSynchronize(self, stream: Any) -> None:
        _require(not self._get(stream).captured, "STREAM_CAPTURE_UNSUPPORTED")
        self._get(stream).run_until(float("inf"))

    def _EventCreate(self, flags: int) -> Any:
        return self._new(real.CUevent, None)

    def _EventRecord(self, event: Any, handle: Any) -> None:
        stream = self._get(handle)
        self.objects[int(event)] = stream, stream.done + len(stream.pending)

    def _EventQuery(self, event: Any) -> None:
        stream, count = self._get(event)
        _require(stream.done >= count, "NOT_READY")

    def _StreamWaitEvent(self, stream: Any, event: Any, flags: int) -> None:
        self.enqueue(stream, partial(Stream.run_until, *self._get(event)))

    # Memory

    def _MemAlloc(self, size: int) -> Any:
        _require(size)
        _require(size + sum(block.size for block in self.memory.values()) <= self.capacity, "OUT_OF_MEMORY")
        block = guarded_bytes(size, at_end=True)
        self.memory[address(block)] = block
        return real.CUdeviceptr(address(block))

    def _MemFree(self, pointer: int) -> None:
        self._CtxSynchronize()
        _require(self.memory.pop(int(pointer), None) is not None)

    def _copy(self, target: int, source: int, size: int, stream: Any) -> None:
        self.enqueue(stream, partial(ctypes.memmove, target, source, size))

    _MemcpyDtoDAsync = _MemcpyDtoHAsync = _MemcpyHtoDAsync = _copy

    # Kernels

    def _ModuleLoadData(self, image: bytes) -> Any:
        _require(image.endswith(b"\0"), "INVALID_PTX")
        kernels = fibers.load(image[:-1])
        _require(all(kernel.shared_bytes <= fibers.SHARED_BYTES for kernel in kernels.values()), "INVALID_PTX")
        return self._new(real.CUmodule, kernels)

    def _ModuleUnload(self, module: Any) -> None:
        kernels = list(self._get(module).values())
        self._destroy(module)
        for handle in [h for h, thing in self.objects.items() if any(thing is kernel for kernel in kernels)]:
            self._destroy(handle)

    def _ModuleGetFunction(self, module: Any, name: bytes) -> Any:
        _require(name.decode() in self._get(module), "NOT_FOUND")
        return self._new(real.CUfunction, self._get(module)[name.decode()])

    def _OccupancyMaxActiveBlocksPerMultiprocessor(self, function: Any, threads: int, shared_bytes: int) -> int:
        return fibers.MAX_RESIDENT_BLOCKS // _ATTRIBUTES["MULTIPROCESSOR_COUNT"]

    def _LaunchKernel(self, function: Any, blocks: int, *rest: Any) -> None:
        self._launch(function, blocks, rest[:-1], is_cooperative=False)

    def _LaunchCooperativeKernel(self, function: Any, blocks: int, *rest: Any) -> None:
        _require(blocks <= fibers.MAX_RESIDENT_BLOCKS, "COOPERATIVE_LAUNCH_TOO_LARGE")
        self._launch(function, blocks, rest, is_cooperative=True)

    def _launch(self, function: Any, blocks: int, rest: Sequence[Any], is_cooperative: bool) -> None:
        kernel, (*geometry, stream, parameters) = self._get(function), rest
        _require(0 < blocks < 1 << 31 and geometry == [1, 1, THREADS, 1, 1, 0])
        pointers = (ctypes.c_uint64 * kernel.parameters).from_address(parameters)
        words = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        self.enqueue(stream, lambda: _require(fibers.launch(kernel, words, blocks, is_cooperative), "LAUNCH_TIMEOUT"))

    # Graphs

    def _GraphCreate(self, flags: int) -> Any:
        return self._new(real.CUgraph, Graph())

    def _add_node(self, graph: Graph, work: Work) -> Any:
        graph.nodes.append(work)
        graph.end = [next(self._handles)]
        return real.CUgraphNode(graph.end[0])

    def _extended(self, handle: Any, dependencies: Sequence[Any], count: int) -> Graph:
        graph: Graph = self._get(handle)
        _require(list(map(int, dependencies)) == graph.end and count == len(dependencies))
        return graph

    def _StreamBeginCaptureToGraph(self, stream: Any, graph: Any, after: Any, _: None, count: int, mode: Any) -> None:
        _require(not self._get(stream).captured, "ILLEGAL_STATE")
        self._get(stream).captured = self._extended(graph, after, count)

    def _StreamGetCaptureInfo(self, stream: Any) -> tuple[Any, ...]:
        end = [real.CUgraphNode(node) for node in self._get(stream).captured.end]
        return real.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE, 0, None, end, None, len(end)

    def _StreamEndCapture(self, stream: Any) -> None:
        _require(self._get(stream).captured, "ILLEGAL_STATE")
        self._get(stream).captured = None

    def _GraphConditionalHandleCreate(self, graph: Any, context: Any, default: int, flags: int) -> Any:
        self._get(graph).kept.append(cell := ctypes.c_uint32(default))
        return real.CUgraphConditionalHandle(ctypes.addressof(cell))

    def _GraphAddNode(self, handle: Any, after: Any, _: None, count: int, parameters: Any) -> Any:
        graph, conditional = self._extended(handle, after, count), parameters.conditional
        is_loop = conditional.type == real.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        _require(parameters.type == real.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL and int(conditional.ctx))
        _require(conditional.size == 1 or (conditional.size and not is_loop))
        bodies, cell = [Graph() for _ in range(conditional.size)], ctypes.c_uint32.from_address(int(conditional.handle))
        graph.kept.append(handles := (ctypes.c_uint64 * len(bodies))(*(self._new(int, body) for body in bodies)))
        ctypes.c_uint64.from_address(conditional.getPtr() + _GRAPHS_OFFSET).value = ctypes.addressof(handles)

        def run() -> None:
            while is_loop and cell.value:
                bodies[0].run()
            if not is_loop and cell.value < len(bodies):
                bodies[cell.value].run()

        return self._add_node(graph, run)

    def _GraphInstantiate(self, graph: Any, flags: int) -> Any:
        return self._new(real.CUgraphExec, self._get(graph))

    def _GraphLaunch(self, graph: Any, stream: Any) -> None:
        self.enqueue(stream, self._get(graph).run)
