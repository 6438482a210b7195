"""Memory for results, arenas and scratch. Freed blocks are kept for reuse, since page faults cost as much as a kernel.

Sizes are rounded up to one of eight classes for each power of two, and each class has a stack of idle blocks. When
the idle blocks outgrow their limit they all go back to the system. One lock, seldom held for long, guards them all.
"""

from __future__ import annotations

from ctypes import c_int64, c_void_p

from hlocc.llvm.template import structure

ALIGNMENT = 64
MAX_BYTES = 1 << 60  # larger requests are clamped to this one, which fails too

# Lies in the 64 bytes before a block's data.
Header = structure("Header", allocation=c_void_p, bytes=c_int64, stack=c_void_p, below=c_void_p)

STRUCTURES = (Header,)

_PAGE = 4096
_HUGE_PAGE = 2 << 20
_STAGGER_FROM = 4 * _PAGE
_CLASSES = 64 * 8

SOURCE = f"""
@hlocc_idle_limit = global i64 0
@hlocc_idle_bytes = global i64 0
@idle_blocks = internal global [{_CLASSES} x ptr] zeroinitializer
@blocks_are_locked = internal global i32 0
@stagger = internal global i64 0

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)

define internal void @lock_blocks() {{
entry:
  br label %try
try:
  %was_locked = atomicrmw xchg ptr @blocks_are_locked, i32 1 acquire
  %is_mine = icmp eq i32 %was_locked, 0
  br i1 %is_mine, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %try
done:
  ret void
}}

define internal void @unlock_blocks() {{
  store atomic i32 0, ptr @blocks_are_locked release, align 4
  ret void
}}

; A child must not inherit the lock from a thread that it does not have.
define void @hlocc_prepare_blocks() {{
  call i32 @__register_atfork(ptr @lock_blocks, ptr @unlock_blocks, ptr @unlock_blocks, ptr null)
  ret void
}}

; At least `wanted` bytes, aligned to {ALIGNMENT}, or null.
define ptr @hlocc_take_block(i64 %wanted) {{
  call void @lock_blocks()
  %data = call ptr @take_block(i64 %wanted)
  call void @unlock_blocks()
  ret ptr %data
}}

define internal ptr @take_block(i64 %wanted) alwaysinline {{
  %at_least = call i64 @llvm.umax.i64(i64 %wanted, i64 {ALIGNMENT})
  %last = sub i64 %at_least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 60, %zeros
  %top_bits = lshr i64 %last, %shift  ; 8 to 15
  %octave = shl i64 %shift, 3
  %class = add i64 %octave, %top_bits
  %steps = add i64 %top_bits, 1
  %bytes = shl i64 %steps, %shift
  %stack = getelementptr ptr, ptr @idle_blocks, i64 %class
  %idle = load ptr, ptr %stack
  %is_empty = icmp eq ptr %idle, null
  br i1 %is_empty, label %create, label %reuse
reuse:
  %below = load ptr, ptr Header(%idle).below
  store ptr %below, ptr %stack
  %before = load i64, ptr @hlocc_idle_bytes
  %after = sub i64 %before, %bytes
  store i64 %after, ptr @hlocc_idle_bytes
  %data = getelementptr i8, ptr %idle, i64 {ALIGNMENT}
  ret ptr %data
create:
  %new = call ptr @create_block(i64 %bytes, ptr %stack)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %retry, label %created
created:
  ret ptr %new
retry:
  call void @release_idle_blocks()
  %second = call ptr @create_block(i64 %bytes, ptr %stack)
  ret ptr %second
}}

define internal ptr @create_block(i64 %bytes, ptr %stack) {{
  %slot = alloca ptr
  ; A load waits for an earlier store to the same offset in any other page. So large blocks start at differing
  ; offsets, all well away from the start of a page, where large arguments begin.
  %turn = load i64, ptr @stagger
  %stepped = add i64 %turn, 17
  %line = urem i64 %stepped, 44
  store i64 %line, ptr @stagger
  %spread = mul i64 %line, {ALIGNMENT}
  %staggered = add i64 %spread, 1024
  %is_large = icmp uge i64 %bytes, {_STAGGER_FROM}
  %offset = select i1 %is_large, i64 %staggered, i64 {ALIGNMENT}
  %is_huge = icmp uge i64 %bytes, {_HUGE_PAGE // 2}
  %page = select i1 %is_huge, i64 {_HUGE_PAGE}, i64 {_PAGE}
  %alignment = select i1 %is_large, i64 %page, i64 {ALIGNMENT}
  %needed = add i64 %bytes, %offset
  %at_least_a_page = call i64 @llvm.umax.i64(i64 %needed, i64 %alignment)
  %error = call i32 @posix_memalign(ptr %slot, i64 %alignment, i64 %at_least_a_page)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %fail, label %allocated
allocated:
  %allocation = load ptr, ptr %slot
  br i1 %is_huge, label %advise, label %describe
advise:
  call i32 @madvise(ptr %allocation, i64 %at_least_a_page, i32 14)  ; MADV_HUGEPAGE
  br label %describe
describe:
  %data = getelementptr i8, ptr %allocation, i64 %offset
  %header = getelementptr i8, ptr %data, i64 -{ALIGNMENT}
  store ptr %allocation, ptr Header(%header).allocation
  store i64 %bytes, ptr Header(%header).bytes
  store ptr %stack, ptr Header(%header).stack
  ret ptr %data
fail:
  ret ptr null
}}

define void @hlocc_give_back_block(ptr %data) {{
  call void @lock_blocks()
  %header = getelementptr i8, ptr %data, i64 -{ALIGNMENT}
  %bytes = load i64, ptr Header(%header).bytes
  %stack = load ptr, ptr Header(%header).stack
  %below = load ptr, ptr %stack
  store ptr %below, ptr Header(%header).below
  store ptr %header, ptr %stack
  %before = load i64, ptr @hlocc_idle_bytes
  %after = add i64 %before, %bytes
  store i64 %after, ptr @hlocc_idle_bytes
  %limit = load i64, ptr @hlocc_idle_limit
  %too_much = icmp ugt i64 %after, %limit
  br i1 %too_much, label %release, label %done
release:
  call void @release_idle_blocks()
  br label %done
done:
  call void @unlock_blocks()
  ret void
}}

define internal void @release_idle_blocks() {{
entry:
  store i64 0, ptr @hlocc_idle_bytes
  br label %look
look:
  %class = phi i64 [0, %entry], [%class, %pop], [%next_class, %advance]
  %stack = getelementptr ptr, ptr @idle_blocks, i64 %class
  %header = load ptr, ptr %stack
  %is_empty = icmp eq ptr %header, null
  br i1 %is_empty, label %advance, label %pop
pop:
  %below = load ptr, ptr Header(%header).below
  store ptr %below, ptr %stack
  %allocation = load ptr, ptr Header(%header).allocation
  call void @free(ptr %allocation)
  br label %look
advance:
  %next_class = add i64 %class, 1
  %more = icmp ult i64 %next_class, {_CLASSES}
  br i1 %more, label %look, label %done
done:
  ret void
}}
"""
