"""Time `.compile()` of each workload on XLA, and on the hlocc back end with the program already in its disk cache.

python warm_cache.py
"""

import os
import statistics
import tempfile
import time

import jax
import workloads


def compile_seconds(function, arguments, platform):
    jax.clear_caches()
    lowered = jax.jit(function).lower(*jax.device_put(arguments, jax.devices(platform)[0]))
    start = time.perf_counter()
    lowered.compile()
    return time.perf_counter() - start


def main():
    jax.config.update("jax_platforms", "cpu,hlocc")
    rows = []
    for name, workload in workloads.WORKLOADS.items():
        with jax.enable_x64(name.endswith("_f64")):
            function, arguments = workload(1)
            theirs, _, ours = (compile_seconds(function, arguments, each) for each in ("cpu", "hlocc", "hlocc"))
        rows.append((theirs / ours, name, theirs, ours))
    print(f"{'':36}{'XLA ms':>10}{'hlocc ms':>10}{'ratio':>8}")
    for ratio, name, theirs, ours in sorted(rows):
        print(f"{name:36}{theirs * 1e3:10.1f}{ours * 1e3:10.1f}{ratio:8.1f}")
    print(f"geometric mean {statistics.geometric_mean(row[0] for row in rows):.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HLOCC_CACHE_DIR"] = folder
        main()
