"""Native exchanges between threads. The members of a group meet, read each other's buffers, and meet again.

A meeting is a count of arrivals that only grows, save when a device that is told to stop takes its own back. It is
complete at the next multiple of the group's size. Whoever sleeps says what it waits for, so the last to fall asleep
can tell when nobody is left to wake the others.
"""

from __future__ import annotations

from ctypes import c_int64, c_void_p

from hlocc.llvm.template import each, structure
from hlocc.runtime import threads
from hlocc.runtime.collectives import launch
from hlocc.runtime.collectives.table import STUCK

Site = structure(
    "Site",
    run=c_void_p,
    move=c_void_p,  # void (ptr %site, ptr %received), between the meetings
    add=c_void_p,  # void (ptr %sum, ptr %x, ptr %y, i64 %bytes)
    team=c_void_p,
    member=c_void_p,
    arrivals=c_void_p,
    group=c_void_p,  # a pointer to each member
    size=c_int64,
    place=c_int64,
    bytes=c_int64,
)
STRUCTURES = (*launch.STRUCTURES, Site)

_ELEMENTS = {
    "f32": ("fadd", "float", 4),
    "f64": ("fadd", "double", 8),
    "u32": ("add", "i32", 4),
    "u64": ("add", "i64", 8),
}
_LINE_BYTES = 64
_SUMMED_BYTES = 1 << 14  # at a time, so that the running sum stays in the cache

EXPORTS = (*launch.EXPORTS, "exchange", "gather", "deal", "shift", "sum", *(f"add_{name}" for name in _ELEMENTS))


def source(architecture: str) -> str:
    return threads.pause_source(architecture) + launch.SOURCE + _MEETING + _MOVES + "".join(map(_adder, _ELEMENTS))


_LOOK_AT_MEMBER = """
  %awaited = load ptr, ptr Member(%n.member).awaited
  %goal = load i64, ptr Member(%n.member).goal
  %count = load atomic i64, ptr %awaited seq_cst, align 8
  %can_go_on = icmp sge i64 %count, %goal
  br i1 %can_go_on, label %no, label %other
no:
  ret i1 false
other:"""

_MEETING = f"""
declare i32 @pthread_cond_wait(ptr, ptr)

define internal i1 @is_stuck(ptr %team) {{
{launch.each_member("n", _LOOK_AT_MEMBER)}
  ret i1 true
}}

; Others may be reading this device's buffers until the second meeting, so it cannot leave that one early.
define i32 @exchange(ptr %site, ptr %sent, ptr %received) {{
  %member = load ptr, ptr Site(%site).member
  store ptr %sent, ptr Member(%member).sent
  store ptr %received, ptr Member(%member).received
  %status = call i32 @meet(ptr %site, i1 true)
  %has_met = icmp eq i32 %status, 0
  br i1 %has_met, label %copy, label %done
copy:
  %move = load ptr, ptr Site(%site).move
  call void %move(ptr %site, ptr %received)
  call i32 @meet(ptr %site, i1 false)
  br label %done
done:
  ret i32 %status
}}

define internal i32 @meet(ptr %site, i1 %may_give_up) {{
entry:
  %team = load ptr, ptr Site(%site).team
  %member = load ptr, ptr Site(%site).member
  %arrivals = load ptr, ptr Site(%site).arrivals
  %size = load i64, ptr Site(%site).size
  %patience = load i64, ptr Team(%team).patience
  %ticket = atomicrmw add ptr %arrivals, i64 1 seq_cst
  %early = urem i64 %ticket, %size
  %start = sub i64 %ticket, %early
  %goal = add i64 %start, %size
  %arrived = add i64 %ticket, 1
  %is_last = icmp eq i64 %arrived, %goal
  br i1 %is_last, label %release, label %spin
release:
  call void @wake_all(ptr %team)
  ret i32 0
spin:
  %turn = phi i64 [0, %entry], [%next_turn, %rest]
  %count = load atomic i64, ptr %arrivals acquire, align 8
  %is_complete = icmp sge i64 %count, %goal
  br i1 %is_complete, label %met, label %rest
rest:
  call void @pause()
  %next_turn = add i64 %turn, 1
  %is_patient = icmp ult i64 %next_turn, %patience
  br i1 %is_patient, label %spin, label %lie_down
met:
  ret i32 0
lie_down:
  call i32 @pthread_mutex_lock(ptr Team(%team).lock)
  atomicrmw add ptr Team(%team).sleepers, i64 1 seq_cst
  store ptr %arrivals, ptr Member(%member).awaited
  store i64 %goal, ptr Member(%member).goal
  %status = call i32 @sleep(ptr %team, ptr %member, i1 %may_give_up)
  store i64 0, ptr Member(%member).goal
  atomicrmw sub ptr Team(%team).sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr Team(%team).lock)
  ret i32 %status
}}

define internal i32 @sleep(ptr %team, ptr %member, i1 %may_give_up) {{
entry:
  %arrivals = load ptr, ptr Member(%member).awaited
  %goal = load i64, ptr Member(%member).goal
  br label %look
look:
  %count = load atomic i64, ptr %arrivals seq_cst, align 8
  %is_complete = icmp sge i64 %count, %goal
  br i1 %is_complete, label %met, label %consider
met:
  ret i32 0
consider:
  %stop = load atomic i32, ptr DeviceTable(%member).stop seq_cst, align 4
  %is_stopped = icmp ne i32 %stop, 0
  %is_stuck = call i1 @is_stuck(ptr %team)
  %has_reason = or i1 %is_stopped, %is_stuck
  %gives_up = and i1 %has_reason, %may_give_up
  br i1 %gives_up, label %withdraw, label %wait
wait:
  call i32 @pthread_cond_wait(ptr Team(%team).wakeup, ptr Team(%team).lock)
  br label %look
withdraw:
  %fewer = sub i64 %count, 1
  %outcome = cmpxchg ptr %arrivals, i64 %count, i64 %fewer seq_cst seq_cst
  %is_out = extractvalue {{i64, i1}} %outcome, 1
  br i1 %is_out, label %give_up, label %look
give_up:
  %status = select i1 %is_stopped, i32 %stop, i32 {STUCK}
  ret i32 %status
}}
"""

_COLLECT = """
  %offset = mul i64 %k, %bytes
  %target = getelementptr i8, ptr %received, i64 %offset
  %source = call ptr @sent_by(ptr %site, i64 %k, i64 %from)
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)"""

_ADD_MEMBER = """
  %is_start = icmp eq i64 %k, 0
  %so_far = select i1 %is_start, ptr %first, ptr %sum
  %other = add i64 %k, 1
  %term = call ptr @sent_by(ptr %site, i64 %other, i64 %at)
  call void %add(ptr %sum, ptr %so_far, ptr %term, i64 %length)"""

_PASS_ON = """
  %ahead = add i64 %next_place, %j
  %receiver = urem i64 %ahead, %size
  %member = call ptr @member_of(ptr %site, i64 %receiver)
  %theirs = load ptr, ptr Member(%member).received
  %target = getelementptr i8, ptr %theirs, i64 %at
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %sum, i64 %length, i1 false)"""

_SUM_PIECE = f"""
  %done = mul i64 %piece, {_SUMMED_BYTES}
  %at = add i64 %start, %done
  %left = sub i64 %end, %at
  %length = call i64 @llvm.umin.i64(i64 %left, i64 {_SUMMED_BYTES})
  %sum = getelementptr i8, ptr %received, i64 %at
  %first = call ptr @sent_by(ptr %site, i64 0, i64 %at)
{each("k", "%others", _ADD_MEMBER)}
{each("j", "%others", _PASS_ON)}"""

_MOVES = f"""
define internal ptr @member_of(ptr %site, i64 %place) alwaysinline {{
  %group = load ptr, ptr Site(%site).group
  %slot = getelementptr ptr, ptr %group, i64 %place
  %member = load ptr, ptr %slot
  ret ptr %member
}}

define internal ptr @sent_by(ptr %site, i64 %place, i64 %offset) alwaysinline {{
  %member = call ptr @member_of(ptr %site, i64 %place)
  %sent = load ptr, ptr Member(%member).sent
  %data = getelementptr i8, ptr %sent, i64 %offset
  ret ptr %data
}}

; The block that starts at `from` in what each member sent.
define internal void @collect(ptr %site, ptr %received, i64 %from) {{
  %size = load i64, ptr Site(%site).size
  %bytes = load i64, ptr Site(%site).bytes
{each("k", "%size", _COLLECT)}
  ret void
}}

define void @gather(ptr %site, ptr %received) {{
  call void @collect(ptr %site, ptr %received, i64 0)
  ret void
}}

define void @deal(ptr %site, ptr %received) {{
  %place = load i64, ptr Site(%site).place
  %bytes = load i64, ptr Site(%site).bytes
  %from = mul i64 %place, %bytes
  call void @collect(ptr %site, ptr %received, i64 %from)
  ret void
}}

define void @shift(ptr %site, ptr %received) {{
  %place = load i64, ptr Site(%site).place
  %size = load i64, ptr Site(%site).size
  %bytes = load i64, ptr Site(%site).bytes
  %is_first = icmp eq i64 %place, 0
  %after = select i1 %is_first, i64 %size, i64 %place
  %before = sub i64 %after, 1
  %source = call ptr @sent_by(ptr %site, i64 %before, i64 0)
  call void @llvm.memcpy.p0.p0.i64(ptr %received, ptr %source, i64 %bytes, i1 false)
  ret void
}}

; Where a member's share of a sum starts. Shares are whole cache lines.
define internal i64 @share_start(i64 %place, i64 %size, i64 %bytes) alwaysinline {{
  %scaled = mul i64 %place, %bytes
  %even = udiv i64 %scaled, %size
  %past = add i64 %even, {_LINE_BYTES - 1}
  %rounded = and i64 %past, {-_LINE_BYTES}
  %start = call i64 @llvm.umin.i64(i64 %rounded, i64 %bytes)
  ret i64 %start
}}

; Each member adds up its share, in the group's order, and writes it to everyone.
define void @sum(ptr %site, ptr %received) {{
  %place = load i64, ptr Site(%site).place
  %size = load i64, ptr Site(%site).size
  %bytes = load i64, ptr Site(%site).bytes
  %add = load ptr, ptr Site(%site).add
  %others = sub i64 %size, 1
  %next_place = add i64 %place, 1
  %start = call i64 @share_start(i64 %place, i64 %size, i64 %bytes)
  %end = call i64 @share_start(i64 %next_place, i64 %size, i64 %bytes)
  %share = sub i64 %end, %start
  %past = add i64 %share, {_SUMMED_BYTES - 1}
  %pieces = udiv i64 %past, {_SUMMED_BYTES}
{each("piece", "%pieces", _SUM_PIECE)}
  ret void
}}
"""


def _adder(name: str) -> str:
    """Whole cache lines as vectors, then what is left one by one."""
    opcode, element, width = _ELEMENTS[name]

    def step(loop: str, type: str, start: str) -> str:
        lines = [f"%{loop}.{x} = getelementptr {type}, ptr %{start}{x}, i64 %{loop}" for x in ("sum", "x", "y")]
        lines += [f"%{loop}.{x}.value = load {type}, ptr %{loop}.{x}, align 1" for x in ("x", "y")]
        lines += [f"%{loop}.total = {opcode} {type} %{loop}.x.value, %{loop}.y.value"]
        return "\n  ".join(["", *lines, f"store {type} %{loop}.total, ptr %{loop}.sum, align 1"])

    return f"""
define void @add_{name}(ptr %sum, ptr %x, ptr %y, i64 %bytes) {{
  %lines = udiv i64 %bytes, {_LINE_BYTES}
  %whole = mul i64 %lines, {_LINE_BYTES}
  %rest = sub i64 %bytes, %whole
  %singles = udiv i64 %rest, {width}
  %last_sum = getelementptr i8, ptr %sum, i64 %whole
  %last_x = getelementptr i8, ptr %x, i64 %whole
  %last_y = getelementptr i8, ptr %y, i64 %whole
{each("line", "%lines", step("line", f"<{_LINE_BYTES // width} x {element}>", ""))}
{each("single", "%singles", step("single", element, "last_"))}
  ret void
}}
"""
