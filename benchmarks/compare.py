"""Time hlocc beside XLA on the same programs, in one process, and check that their results agree.

    python compare.py ['loops/*'] [--suite workloads|reports] [--through hlo|jit|jax]

Ratios are XLA's time over hlocc's, so above 1 is a win. Compile time runs from the lowered program to
the end of the first call, less one steady call, with caches off. A call includes allocating its results.
In a geometric mean no ratio counts for more than 20, so that one huge win cannot hide the rest.
"""

import argparse
import fnmatch
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import workloads

import hlocc

Call = Callable[[], Any]
Build = Callable[[], Call]

TOLERANCE = 1e-3
# A near-tie in a pooling window may fall either way, which moves a whole filter's gradient.
LOOSE = {"models/cnn_grad": 3e-2}
MAX_RATIO = 20.0


@dataclass
class Row:
    name: str
    wrong: str | None = None
    xla_run: float = 0.0
    run: float = 0.0
    xla_compile: float = 0.0
    compile: float = 0.0


def through_jax(fn: Any, args: Any, platform: str = "cpu") -> Build:
    device = jax.devices(platform)[0]
    placed = jax.device_put(args, device)
    with jax.default_device(device):
        lowered = jax.jit(lambda *a: fn(*a), keep_unused=True).lower(*placed)

    def build() -> Call:
        executable = lowered.compile()
        return lambda: executable(*placed)

    return build


def through_hlocc(fn: Any, args: Any, through: str) -> Build:
    if through == "jax":
        return through_jax(fn, args, "hlocc")
    lowered = jax.jit(fn, keep_unused=True).lower(*args)
    text = lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True)
    leaves = jax.tree.leaves(args)

    def build() -> Call:
        if through == "jit":  # its compile time includes tracing
            jitted = hlocc.jit(fn, cache=False)
            return lambda: jitted(*args)
        executable = hlocc.compile(text, cache=False)
        return lambda: executable(*leaves)

    return build


def first_call(build: Build) -> tuple[Call, list[np.ndarray], float]:
    start = time.perf_counter()
    call = build()
    result = jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    return call, [np.asarray(leaf).copy() for leaf in jax.tree.leaves(result)], seconds


def seconds_per_call(call: Call) -> float:
    """Median over 0.15 s."""
    time.sleep(0.03)  # the other side's spinning workers go to sleep
    samples: list[float] = []
    while sum(samples) < 0.15:
        start = time.perf_counter()
        result = call()  # the last result lives through the call, as it does in a loop of steps
        jax.block_until_ready(result)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def disagreement(got: list[np.ndarray], want: list[np.ndarray], tolerance: float) -> str | None:
    if [(g.shape, g.dtype) for g in got] != [(w.shape, w.dtype) for w in want]:
        return "shapes or dtypes differ"
    for k, (g, w) in enumerate(zip(got, want, strict=True)):
        if w.dtype.kind in "biu":
            bad = np.count_nonzero(g != w) > w.size // 10_000  # an argmin's near-tie
        else:
            rtol = tolerance * 1e-4 if w.dtype == np.float64 else tolerance
            size = np.sqrt(np.mean(np.abs(np.nan_to_num(w, posinf=0, neginf=0).astype(np.complex128)) ** 2))
            bad = not np.allclose(g, w, rtol=rtol, atol=rtol * size, equal_nan=True)
        if bad:
            return f"output {k} differs from XLA's"
    return None


def race(name: str, xla: Build, ours: Build) -> Row:
    xla_call, want, xla_first = first_call(xla)
    call, got, first = first_call(ours)
    rounds = [(seconds_per_call(xla_call), seconds_per_call(call)) for _ in range(3)]
    xla_run, run = map(min, zip(*rounds, strict=True))
    wrong = disagreement(got, want, LOOSE.get(name, TOLERANCE))
    return Row(name, wrong, xla_run, run, max(xla_first - xla_run, 1e-4), max(first - run, 1e-4))


def check(name: str, case: Any, ours: Build) -> Row:
    got, want = first_call(ours)[1], jax.tree.leaves(case.expected)
    right = len(got) == len(want) and all(
        g.shape == np.shape(w) and np.allclose(g, w, case.rtol, case.atol, equal_nan=True)
        for g, w in zip(got, want, strict=True)
    )
    return Row(name, None if right else "differs from the expected value")


def measure(options: argparse.Namespace) -> Iterator[Row]:
    suite = importlib.import_module(options.suite)
    makers = getattr(suite, "CASES", None) or {k: lambda w=w: w(options.scale) for k, w in suite.WORKLOADS.items()}
    warm_up = (lambda x: x + 1, (np.ones(8, np.float32),))
    first_call(through_jax(*warm_up))
    first_call(through_hlocc(*warm_up, options.through))
    for name in fnmatch.filter(makers, options.pattern):
        jax.config.update("jax_enable_x64", name.endswith("_f64"))
        workloads.rng = np.random.default_rng(options.seed)
        case = makers[name]()
        try:
            ours = through_hlocc(case[0], case[1], options.through)
            if name.startswith("result/"):
                yield check(name, case, ours)
            else:
                yield race(name, through_jax(case[0], case[1]), ours)
        except Exception as error:
            yield Row(name, f"{type(error).__name__}: {error}".splitlines()[0][:120])


def summary(rows: list[Row]) -> str:
    timed = [row for row in rows if row.run and not row.wrong]
    text = f"{sum(not row.wrong for row in rows)}/{len(rows)} right"
    if timed:
        run = [min(row.xla_run / row.run, MAX_RATIO) for row in timed]
        build = statistics.geometric_mean(min(row.xla_compile / row.compile, MAX_RATIO) for row in timed)
        text += f", run {statistics.geometric_mean(run):.2f}x (worst {min(run):.2f}x), compile {build:.2f}x"
    return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--suite", default="workloads", help="a module with WORKLOADS or CASES")
    parser.add_argument("--through", choices=["hlo", "jit", "jax"], default="hlo")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()
    if options.through == "jax":
        os.environ["HLOCC_FLAGS"] = os.environ.get("HLOCC_FLAGS", "") + " --cache=false"
        jax.config.update("jax_platforms", "cpu,hlocc")

    rows = []
    print(f"{'ms':40}{'XLA run':>10}{'hlocc':>10}{'ratio':>8}{'XLA compile':>14}{'hlocc':>8}{'ratio':>8}")
    for row in measure(options):
        rows.append(row)
        line = f"{row.name:40}"
        if row.run:
            line += f"{row.xla_run * 1e3:10.3f}{row.run * 1e3:10.3f}{row.xla_run / row.run:8.2f}"
            line += f"{row.xla_compile * 1e3:14.0f}{row.compile * 1e3:8.0f}{row.xla_compile / row.compile:8.2f}"
        print(line + (f"  WRONG: {row.wrong}" if row.wrong else ""), flush=True)
    if options.json:
        options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    for group in dict.fromkeys(row.name.split("/")[0] for row in rows):
        print(f"{group}: {summary([row for row in rows if row.name.startswith(group + '/')])}")
    print(f"all: {summary(rows)}")
    return int(not rows or any(row.wrong for row in rows))


if __name__ == "__main__":
    sys.exit(main())
