"""Times the programs in examples/clients on stock JAX and with JAX_PLATFORMS=hlocc, and prints a Markdown table.

python clients.py [NAME ...]

Each runs in a fresh process with the compile caches off. The time to the first result starts after the program's
imports, so it has the start of the back end, tracing, compiling and one run. The steady state is the median later run.
"""

import argparse
import compileall
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import hlocc

EXAMPLES = {path.stem: path for path in sorted((Path(__file__).parent.parent / "examples" / "clients").glob("*.py"))}
LEAST_RUNS, LEAST_SECONDS = 3, 0.5


def measure(name: str) -> tuple[float, float]:
    from jax import block_until_ready

    prepare = runpy.run_path(str(EXAMPLES[name]))["prepare"]
    start = time.perf_counter()
    run = prepare()
    block_until_ready(run())
    first = time.perf_counter() - start
    later: list[float] = []
    while len(later) < LEAST_RUNS or sum(later) < LEAST_SECONDS:
        start = time.perf_counter()
        block_until_ready(run())
        later.append(time.perf_counter() - start)
    return first, statistics.median(later)


def measure_in_child(name: str, platform: str) -> list[float]:
    environment = os.environ | {
        "JAX_PLATFORMS": platform,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "HLOCC_FLAGS": f"{os.environ.get('HLOCC_FLAGS', '')} --cache=false",
    }
    child = subprocess.run([sys.executable, __file__, "--child", name], env=environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{name} failed with JAX_PLATFORMS={platform}:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXAMPLES))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child)))
        return
    if unknown := set(arguments.names) - set(EXAMPLES):
        parser.error(f"no example is named {', '.join(sorted(unknown))}")

    compileall.compile_dir(Path(hlocc.__file__).parent, quiet=1)  # pip does, but not for an editable install
    print("| client | first result, XLA | hlocc | ratio | steady state, XLA | hlocc | ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for name in arguments.names or EXAMPLES:
        (xla_first, xla_steady), (first, steady) = (measure_in_child(name, platform) for platform in ("cpu", "hlocc"))
        ratios.append((xla_first / first, xla_steady / steady))
        print(
            f"| `{name}` | {xla_first:.2f} s | {first:.2f} s | {ratios[-1][0]:.2f}x "
            f"| {xla_steady * 1e3:.1f} ms | {steady * 1e3:.1f} ms | {ratios[-1][1]:.2f}x |",
            flush=True,
        )
    first, steady = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| geometric mean | | | {first:.2f}x | | | {steady:.2f}x |")


if __name__ == "__main__":
    main()
