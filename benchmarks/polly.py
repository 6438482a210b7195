"""Times an i-j-k matmul on the plain schedule, with and without Polly: `python benchmarks/polly.py [--size 1024]`."""

import argparse
import timeit

import numpy as np

import hlocc

MATMUL = """
HloModule matmul
ENTRY main {{
  a = f32[{n},{n}] parameter(0)
  b = f32[{n},{n}] parameter(1)
  ROOT c = f32[{n},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
}}"""
VARIANTS = {
    "plain, -O3": {"schedule": "plain", "opt_level": 3},
    "plain, -O3 -polly": {"llvm_flags": ["-polly"]},
    "tuned": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    n = parser.parse_args().size
    a, b = np.random.default_rng(0).standard_normal((2, n, n), dtype=np.float32)
    rows = []
    for name, options in VARIANTS.items():
        executable = hlocc.compile(MATMUL.format(n=n), threads=1, cache=False, **options)
        result = executable(a, b)
        rows.append((name, min(timeit.repeat(lambda run=executable: run(a, b), number=1, repeat=3)), result))

    _, baseline, expected = rows[0]
    print(f"{'':20}{'ms':>10}{'GFLOP/s':>10}{'speed-up':>10}  result")
    for name, seconds, result in rows:
        verdict = "identical" if np.array_equal(result, expected) else f"within {abs(result - expected).max():.1e}"
        print(f"{name:20}{seconds * 1e3:10.1f}{2e-9 * n**3 / seconds:10.1f}{baseline / seconds:9.1f}x  {verdict}")


if __name__ == "__main__":
    main()
