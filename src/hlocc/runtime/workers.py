"""The life of the pool's worker threads: starting, placing, parking, waking, and forgetting them after a fork."""

from hlocc.runtime.threads import CORE_SET_BYTES, THREADS_SHIFT

SOURCE = f"""
@watches_forks = internal global i1 false

declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_getcpu()
declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_wait(ptr)

; Start workers until there are `wanted` threads, the caller included. Returns how many of them there are.
define internal i64 @hire(i64 %wanted) {{
entry:
  br label %count
count:
  %workers = load i64, ptr Pool(@pool).workers
  %threads = add i64 %workers, 1
  %enough = icmp sge i64 %threads, %wanted
  br i1 %enough, label %done, label %prepare
prepare:
  %watching = load i1, ptr @watches_forks
  br i1 %watching, label %start, label %watch
watch:
  store i1 true, ptr @watches_forks
  call i32 @__register_atfork(ptr null, ptr null, ptr @forget_workers, ptr null)
  br label %start
start:
  %seat = getelementptr %Seat, ptr @seats, i64 %threads
  call i32 @sem_init(ptr Seat(%seat).semaphore, i32 0, i32 0)
  %index = inttoptr i64 %threads to ptr
  %error = call i32 @pthread_create(ptr Seat(%seat).thread, ptr null, ptr @work, ptr %index)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %done, label %started
started:
  %handle = load i64, ptr Seat(%seat).thread
  call i32 @pthread_detach(i64 %handle)
  store i64 %threads, ptr Pool(@pool).workers
  br label %count
done:
  %result = call i64 @llvm.smin.i64(i64 %threads, i64 %wanted)
  ret i64 %result
}}

; A forked child has none of the workers, nor the thread whose job may have been running.
define internal void @forget_workers() {{
  %workers = load i64, ptr Pool(@pool).workers
  %threads = add i64 %workers, 1
  %end = getelementptr %Seat, ptr null, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr Pool(@pool).workers
  store i64 0, ptr Pool(@pool).busy
  store i64 0, ptr Pool(@pool).caller_core
  ret void
}}

; Linux likes to wake a thread on its waker's core and leave it there, where a worker is no help. So workers may run
; wherever the caller may, except where it is.
define internal void @note_caller_core() alwaysinline {{
  %number = call i32 @sched_getcpu()
  %index = sext i32 %number to i64
  %core = add i64 %index, 1
  %known = load i64, ptr Pool(@pool).caller_core
  %moved = icmp ne i64 %core, %known
  %in_set = icmp ult i64 %index, {8 * CORE_SET_BYTES}
  %must_update = and i1 %moved, %in_set
  br i1 %must_update, label %update, label %done
update:
  call i32 @sched_getaffinity(i32 0, i64 {CORE_SET_BYTES}, ptr Pool(@pool).other_cores)
  %word_index = lshr i64 %index, 6
  %word_slot = getelementptr i64, ptr Pool(@pool).other_cores, i64 %word_index
  %word = load i64, ptr %word_slot
  %all_but_mine = call i64 @llvm.fshl.i64(i64 -2, i64 -2, i64 %index)
  %others = and i64 %word, %all_but_mine
  store i64 %others, ptr %word_slot
  store atomic i64 %core, ptr Pool(@pool).caller_core release, align 8
  br label %done
done:
  ret void
}}

; Thread n wakes 2n+1 and 2n+2, so that no thread makes many system calls.
define internal void @wake_followers(i64 %me, i64 %threads) alwaysinline {{
  %twice = shl i64 %me, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(i64 %left, i64 %threads)
  call void @wake(i64 %right, i64 %threads)
  ret void
}}

define internal void @wake(i64 %index, i64 %threads) {{
  %is_wanted = icmp ult i64 %index, %threads
  br i1 %is_wanted, label %place, label %done
place:
  %seat = getelementptr %Seat, ptr @seats, i64 %index
  %core = load atomic i64, ptr Pool(@pool).caller_core acquire, align 8
  %avoided = load atomic i64, ptr Seat(%seat).avoided_core monotonic, align 8
  %is_placed = icmp eq i64 %core, %avoided
  br i1 %is_placed, label %look, label %move
move:  ; this fails, and changes nothing, if there is no other core
  store atomic i64 %core, ptr Seat(%seat).avoided_core monotonic, align 8
  %thread = load i64, ptr Seat(%seat).thread
  call i32 @pthread_setaffinity_np(i64 %thread, i64 {CORE_SET_BYTES}, ptr Pool(@pool).other_cores)
  br label %look
look:
  %parked = load atomic i64, ptr Seat(%seat).parked seq_cst, align 8
  %is_awake = icmp eq i64 %parked, 0
  br i1 %is_awake, label %done, label %post
post:
  store atomic i64 0, ptr Seat(%seat).parked seq_cst, align 8
  call i32 @sem_post(ptr Seat(%seat).semaphore)
  br label %done
done:
  ret void
}}

define internal ptr @work(ptr %index) {{
  %me = ptrtoint ptr %index to i64
  %seat = getelementptr %Seat, ptr @seats, i64 %me
  call void @use_ieee_arithmetic()
  br label %wait
wait:
  %has_work = call i1 @spin(ptr Seat(%seat).share, i1 true)
  br i1 %has_work, label %help, label %announce
help:
  %share = load atomic i64, ptr Seat(%seat).share monotonic, align 8
  %threads = lshr i64 %share, {THREADS_SHIFT}
  call void @take_part(i64 %me, i64 %threads)
  br label %wait
announce:
  store atomic i64 1, ptr Seat(%seat).parked seq_cst, align 8
  %latest = load atomic i64, ptr Seat(%seat).share seq_cst, align 8
  %tasks = call i64 @tasks_in(i64 %latest)
  %is_idle = icmp eq i64 %tasks, 0
  br i1 %is_idle, label %park, label %wait
park:  ; a needless post or a signal only costs one more round of spinning
  call i32 @sem_wait(ptr Seat(%seat).semaphore)
  br label %wait
}}
"""
