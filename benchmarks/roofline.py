"""Measure this machine's limits, and give each workload's share of its limit, the furthest from it first.

    python roofline.py ['loops/*'] [--suite workloads|families] [--scale N] [--kernels N]

A kernel's limit is the longer of two times: its arithmetic at the peak of multiply-adds, and its bytes at the
bandwidth of the level that holds them. A workload's limit is the sum of its kernels'.
"""

import argparse
import fnmatch
import importlib
from typing import Any

import jax
import numpy as np

from hlocc import hlo
from hlocc.compiler import Compilation
from hlocc.llvm.target import machine_for
from hlocc.options import Options
from hlocc.report import table
from hlocc.report.limits import Limits, limits_for
from hlocc.report.profile import Row, profile

SECONDS_EACH = 0.3


def kernels_of(case: Any, options: Options, limits: Limits) -> list[Row]:
    function, arguments = case[:2]
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    source = hlo.read(lowered.compiler_ir("hlo").as_hlo_module().to_string())
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(arguments)]
    return profile(Compilation(source, options), leaves, SECONDS_EACH, limits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--suite", default="workloads", help="a module with WORKLOADS or CASES")
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="also list each one's N slowest kernels")
    flags = parser.parse_args()

    options = Options.resolve("cpu", {})
    limits = limits_for(machine_for(options).threads, measure_again=True)
    print(limits, flush=True)
    suite = importlib.import_module(flags.suite)
    makers = getattr(suite, "CASES", None) or {k: lambda w=w: w(flags.scale) for k, w in suite.WORKLOADS.items()}
    totals = []
    for name in fnmatch.filter(makers, flags.pattern):
        jax.config.update("jax_enable_x64", name.endswith("_f64"))
        rows = kernels_of(makers[name](), options, limits)
        totals.append(table.total(rows, name))
        if flags.kernels:
            print(f"\n{name}", *table.lines(rows, flags.kernels), sep="\n", flush=True)

    print(f"\n{'':40}{'time':>10}{'limit':>11}{table.RATES_HEADING}")
    for row in sorted(totals, key=lambda row: row.least_seconds / row.seconds if row.seconds else 1):
        times = f"{table.duration(row.seconds):>10}{table.duration(row.least_seconds):>11}"
        print(f"{row.name:40}{times}{table.rates(row)}")


if __name__ == "__main__":
    main()
