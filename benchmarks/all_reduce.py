"""The time of an all-reduce in a compiled program, beside that of MPI_Allreduce called from mpi4py.

mpirun -n 2 python all_reduce.py
"""

import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import hlocc

WORLD = MPI.COMM_WORLD
SIZES = (1, 1 << 8, 1 << 12, 1 << 16, 1 << 20, 1 << 23)  # floats
ROUNDS = 11
ROUND_SECONDS = 0.01

PROGRAM = """
HloModule all_reduce
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[SIZE] parameter(0)
  ROOT y = f32[SIZE] all-reduce(x), to_apply=sum
}
"""


def seconds(calls: int, function: Callable[..., object], *arguments: object) -> float:
    """For one call, on the slowest rank."""
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return WORLD.allreduce((time.perf_counter() - start) / calls, MPI.MAX)


def compare(size: int) -> tuple[float, float]:
    """Medians of rounds that take turns. hlocc makes a new result each time; bare MPI is handed the same one."""
    x = np.random.default_rng(WORLD.rank).standard_normal(size, np.float32)
    y = np.empty_like(x)
    executable = hlocc.on_ranks(PROGRAM.replace("SIZE", str(size)))
    WORLD.Allreduce(x, y)
    np.testing.assert_array_equal(executable(x), y)
    calls = max(1, int(ROUND_SECONDS / seconds(5, WORLD.Allreduce, x, y)))
    rounds = [(seconds(calls, executable, x), seconds(calls, WORLD.Allreduce, x, y)) for _ in range(ROUNDS)]
    return tuple(np.median(rounds, axis=0))


def main() -> None:
    rows = [(size, *compare(size)) for size in SIZES]
    if WORLD.rank == 0:
        name, version = MPI.get_vendor()
        print(f"{name} {'.'.join(map(str, version))}, {WORLD.size} ranks")
        print(f"{'bytes':>12}{'hlocc, us':>12}{'MPI, us':>12}{'ratio':>8}")
        for size, ours, bare in rows:
            print(f"{4 * size:12,}{ours * 1e6:12.1f}{bare * 1e6:12.1f}{ours / bare:8.2f}")


if __name__ == "__main__":
    main()
