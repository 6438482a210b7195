"""IR that asks the C library whether this processor has the instructions that a program was compiled with."""

from __future__ import annotations

from collections.abc import Iterator

from hlocc.llvm.target import architecture
from hlocc.machine import Machine

# glibc's `struct cpuid_feature` has CPUID's four registers for a leaf, and then the same with only what the operating
# system has turned on. Keys are glibc's number for the leaf and the word; values are bits.
_X86_BITS = {
    (0, 2): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23, "f16c": 29},
    (0, 6): {"avx": 28},
    (1, 1): {"bmi": 3, "bmi2": 8, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (1, 2): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14},
    (1, 3): {"avx512fp16": 23},
    (1, 5): {"avx2": 5, "avx512f": 16},
    (2, 2): {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
    (6, 0): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
    (6, 3): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, "egpr": 21, "ndd": 21},
}
# By entry of the auxiliary vector: AT_HWCAP and AT_HWCAP2.
_ARM_BITS = {16: {"lse": 8, "fullfp16": 10, "dotprod": 20, "sve": 22}, 26: {"sve2": 1, "i8mm": 13, "bf16": 14}}

_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}
_X86_LEAF = "@__x86_get_cpuid_feature_leaf"


def baseline_attributes(machine: Machine) -> str:
    """For a function that must run on any processor of the architecture."""
    cpu, features = _BASELINES[architecture(machine.triple)]
    return f'"target-cpu"="{cpu}" "target-features"="{features}"'


def source(machine: Machine) -> str:
    """Defines `i1 @processor_suits()`."""
    signs = {feature[1:]: feature[0] for feature in machine.features.split(",") if feature}
    needed = {name for name, sign in signs.items() if sign == "+"}
    is_x86 = architecture(machine.triple) == "x86_64"
    declaration = f"extern_weak ptr {_X86_LEAF}(i32)" if is_x86 else "i64 @getauxval(i64)"
    tests = "\n".join(_x86_tests(needed) if is_x86 else _arm_tests(needed))
    return f"""
declare {declaration}

define internal i1 @processor_suits() noinline {baseline_attributes(machine)} {{
{tests}
  br label %yes
yes:
  ret i1 true
no:
  ret i1 false
}}
"""


def _x86_tests(needed: set[str]) -> Iterator[str]:
    yield f"  %cannot_ask = icmp eq ptr {_X86_LEAF}, null  ; before glibc 2.33"
    yield "  br i1 %cannot_ask, label %yes, label %ask\nask:"
    for k, ((leaf, word), bits) in enumerate(_X86_BITS.items()):
        yield f"  %leaf{k} = call ptr {_X86_LEAF}(i32 {leaf})"
        yield f"  %slot{k} = getelementptr i32, ptr %leaf{k}, i64 {word}"
        yield f"  %narrow{k} = load i32, ptr %slot{k}"
        yield f"  %word{k} = zext i32 %narrow{k} to i64"
        yield from _require(k, bits, needed)


def _arm_tests(needed: set[str]) -> Iterator[str]:
    for k, (entry, bits) in enumerate(_ARM_BITS.items()):
        yield f"  %word{k} = call i64 @getauxval(i64 {entry})"
        yield from _require(k, bits, needed)


def _require(k: int, bits: dict[str, int], needed: set[str]) -> Iterator[str]:
    mask = sum({1 << bit for name, bit in bits.items() if name in needed})
    yield f"  %present{k} = and i64 %word{k}, {mask}"
    yield f"  %has{k} = icmp eq i64 %present{k}, {mask}"
    yield f"  br i1 %has{k}, label %passed{k}, label %no\npassed{k}:"
