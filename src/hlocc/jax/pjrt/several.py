"""Native code that runs an executable on several devices, each on a thread of its own."""

from __future__ import annotations

from hlocc.jax.pjrt.execute import INTERRUPTED
from hlocc.llvm.template import each
from hlocc.runtime.collectives import launch
from hlocc.runtime.collectives.table import PART_OF_TEAM

_DISCARD = """
  %own = load ptr, ptr Member(%n.member).failure
  %has_outputs = icmp eq ptr %own, null
  br i1 %has_outputs, label %drop_outputs, label %compare
drop_outputs:
  %outputs = call ptr @item(ptr %output_lists, i64 %n)
  call void @for_each(ptr %outputs, i64 %output_count, ptr @delete)
  call void @for_each(ptr %outputs, i64 %output_count, ptr @free)
  br label %n.next
compare:
  %is_reported = icmp eq ptr %own, %error
  br i1 %is_reported, label %n.next, label %drop_error
drop_error:
  call void @free(ptr %own)"""

_REPORT = """
  call void @set_item(ptr %events, i64 %k, ptr @ready_event)"""

STRUCTURES = launch.STRUCTURES

# The launcher has no state but a team's, so the plug-in has a copy of its own.
SOURCE = f"""
{launch.SOURCE}
define internal ptr @execute_member(ptr %args, i64 %index) {{
  %executable = load ptr, ptr Execute(%args).executable
  %devices = load ptr, ptr Executable(%executable).devices
  %device = call ptr @item(ptr %devices, i64 %index)
  %error = call ptr @execute_on(ptr %args, i64 %index, ptr %device)
  ret ptr %error
}}

; A device that is stopped ends as an interrupted one does, so the only errors are those that caused the stop.
define internal ptr @execute_on_team(ptr %args, ptr %team) {{
entry:
  %failure = alloca %Failure, align 8
  %executable = load ptr, ptr Execute(%args).executable
  %expected = load i64, ptr Executable(%executable).device_count
  %given = load i64, ptr Execute(%args).device_count
  store ptr %executable, ptr Failure(%failure).executable
  %is_everyone = icmp eq i64 %given, %expected
  br i1 %is_everyone, label %begin, label %refuse
refuse:
  store i32 {PART_OF_TEAM}, ptr Failure(%failure).status
  %refusal = call ptr @explain_failure(ptr %failure)
  ret ptr %refusal
begin:
  %status = call i32 @hlocc_team_begin(ptr %team, ptr @execute_member, ptr %args, i32 {INTERRUPTED})
  br label %wait
wait:
  %is_done = call zeroext i1 @hlocc_team_wait(ptr %team)
  br i1 %is_done, label %judge, label %listen
listen:
  %signal = call i32 @check_signals(ptr null)
  %is_quiet = icmp eq i32 %signal, 0
  br i1 %is_quiet, label %wait, label %interrupt
interrupt:
  call void @hlocc_team_stop(ptr %team)
  br label %drain
drain:
  %has_stopped = call zeroext i1 @hlocc_team_wait(ptr %team)
  br i1 %has_stopped, label %judge, label %drain
judge:
  %first = load ptr, ptr Team(%team).first_failure
  %all_started = icmp eq i32 %status, 0
  br i1 %all_started, label %decide, label %explain
explain:
  store i32 %status, ptr Failure(%failure).status
  %shortage = call ptr @explain_failure(ptr %failure)
  br label %decide
decide:
  %error = phi ptr [%first, %judge], [%shortage, %explain]
  %succeeded = icmp eq ptr %error, null
  br i1 %succeeded, label %succeed, label %fail
fail:
  %output_lists = load ptr, ptr Execute(%args).output_lists
  %output_count = load i64, ptr Executable(%executable).output_count
{launch.each_member("n", _DISCARD)}
  br label %end
succeed:
  %events = load ptr, ptr Execute(%args).events
  %wants_events = icmp ne ptr %events, null
  %event_count = select i1 %wants_events, i64 %given, i64 0
{each("k", "%event_count", _REPORT)}
  br label %end
end:
  call void @hlocc_team_end(ptr %team)
  ret ptr %error
}}
"""
