"""From options to the machine that code is written for."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm

from hlocc.errors import OptionError
from hlocc.llvm import host
from hlocc.machine import Machine
from hlocc.options import MAX_THREADS, Options, near_misses

# The optional instruction sets that LLVM may pick for ordinary code, by architecture.
_INSTRUCTION_SETS = {
    "x86_64": """sse3 ssse3 sse4.1 sse4.2 sse4a popcnt lzcnt movbe bmi bmi2 tbm avx avx2 f16c fma fma4 xop gfni avxvnni
        avxifma avxneconvert avxvnniint8 avxvnniint16 avx512f avx512vl avx512bw avx512dq avx512cd avx512vbmi avx512vbmi2
        avx512ifma avx512vnni avx512bitalg avx512vpopcntdq avx512bf16 avx512fp16 avx10.2 egpr ndd""",
    "aarch64": "lse fullfp16 dotprod i8mm bf16 sve sve2",
}
# What to take away so that nothing newer is left. LLVM takes away whatever builds on these, too.
_BEYOND_ISA = {
    "x86_64": {
        "SSE4_2": "-avx",
        "AVX": "-avx2,-fma",
        "AVX2": "-avx512f,-avxvnni",
        "AVX512": "-avx512vnni,-avx512bf16,-avx512fp16",
        "AVX512_VNNI": "-avx512bf16,-avx512fp16",
        "AVX512_BF16": "-avx512fp16",
    },
    "aarch64": {"NEON": "-sve", "SVE": "-sve2"},
}
_BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic"}

# A child must not inherit llvmlite's lock from a thread that it does not have.
_lock = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def machine_for(options: Options) -> Machine:
    threads = options.threads or min(host.usable_cores(), MAX_THREADS)
    return _machine(options.triple, options.cpu, options.features, options.max_isa, threads, options.schedule)


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return "aarch64" if name == "arm64" else name


@functools.cache
def why_host_cannot_run(machine: Machine) -> str | None:
    triple, _, features = _host()
    if _platform(machine.triple) != _platform(triple):
        return f"it was compiled for {machine.triple}, and this machine is {triple}"
    # LLVM reports on only some of a host's features, so only those that it denies count as missing.
    denied = {name[1:] for name in features.split(",") if name.startswith("-")}
    missing = sorted(_enabled(machine.features) & denied)
    return f"it was compiled for {machine.cpu} with {', '.join(missing)}, which this machine lacks" if missing else None


def _platform(triple: str) -> tuple[str, bool]:
    return architecture(triple), "linux" in triple


def _enabled(features: str) -> set[str]:
    last_sign = {name[1:]: name[0] for name in features.split(",") if name}
    return {name for name, sign in last_sign.items() if sign == "+"}


@functools.cache
def _host() -> tuple[str, str, str]:
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _machine(
    triple: str | None, cpu: str | None, changes: str, max_isa: str | None, threads: int, schedule: str
) -> Machine:
    host_triple, host_cpu, host_features = _host()
    triple = triple or host_triple
    if architecture(triple) not in _INSTRUCTION_SETS:
        raise OptionError(f"cannot compile for the triple {triple}", hint="the architectures are x86_64 and aarch64")
    is_host = cpu in (None, "native") and architecture(triple) == architecture(host_triple)
    cpu, features = (host_cpu, host_features) if is_host else (cpu or _BASELINE_CPU[architecture(triple)], "")
    changes = ",".join(filter(None, [changes, _BEYOND_ISA[architecture(triple)].get(max_isa or "")]))
    if changes or not is_host or triple != host_triple:
        features = _spell_out(triple, cpu, f"{features},{changes}".strip(","))

    has = _enabled(features)
    is_arm = architecture(triple) == "aarch64"
    caches = host.data_cache_bytes() if is_host else {}
    return Machine(
        triple=triple,
        cpu=cpu,
        features=features,
        vector_bytes=64 if "avx512f" in has else 32 if "avx" in has else 16,
        vector_registers=32 if is_arm or "avx512f" in has else 16,
        has_fma=is_arm or "fma" in has,
        has_f16_conversion=is_arm or "f16c" in has,
        has_rounding=is_arm or "sse4.1" in has,
        l1_bytes=caches.get(1, 32 * 1024),
        l2_bytes=caches.get(2, 512 * 1024),
        l3_bytes=caches.get(3, 32 << 20),
        threads=threads,
        has_bf16_dot="bf16" in has if is_arm else "avx512bf16" in has and cpu.startswith("znver"),  # Intel's is slow
        is_branch_free=schedule == "plain",
    )


@functools.cache
def _spell_out(triple: str, cpu: str, features: str) -> str:
    """Check the names, and add the instruction sets that they imply or rule out."""
    candidates = _INSTRUCTION_SETS[architecture(triple)].split()
    required = ["sse2"] if architecture(triple) == "x86_64" else ["neon"]
    child = _probe(triple, cpu, features, *required, *candidates)
    if unknown := re.search(r"'[+-]?(.*)' is not a recognized (processor|feature)", child.stderr):
        known = re.findall(r"^  (\S+) +- ", _probe(triple, "help", "").stderr, re.MULTILINE)
        raise OptionError(f"LLVM knows no {unknown[2]} {unknown[1]} for {triple}", hint=near_misses(unknown[1], known))
    present = child.stdout.split()
    if child.returncode or required[0] not in present:
        reason = child.stderr.strip().split("\n")[0] or f"hlocc needs {required[0]}"
        raise OptionError(f"cannot compile for {cpu} on {triple}: {reason}")
    implied = [f"+{name}" for name in candidates if name in present]
    ruled_out = [f"-{name}" for name in candidates if name not in present and name in _enabled(features)]
    return ",".join(filter(None, [features, *ruled_out, *implied]))


def _probe(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py")), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def create_target_machine(triple: str, cpu: str, features: str, level: int = 2) -> llvm.TargetMachine:
    """LLVM's code generator. One thread at a time may use it."""
    _initialize()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=level, reloc="pic", codemodel="small")


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
