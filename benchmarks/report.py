"""Time every suite beside XLA, and rewrite the chart and the figures in docs/performance.md.

python report.py
"""

import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import jax
import workloads
from compare import MAX_RATIO

from hlocc import compiler, hlo
from hlocc.llvm.target import machine_for
from hlocc.memory import arena
from hlocc.memory.assignment import Home
from hlocc.options import Options

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
RUNS = [
    "",
    "--scale 10",
    "--through jit",
    "--through jax",
    "--suite reports '[sc]*'",
    "--suite families",
]


def measure(flags):
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        command = [sys.executable, HERE / "compare.py", *flags.replace("'", "").split(), "--json", file.name]
        subprocess.run(command, check=True)
        return json.loads(Path(file.name).read_text())


def temporaries(name):
    """Bytes for XLA and for hlocc, the latter without packed operands and each task's partial sums."""
    with jax.enable_x64(name.endswith("_f64")):
        function, arguments = workloads.WORKLOADS[name](1)
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
        text = lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)
        theirs = lowered.compile().memory_analysis().temp_size_in_bytes
    frames = compiler.listings(hlo.read(text), Options.resolve("cpu", {})).buffers.frames.values()
    buffers = {buffer.final() for frame in frames for buffer in frame.buffers.values()}
    kept = [buffer for buffer in buffers if buffer.home is Home.ARENA and not buffer.shape.layout]
    return theirs, arena.pack([arena.Lifetime(buffer.first, buffer.last, buffer.bytes) for buffer in kept])[1]


def ratios(rows, what):
    return [row[f"xla_{what}"] / row[what] for row in rows]


def mean(values):
    return statistics.geometric_mean(min(value, MAX_RATIO) for value in values)


def figures(runs):
    machine = machine_for(Options.resolve("cpu", {}))
    versions = ", ".join(f"{name} {version(name)}" for name in ("jaxlib", "llvmlite", "numpy"))
    yield f"{machine.threads} cores of `{machine.cpu}`, {8 * machine.vector_bytes}-bit vectors; {versions}.\n"
    yield "![XLA's time over hlocc's, to run and to compile each workload](performance.svg)\n"
    yield "| Workload | XLA ms | hlocc ms | Ratio | XLA compile ms | hlocc | Ratio | XLA temporaries kB | hlocc |"
    yield "|---" + "|--:" * 8 + "|"
    for row, run, build in zip(runs[""], ratios(runs[""], "run"), ratios(runs[""], "compile"), strict=True):
        run, build = (f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}" for ratio in (run, build))
        times = [
            f"{row[key] * 1e3:.{digits}f}"
            for key, digits in (("xla_run", 3), ("run", 3), ("xla_compile", 0), ("compile", 0))
        ]
        memory = [f"{size / 1000:,.0f}" for size in temporaries(row["name"])]
        yield f"| {' | '.join([row['name'], *times[:2], run, *times[2:], build, *memory])} |"
    yield "\n| Command | Programs | Run | Worst | Compile | Worst |\n|---|--:|--:|---|--:|---|"
    for flags, rows in runs.items():
        cells = []
        for values in (ratios(rows, "run"), ratios(rows, "compile")):
            cells += [
                f"{mean(values):.2f}",
                f"{min(values):.2f} {rows[values.index(min(values))]['name'].split('/')[1]}",
            ]
        yield f"| `{f'compare.py {flags}'.strip()}` | {len(rows)} | {' | '.join(cells)} |"


def chart(rows):
    """Bars from 1 on a logarithmic scale, so that a loss points the other way."""
    rows = sorted(rows, key=lambda row: row["run"] / row["xla_run"])
    height, unit = 18 * len(rows) + 60, 42
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" style="font: 12px sans-serif">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    for k, row in enumerate(rows):
        yield f'<text x="160" y="{53 + 18 * k}" text-anchor="end">{row["name"].split("/")[1]}</text>'
    for what, one, ticks in (("run", 210, (1, 2, 4, 8, 16, 32)), ("compile", 660, (0.25, 0.5, 1, 2, 4, 8))):
        yield f'<text x="{one}" y="18" font-weight="bold">To {what}: XLA / hlocc</text>'
        for tick in ticks:
            x = one + unit * math.log2(tick)
            yield f'<path d="M{x} 38V{height - 14}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
            yield f'<text x="{x}" y="33" text-anchor="middle" fill="#555">{tick}</text>'
        for k, ratio in enumerate(ratios(rows, what)):
            end, y = one + unit * math.log2(ratio), 42 + 18 * k
            colour = "#2b6cb0" if ratio >= 1 else "#c53030"
            yield f'<path d="M{one} {y + 7}H{end:.1f}" stroke-width="13" stroke="{colour}"/>'
            yield f'<text x="{max(end, one) + 4:.1f}" y="{y + 11}">{ratio:.2f}</text>'
    yield "</svg>"


def main():
    runs = {flags: measure(flags) for flags in RUNS}
    PAGE.with_suffix(".svg").write_text("\n".join(chart(runs[""])) + "\n")
    section = "\n".join(["<!-- measured -->", *figures(runs), "<!-- end -->"])
    PAGE.write_text(re.sub(r"<!-- measured -->.*<!-- end -->", lambda _: section, PAGE.read_text(), flags=re.S))


if __name__ == "__main__":
    main()
