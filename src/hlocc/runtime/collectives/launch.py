"""Native code that starts a thread for each device of a team, stops them, and waits for them.

A call is `hlocc_team_begin`, then `hlocc_team_wait` until it is true, and `hlocc_team_end`. Between waits the caller
can look for Ctrl-C. No thread outlives the call, so there is nothing to repair after a fork.
"""

from __future__ import annotations

from ctypes import c_byte, c_int32, c_int64, c_void_p

from hlocc.llvm.template import each, structure
from hlocc.runtime.collectives.table import NO_THREAD, Device

# Zeros are a mutex that is free, and a condition that nobody waits for.
Team = structure(
    "Team",
    turn=c_byte * 64,  # a mutex, held for the whole of a call
    lock=c_byte * 64,  # a mutex, for the members' `awaited` and `goal`
    wakeup=c_byte * 64,
    sleepers=c_int64,
    patience=c_int64,  # how many turns to spin before sleeping
    members=c_void_p,
    size=c_int64,
    work=c_void_p,  # ptr (ptr %context, i64 %number): one device's part of the call, which gives null unless it failed
    context=c_void_p,
    stop_status=c_int32,  # what a program returns when it is stopped
    first_failure=c_void_p,
    started=c_int64,
    joined=c_int64,
)
Member = structure(
    "Member",
    device=Device,
    team=c_void_p,
    thread=c_int64,
    failure=c_void_p,
    sent=c_void_p,
    received=c_void_p,
    awaited=c_void_p,  # it can go on once this count has reached its goal
    goal=c_int64,
    padding=c_byte * 56,
)
STRUCTURES = (Device, Team, Member)
EXPORTS = ("hlocc_team_begin", "hlocc_team_wait", "hlocc_team_stop", "hlocc_team_end")

_WAIT_NS = 50_000_000
_NEVER = (1 << 63) - 1


def each_member(name: str, body: str) -> str:
    """IR that runs `body` with `%name.member` at each member of `%team`."""
    member = f"\n  %{name}.member = getelementptr %Member, ptr %{name}.members, i64 %{name}"
    return f"""  %{name}.members = load ptr, ptr Team(%team).members
  %{name}.size = load i64, ptr Team(%team).size
{each(name, f"%{name}.size", member + body)}"""


_RESET = """
  store i32 0, ptr DeviceTable(%reset.member).stop
  store ptr Team(%team).size, ptr Member(%reset.member).awaited
  store i64 0, ptr Member(%reset.member).goal"""

# If there are no more threads to be had, the rest run here, stopped, so that every device has an outcome.
_START = """
  %started = load i64, ptr Team(%team).started
  %all_so_far = icmp eq i64 %started, %n
  br i1 %all_so_far, label %create, label %stand_in
create:
  %error = call i32 @pthread_create(ptr Member(%n.member).thread, ptr null, ptr @serve, ptr %n.member)
  %is_created = icmp eq i32 %error, 0
  br i1 %is_created, label %count, label %stand_in
stand_in:
  call void @hlocc_team_stop(ptr %team)
  call ptr @serve(ptr %n.member)
  br label %n.next
count:
  %more = add i64 %n, 1
  store i64 %more, ptr Team(%team).started"""

_TELL = """
  store atomic i32 %status, ptr DeviceTable(%n.member).stop seq_cst, align 4"""

SOURCE = f"""
declare i32 @clock_gettime(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_timedjoin_np(i64, ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_broadcast(ptr)

; Returns a status. Whatever it is, the call must go on to its end.
define i32 @hlocc_team_begin(ptr %team, ptr %work, ptr %context, i32 %stop_status) {{
  call i32 @pthread_mutex_lock(ptr Team(%team).turn)
  store ptr %work, ptr Team(%team).work
  store ptr %context, ptr Team(%team).context
  store i32 %stop_status, ptr Team(%team).stop_status
  store ptr null, ptr Team(%team).first_failure
  store i64 0, ptr Team(%team).started
  store i64 0, ptr Team(%team).joined
{each_member("reset", _RESET)}
{each_member("n", _START)}
  %threads = load i64, ptr Team(%team).started
  %is_whole = icmp eq i64 %threads, %n.size
  %status = select i1 %is_whole, i32 0, i32 {NO_THREAD}
  ret i32 %status
}}

define internal ptr @serve(ptr %member) {{
entry:
  %team = load ptr, ptr Member(%member).team
  %work = load ptr, ptr Team(%team).work
  %context = load ptr, ptr Team(%team).context
  %short_number = load i32, ptr DeviceTable(%member).number
  %number = zext i32 %short_number to i64
  %failure = call ptr %work(ptr %context, i64 %number)
  store ptr %failure, ptr Member(%member).failure
  %succeeded = icmp eq ptr %failure, null
  br i1 %succeeded, label %leave, label %release
release:
  cmpxchg ptr Team(%team).first_failure, ptr null, ptr %failure seq_cst seq_cst
  call void @hlocc_team_stop(ptr %team)
  br label %leave
leave:
  call i32 @pthread_mutex_lock(ptr Team(%team).lock)
  store i64 {_NEVER}, ptr Member(%member).goal
  call i32 @pthread_mutex_unlock(ptr Team(%team).lock)
  call void @wake_all(ptr %team)
  ret ptr null
}}

; Whether every device is done. If not, this has taken a while.
define zeroext i1 @hlocc_team_wait(ptr %team) {{
entry:
  %time = alloca [2 x i64]
  %fraction = getelementptr i64, ptr %time, i64 1
  call i32 @clock_gettime(i32 0, ptr %time)  ; CLOCK_REALTIME
  %seconds = load i64, ptr %time
  %nanoseconds = load i64, ptr %fraction
  %later = add i64 %nanoseconds, {_WAIT_NS}
  %carry = udiv i64 %later, 1000000000
  %later_fraction = urem i64 %later, 1000000000
  %later_seconds = add i64 %seconds, %carry
  store i64 %later_seconds, ptr %time
  store i64 %later_fraction, ptr %fraction
  %members = load ptr, ptr Team(%team).members
  %started = load i64, ptr Team(%team).started
  br label %next
next:
  %joined = load i64, ptr Team(%team).joined
  %is_done = icmp eq i64 %joined, %started
  br i1 %is_done, label %return, label %join
join:
  %member = getelementptr %Member, ptr %members, i64 %joined
  %thread = load i64, ptr Member(%member).thread
  %error = call i32 @pthread_timedjoin_np(i64 %thread, ptr null, ptr %time)
  %has_ended = icmp eq i32 %error, 0
  br i1 %has_ended, label %count, label %return
count:
  %more = add i64 %joined, 1
  store i64 %more, ptr Team(%team).joined
  br label %next
return:
  ret i1 %is_done
}}

define void @hlocc_team_stop(ptr %team) {{
  %status = load i32, ptr Team(%team).stop_status
{each_member("n", _TELL)}
  call void @wake_all(ptr %team)
  ret void
}}

define void @hlocc_team_end(ptr %team) {{
entry:
  br label %wait
wait:
  %is_done = call zeroext i1 @hlocc_team_wait(ptr %team)
  br i1 %is_done, label %unlock, label %wait
unlock:
  call i32 @pthread_mutex_unlock(ptr Team(%team).turn)
  ret void
}}

define internal void @wake_all(ptr %team) {{
  %sleepers = load atomic i64, ptr Team(%team).sleepers seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %done, label %wake
wake:  ; whoever is counted but not yet asleep holds the lock
  call i32 @pthread_mutex_lock(ptr Team(%team).lock)
  call i32 @pthread_mutex_unlock(ptr Team(%team).lock)
  call i32 @pthread_cond_broadcast(ptr Team(%team).wakeup)
  br label %done
done:
  ret void
}}
"""
