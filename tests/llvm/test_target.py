import dataclasses
import math

import pytest

from hlocc.errors import OptionError
from hlocc.llvm import host
from hlocc.llvm.target import machine_for, why_host_cannot_run
from hlocc.options import Options

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "expected"),
    [
        (X86, "x86-64", "", (16, 16, False, False, False)),
        (X86, "x86-64", "+sse4.1", (16, 16, False, False, True)),
        (X86, "sandybridge", "", (32, 16, False, False, True)),
        (X86, "x86-64-v3", "", (32, 16, True, True, True)),
        (X86, "x86-64-v4", "", (64, 32, True, True, True)),
        (X86, "x86-64-v4", "+avx512f,-avx", (16, 16, False, False, True)),
        (ARM, "generic", "", (16, 32, True, True, True)),
        (ARM, "cortex-a72", "", (16, 32, True, True, True)),
        (ARM, "neoverse-n1", "+bf16", (16, 32, True, True, True)),
    ],
)
def test_named_processors(triple, cpu, features, expected):
    m = machine_for(Options(triple=triple, cpu=cpu, features=features))
    assert (m.vector_bytes, m.vector_registers, m.has_fma, m.has_f16_conversion, m.has_rounding) == expected


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cpu": "skylak"}, "did you mean skylake"),
        ({"features": "+avx3"}, "no feature avx3"),
        ({"cpu": "i386"}, "64-bit"),
        ({"triple": "mips-linux"}, "x86_64 and aarch64"),
    ],
)
def test_bad_names_are_errors(keywords, message):
    with pytest.raises(OptionError, match=message):
        machine_for(Options(**{"triple": X86} | keywords))


def test_the_host_runs_only_what_it_has_instructions_for():
    machine = machine_for(Options())
    assert why_host_cannot_run(machine) is None
    for absent in [name[1:] for name in machine.features.split(",") if name.startswith("-")]:
        assert absent in why_host_cannot_run(dataclasses.replace(machine, features=f"{machine.features},+{absent}"))
    foreign = ARM if machine.triple == X86 else X86
    assert foreign in why_host_cannot_run(machine_for(Options(triple=foreign)))


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_container_quotas(tmp_path, membership, files, quota):
    for name, text in ({f"sys/fs/cgroup/{k}": v for k, v in files.items()} | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cpu_quota(tmp_path) == quota
