"""The thread pool, and the functions of `abi.py` that programs import. None of it depends on Python.

A job is one call of `hlocc_parallel_for`. Its tasks are dealt out as one contiguous share for each thread, so a thread
meets the same data from kernel to kernel. A share is one atomic word. Its owner claims tasks from the front, and
threads that have run dry claim from the back. The caller is thread 0, and waits only for tasks that others have begun.

A thread reads the job only after it has claimed a task. The job cannot end before that task does, so however late a
worker is, it never sees a job half written.
"""

from __future__ import annotations

from ctypes import c_byte, c_int64, c_void_p

from hlocc.llvm.template import structure
from hlocc.options import MAX_THREADS
from hlocc.runtime.collectives import table

Call = structure(
    "Call",
    threads=c_int64,
    scratches=c_void_p,  # a pointer for each thread
    should_stop=c_void_p,  # i32 (ptr %call), or null
    context=c_void_p,  # for should_stop
    next_poll=c_int64,  # in nanoseconds; 0 before the first poll; once the call is to stop, 1 << 63 | its status
    device=c_void_p,  # if it is one of several, or null
)

CORE_SET_BYTES = 128  # cpu_set_t

# Padding keeps what different threads write 128 bytes apart, since processors fetch cache lines in pairs.
Pool = structure(
    "Pool",
    kernel=c_void_p,
    buffers=c_void_p,
    scratches=c_void_p,
    first_task=c_int64,
    job_padding=c_byte * 96,
    unfinished=c_int64,
    count_padding=c_byte * 120,
    busy=c_int64,
    workers=c_int64,
    lock_padding=c_byte * 112,
    caller_core=c_int64,  # counted from 1, so that 0 is none
    other_cores=c_byte * CORE_SET_BYTES,
)
Seat = structure(
    "Seat",
    share=c_int64,
    share_padding=c_byte * 120,
    parked=c_int64,
    thread=c_int64,
    avoided_core=c_int64,
    semaphore=c_byte * 104,
)

STRUCTURES = (Call, Pool, Seat, table.Device)

# A share is `threads << 48 | end << 24 | next`. The thread count keeps late workers out of a job that may not use them.
_BITS = 24
_MASK = (1 << _BITS) - 1
THREADS_SHIFT = 2 * _BITS

_SPIN_NS = 300_000  # before a worker parks; waking it takes a system call and tens of microseconds
_POLL_NS = 50_000_000

_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}


def source(architecture: str) -> str:
    return _PROGRAM_INTERFACE + _JOBS + pause_source(architecture) + table.SOURCE


def pause_source(architecture: str) -> str:
    return f"define internal void @pause() alwaysinline {{\n  {_PAUSE[architecture]}\n  ret void\n}}\n"


_PROGRAM_INTERFACE = f"""
declare i32 @clock_gettime(i32, ptr)
declare i32 @fegetmode(ptr)
declare i32 @fesetmode(ptr)

define internal i64 @now() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)  ; CLOCK_MONOTONIC
  %fraction = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %nanoseconds = load i64, ptr %fraction
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}}

; Round to nearest and keep subnormals, whatever some library has done to this thread.
define internal void @use_ieee_arithmetic() alwaysinline {{
  call i32 @fesetmode(ptr inttoptr (i64 -1 to ptr))  ; FE_DFL_MODE
  ret void
}}

define i32 @hlocc_run(ptr %main, ptr %arguments, ptr %results, ptr %constants, ptr %arena, ptr %call) {{
  %mode = alloca [2 x i64]
  call i32 @fegetmode(ptr %mode)
  call void @use_ieee_arithmetic()
  %status = call i32 %main(ptr %arguments, ptr %results, ptr %constants, ptr %arena, ptr %call)
  call i32 @fesetmode(ptr %mode)
  ret i32 %status
}}

define ptr @hlocc_scratch(ptr %call) {{
  %scratches = load ptr, ptr Call(%call).scratches
  %scratch = load ptr, ptr %scratches
  ret ptr %scratch
}}

; Asking may mean waiting for the GIL, so it is done seldom, and never in a short call.
define i32 @hlocc_poll(ptr %call) {{
  %now = call i64 @now()
  %due = load i64, ptr Call(%call).next_poll
  %early = icmp ult i64 %now, %due
  br i1 %early, label %go_on, label %schedule
schedule:
  %next = add i64 %now, {_POLL_NS}
  store atomic i64 %next, ptr Call(%call).next_poll monotonic, align 8
  %should_stop = load ptr, ptr Call(%call).should_stop
  %is_first = icmp eq i64 %due, 0
  %nobody = icmp eq ptr %should_stop, null
  %skip = or i1 %is_first, %nobody
  br i1 %skip, label %go_on, label %ask
ask:
  %status = call i32 %should_stop(ptr %call)
  br label %note
go_on:
  %stop = call i32 @device_stop(ptr %call)
  br label %note
note:
  %answer = phi i32 [%status, %ask], [%stop, %go_on]
  %stops = icmp ne i32 %answer, 0
  br i1 %stops, label %mark, label %done
mark:
  %wide = zext i32 %answer to i64
  %marked = or i64 %wide, {-1 << 63}
  store atomic i64 %marked, ptr Call(%call).next_poll monotonic, align 8
  br label %done
done:
  %known = call i32 @known_status(ptr %call)
  ret i32 %known
}}

define internal i32 @known_status(ptr %call) alwaysinline {{
  %word = load atomic i64, ptr Call(%call).next_poll monotonic, align 8
  %is_stopped = icmp slt i64 %word, 0
  %low = trunc i64 %word to i32
  %status = select i1 %is_stopped, i32 %low, i32 0
  ret i32 %status
}}

; Only the calling thread may ask. The others go by what it was told.
define i32 @hlocc_poll_task(ptr %call, ptr %scratch) {{
  %callers = call ptr @hlocc_scratch(ptr %call)
  %is_caller = icmp eq ptr %scratch, %callers
  br i1 %is_caller, label %ask, label %read
ask:
  %status = call i32 @hlocc_poll(ptr %call)
  ret i32 %status
read:
  %known = call i32 @known_status(ptr %call)
  ret i32 %known
}}

define void @hlocc_parallel_for(ptr %call, ptr %kernel, ptr %buffers, i64 %tasks) {{
  call void @share(ptr %call, ptr %kernel, ptr %buffers, i64 %tasks, ptr null)
  ret void
}}

define i32 @hlocc_parallel_loops(ptr %call, ptr %kernel, ptr %buffers, i64 %tasks) {{
  call void @share(ptr %call, ptr %kernel, ptr %buffers, i64 %tasks, ptr %call)
  %status = call i32 @known_status(ptr %call)
  ret i32 %status
}}

; While the caller waits for the others, it polls `%polled` unless that is null.
define internal void @share(ptr %call, ptr %kernel, ptr %buffers, i64 %tasks, ptr %polled) {{
  %allowed = load i64, ptr Call(%call).threads
  %scratches = load ptr, ptr Call(%call).scratches
  %wanted = call i64 @llvm.smin.i64(i64 %allowed, i64 %tasks)
  %is_serial = icmp sle i64 %wanted, 1
  br i1 %is_serial, label %alone, label %lock
lock:
  %was_busy = atomicrmw xchg ptr Pool(@pool).busy, i64 1 acquire
  %is_mine = icmp eq i64 %was_busy, 0
  br i1 %is_mine, label %describe, label %alone
alone:
  %scratch = load ptr, ptr %scratches
  call void @run_tasks(ptr %kernel, ptr %buffers, i64 0, i64 %tasks, ptr %scratch)
  ret void
describe:
  %threads = call i64 @hire(i64 %wanted)
  call void @note_caller_core()
  store ptr %kernel, ptr Pool(@pool).kernel
  store ptr %buffers, ptr Pool(@pool).buffers
  store ptr %scratches, ptr Pool(@pool).scratches
  br label %batch
batch:  ; as many tasks as a share can count
  %first = phi i64 [0, %describe], [%end, %batch]
  %left = sub i64 %tasks, %first
  %count = call i64 @llvm.smin.i64(i64 %left, i64 {_MASK})
  store i64 %first, ptr Pool(@pool).first_task
  call void @run_job(i64 %count, i64 %threads, ptr %polled)
  %end = add i64 %first, %count
  %more = icmp slt i64 %end, %tasks
  br i1 %more, label %batch, label %unlock
unlock:
  store atomic i64 0, ptr Pool(@pool).busy release, align 8
  ret void
}}
"""

_JOBS = f"""
@pool = internal global %Pool zeroinitializer, align 128
@seats = internal global [{MAX_THREADS} x %Seat] zeroinitializer, align 128

declare i32 @sched_yield()

define internal void @run_tasks(ptr %kernel, ptr %buffers, i64 %first, i64 %end, ptr %scratch) alwaysinline {{
entry:
  br label %test
test:
  %task = phi i64 [%first, %entry], [%next, %run]
  %more = icmp slt i64 %task, %end
  br i1 %more, label %run, label %done
run:
  call void %kernel(ptr %buffers, i64 %task, ptr %scratch)
  %next = add i64 %task, 1
  br label %test
done:
  ret void
}}

define internal void @run_job(i64 %tasks, i64 %threads, ptr %polled) {{
entry:
  store atomic i64 %tasks, ptr Pool(@pool).unfinished monotonic, align 8
  %tag = shl i64 %threads, {THREADS_SHIFT}
  br label %deal
deal:  ; from the last seat down, so that a worker which sees its share can wake those after it
  %after = phi i64 [%threads, %entry], [%index, %deal]
  %end = phi i64 [%tasks, %entry], [%next, %deal]
  %index = sub i64 %after, 1
  %scaled = mul i64 %index, %tasks
  %next = udiv i64 %scaled, %threads
  %end_bits = shl i64 %end, {_BITS}
  %range = or i64 %end_bits, %next
  %share = or i64 %range, %tag
  %seat = getelementptr %Seat, ptr @seats, i64 %index
  store atomic i64 %share, ptr Seat(%seat).share release, align 8
  %dealt = icmp eq i64 %index, 0
  br i1 %dealt, label %work, label %deal
work:
  fence seq_cst  ; a worker that is parking sees its share, or is seen to be parked
  call void @take_part(i64 0, i64 %threads)
  br label %join
join:
  %finished = call i1 @spin(ptr Pool(@pool).unfinished, i1 false)
  br i1 %finished, label %done, label %yield
yield:  ; the worker that is late may be waiting for a core
  call i32 @sched_yield()
  %is_deaf = icmp eq ptr %polled, null
  br i1 %is_deaf, label %join, label %poll
poll:
  call i32 @hlocc_poll(ptr %polled)
  br label %join
done:
  ret void
}}

; Empty this thread's share, then the others in turn.
define internal void @take_part(i64 %me, i64 %threads) {{
entry:
  call void @wake_followers(i64 %me, i64 %threads)
  br label %visit
visit:
  %step = phi i64 [0, %entry], [%next_step, %visit]
  %done = phi i64 [0, %entry], [%total, %visit]
  %ahead = add i64 %me, %step
  %wrapped = sub i64 %ahead, %threads
  %owner = call i64 @llvm.umin.i64(i64 %ahead, i64 %wrapped)
  %count = call i64 @drain(i64 %me, i64 %owner)
  %total = add i64 %done, %count
  %next_step = add i64 %step, 1
  %more = icmp ult i64 %next_step, %threads
  br i1 %more, label %visit, label %report
report:
  atomicrmw sub ptr Pool(@pool).unfinished, i64 %total release
  ret void
}}

define internal i64 @tasks_in(i64 %share) alwaysinline {{
  %end = lshr i64 %share, {_BITS}
  %difference = sub i64 %end, %share
  %tasks = and i64 %difference, {_MASK}
  ret i64 %tasks
}}

; Run tasks from one share until it is empty, and say how many.
define internal i64 @drain(i64 %me, i64 %owner) alwaysinline {{
entry:
  %seat = getelementptr %Seat, ptr @seats, i64 %owner
  %is_mine = icmp eq i64 %me, %owner
  br label %look
look:
  %done = phi i64 [0, %entry], [%done, %claim], [%total, %run]
  %share = load atomic i64, ptr Seat(%seat).share monotonic, align 8
  %left = call i64 @tasks_in(i64 %share)
  %threads = lshr i64 %share, {THREADS_SHIFT}
  %has_tasks = icmp ne i64 %left, 0
  %is_invited = icmp ult i64 %me, %threads
  %may_claim = and i1 %has_tasks, %is_invited
  br i1 %may_claim, label %claim, label %empty
claim:  ; a sixteenth at a time, so that many tiny tasks do not each pay for an atomic
  %extra = lshr i64 %left, 4
  %count = add i64 %extra, 1
  %less_front = add i64 %share, %count
  %count_as_end = shl i64 %count, {_BITS}
  %less_back = sub i64 %share, %count_as_end
  %rest = select i1 %is_mine, i64 %less_front, i64 %less_back
  %outcome = cmpxchg ptr Seat(%seat).share, i64 %share, i64 %rest acquire monotonic
  %won = extractvalue {{i64, i1}} %outcome, 1
  br i1 %won, label %run, label %look
run:
  %new_end = lshr i64 %less_back, {_BITS}
  %start_bits = select i1 %is_mine, i64 %share, i64 %new_end
  %start = and i64 %start_bits, {_MASK}
  %offset = load i64, ptr Pool(@pool).first_task
  %first = add i64 %offset, %start
  %end = add i64 %first, %count
  %kernel = load ptr, ptr Pool(@pool).kernel
  %buffers = load ptr, ptr Pool(@pool).buffers
  %scratches = load ptr, ptr Pool(@pool).scratches
  %my_slot = getelementptr ptr, ptr %scratches, i64 %me
  %scratch = load ptr, ptr %my_slot
  call void @run_tasks(ptr %kernel, ptr %buffers, i64 %first, i64 %end, ptr %scratch)
  %total = add i64 %done, %count
  br label %look
empty:
  ret i64 %done
}}

; Watch a share until it has tasks, or a count until it is 0. False if that takes too long.
define internal i1 @spin(ptr %word, i1 %is_share) alwaysinline {{
entry:
  br label %look
look:
  %turn = phi i64 [0, %entry], [%next_turn, %rest], [%next_turn, %check_time]
  %since = phi i64 [0, %entry], [%since, %rest], [%start, %check_time]
  %value = load atomic i64, ptr %word acquire, align 8
  %tasks = call i64 @tasks_in(i64 %value)
  %has_tasks = icmp ne i64 %tasks, 0
  %is_zero = icmp eq i64 %value, 0
  %happened = select i1 %is_share, i1 %has_tasks, i1 %is_zero
  br i1 %happened, label %done, label %rest
rest:
  call void @pause()
  %next_turn = add i64 %turn, 1
  %phase = and i64 %next_turn, 127
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %check_time, label %look
check_time:
  %now = call i64 @now()
  %is_first = icmp eq i64 %since, 0
  %start = select i1 %is_first, i64 %now, i64 %since
  %waited = sub i64 %now, %start
  %too_long = icmp sgt i64 %waited, {_SPIN_NS}
  br i1 %too_long, label %done, label %look
done:
  ret i1 %happened
}}
"""
