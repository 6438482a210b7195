"""Native exchanges between ranks: one call of MPI each.

MPICH's handles are ints and Open MPI's are pointers. Either fills one register or stack slot, so a 64-bit integer
serves both, and nothing here needs a constant whose value differs between them.
"""

from __future__ import annotations

from ctypes import c_int32, c_int64, c_uint64, c_void_p

from hlocc.llvm.template import structure

Site = structure(
    "Site",
    run=c_void_p,
    communicator=c_uint64,
    datatype=c_uint64,
    operation=c_uint64,
    count=c_int32,
    next=c_int32,
    previous=c_int32,
    steps=c_int64,  # one for each time that the rank has entered or left, so it is odd inside
)

_ARGUMENTS = {
    "gather": ("MPI_Allgather", "ptr %sent, i32 %count, i64 %type, ptr %received, i32 %count, i64 %type, i64 %group"),
    "deal": ("MPI_Alltoall", "ptr %sent, i32 %count, i64 %type, ptr %received, i32 %count, i64 %type, i64 %group"),
    "sum": ("MPI_Allreduce", "ptr %sent, ptr %received, i32 %count, i64 %type, i64 %operation, i64 %group"),
    "shift": (
        "MPI_Sendrecv",
        "ptr %sent, i32 %count, i64 %type, i32 %next, i32 0, "
        "ptr %received, i32 %count, i64 %type, i32 %previous, i32 0, i64 %group, ptr %status",
    ),
}
EXPORTS = tuple(_ARGUMENTS)
IMPORTS = tuple(function for function, _ in _ARGUMENTS.values())


def source() -> str:
    return "".join(_exchange(kind, *call) for kind, call in _ARGUMENTS.items())


def _exchange(kind: str, function: str, arguments: str) -> str:
    """The communicator ends the job on an error, so there is no status to return."""
    types = ", ".join(argument.split()[0] for argument in arguments.split(", "))
    return f"""
declare i32 @{function}({types})

define i32 @{kind}(ptr %site, ptr %sent, ptr %received) {{
  %status = alloca [8 x i64]
  %group = load i64, ptr Site(%site).communicator
  %type = load i64, ptr Site(%site).datatype
  %operation = load i64, ptr Site(%site).operation
  %count = load i32, ptr Site(%site).count
  %next = load i32, ptr Site(%site).next
  %previous = load i32, ptr Site(%site).previous
  %before = load i64, ptr Site(%site).steps
  %inside = add i64 %before, 1
  %after = add i64 %before, 2
  store atomic i64 %inside, ptr Site(%site).steps release, align 8
  call i32 @{function}({arguments})
  store atomic i64 %after, ptr Site(%site).steps release, align 8
  ret i32 0
}}
"""
