"""Hooks that tests name on the command line, to give LLVM code that hlocc would not write."""

import re

_CALLS = """
define internal float @forced(float %x) alwaysinline {
  %y = fmul float %x, %x
  ret float %y
}
define internal float @ordinary(float %x) {
  %y = fadd float %x, %x
  ret float %y
}
define float @caller(float %x) {
  %y = call float @forced(float %x)
  %z = call float @ordinary(float %y)
  ret float %z
}
"""

_LOOP = """
define void @added_loop(ptr noalias %from, ptr noalias %to) {
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %source = getelementptr inbounds float, ptr %from, i64 %i
  %target = getelementptr inbounds float, ptr %to, i64 %i
  %x = load float, ptr %source
  %a = call float @llvm.exp.f32(float %x)
  %b = call float @llvm.log.f32(float %a)
  %c = call float @llvm.tanh.f32(float %b)
  store float %c, ptr %target
  %next = add nsw i64 %i, 1
  %more = icmp ult i64 %next, 4096
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


def add_calls(module):
    return f"{module}{_CALLS}"


def add_loop_of_intrinsics(module):
    return f"{module}{_LOOP}"


def negate_to(callee, type="float"):
    """A hook that puts a call in place of the program's one negation."""

    def hook(module):
        text, count = re.subn(rf"fneg {type} (%\S+)", rf"call {type} @{callee}({type} \1)", str(module))
        assert count == 1
        return f"{text}\ndeclare {type} @{callee}({type})"

    return hook


def negate_to_libm(module):
    for_each = iter(["expf", "logf", "tanhf"])
    text = re.sub(r"fneg float (%\S+)", lambda match: f"call float @{next(for_each)}(float {match[1]})", str(module))
    return text + "".join(f"\ndeclare float @{name}(float)" for name in ("expf", "logf", "tanhf"))
