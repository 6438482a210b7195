"""Calls from hlocc's programs to the handlers that `jax.ffi` has registered with XLA."""

from __future__ import annotations

import ctypes
import functools
from concurrent.futures import Future
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

from jaxlib import _jax, xla_client

from hlocc import natives
from hlocc.errors import Error, Span, UnsupportedError
from hlocc.hlo.shapes import Shape
from hlocc.jax import sites
from hlocc.jax.ffi import attributes, frames, native
from hlocc.jax.lifetimes import array, forever, lasting, read_array
from hlocc.options import near_misses

_Service = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_FIELDS_OFFSET = 16  # in a service's arguments

_futures: dict[int, Future[str | None]] = {}  # each gives the message of its error, if any

# What a handler may ask for, in the order of `XLA_FFI_Api`.
_SERVICES = """Error_GetMessage Error_Destroy Handler_Register Stream_Get Type_Register ExecutionContext_Get State_Set
State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads Future_Create
Future_SetAvailable Future_SetError RunId_Get DeviceOrdinal_Get"""


@functools.cache
def caller() -> int:
    """The address of the custom call target that calls handlers."""
    native.provide("new_site", _new_site)
    native.provide("wait_for_future", _wait_for_future)
    return native.addresses()["call_handler"]


def handler_for(target: str, at: Span | None = None) -> int:
    # jaxlib holds registrations back until XLA's CPU client starts, which it may never do.
    xla_client.register_custom_type_handler("cpu", _jax.register_custom_type)
    xla_client.register_custom_call_handler("cpu", _jax.register_custom_call_target)
    registered = xla_client.custom_call_targets("Host")
    stages = registered.get(target)
    if stages is None:
        hint = near_misses(target, registered) or "register a handler for the cpu with jax.ffi.register_ffi_target"
        raise UnsupportedError(f"no FFI handler is registered as {target!r}", at, hint)
    if not isinstance(stages, dict) or stages.keys() != {"execute"}:
        raise UnsupportedError(f"{target!r} is not a typed FFI handler with only an execute stage", at)
    return natives.capsule_address(stages["execute"])


def _new_site(config: int, size: int) -> int | None:
    text = ctypes.string_at(config, size).decode()
    site = sites.decode(text)
    try:
        handler, decoded = handler_for(site.target), attributes.parse(site.attributes)
    except Error as error:
        sites.note_failure(error)
        return None
    frame = frames.Frame(
        struct_size=frames.Frame.future.offset,  # handlers expect it to leave out the last field
        api=_api(),
        stage=frames.EXECUTE_STAGE,
        arguments=_list_of(len(site.operands)),
        results=_list_of(len(site.results)),
        attributes=decoded,
    )
    buffers = array(frames.Buffer, map(_buffer, (*site.operands, *site.results)))
    address = lasting(native.Site(frame, handler, lasting(buffers)))
    native.add_entry(text[: native.KEY_LENGTH], address)
    return address


def _list_of(count: int) -> Any:
    kinds = lasting(array(c_int32, [frames.BUFFER] * count))
    return frames.Buffers(struct_size=ctypes.sizeof(frames.Buffers), count=count, kinds=kinds)


def _buffer(shape: Shape) -> Any:
    dims = lasting(array(c_int64, shape.dims))
    return frames.Buffer(ctypes.sizeof(frames.Buffer), None, frames.TYPE_CODES[shape.dtype], None, shape.rank, dims)


# What handlers ask of their caller. An error is the address of its message, and each thread has one at a time.


@functools.cache
def _api() -> int:
    given = {
        "Error_GetMessage": _get_message,
        "Error_Destroy": lambda args: None,
        "ThreadPool_Schedule": _run_task,
        "ThreadPool_NumThreads": _count_threads,
        "Future_Create": _new_future,
        "Future_SetAvailable": _finish_future,
        "Future_SetError": _fail_future,
        "RunId_Get": _answer_zero,
        "DeviceOrdinal_Get": _answer_zero,
    }
    services = [given.get(name) or functools.partial(_refuse, name) for name in _SERVICES.split()]
    api: Any = frames.Api(struct_size=ctypes.sizeof(frames.Api), version_header=(24, 0), version=frames.VERSION)
    api.new_error, *api.services[:] = (
        ctypes.cast(forever(_Service(service)), c_void_p).value for service in (_new_error, *services)
    )
    return lasting(api)


def _error(message: str) -> int:
    sites.note_failure(Error(message))
    return sites.lasting_message(message)


def _new_error(args: int) -> int:
    return _error(frames.NewError.from_address(args).message.decode(errors="replace"))


def _refuse(name: str, args: int) -> int:
    return _error(f"an FFI handler asked for XLA_FFI_{name}, which hlocc does not have")


def _get_message(args: int) -> None:
    error_and_message = (c_void_p * 2).from_address(args + _FIELDS_OFFSET)
    error_and_message[1] = error_and_message[0]


def _run_task(args: int) -> None:
    _, task, data = read_array(c_void_p, args + _FIELDS_OFFSET, 3)
    ctypes.CFUNCTYPE(None, c_void_p)(task)(data)


def _count_threads(args: int) -> None:
    _, answer = read_array(c_void_p, args + _FIELDS_OFFSET, 2)
    c_int64.from_address(answer).value = 1


def _new_future(args: int) -> None:
    future: Future[str | None] = Future()
    _futures[id(future)] = future
    c_void_p.from_address(args + _FIELDS_OFFSET).value = id(future)


def _finish_future(args: int) -> None:
    (future,) = read_array(c_void_p, args + _FIELDS_OFFSET, 1)
    _futures[future].set_result(None)


def _fail_future(args: int) -> None:
    future, error = read_array(c_void_p, args + _FIELDS_OFFSET, 2)
    _futures[future].set_result(ctypes.string_at(error).decode())


def _wait_for_future(future: int, _: int) -> int | None:
    message = _futures[future].result()
    del _futures[future]
    return None if message is None else _error(message)


def _answer_zero(args: int) -> None:
    (c_int64 * 2).from_address(args + _FIELDS_OFFSET)[1] = 0
