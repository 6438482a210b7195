"""What alias scopes buy on the plain schedule, on and off: `python benchmarks/alias_metadata.py`."""

import time
import timeit

import hlocc
from hlocc import hlo
from hlocc.checking.agreement import EXACT, disagreement
from hlocc.checking.arguments import random_arguments
from hlocc.reference import leaves


def module(*lines: str) -> str:
    return "\n".join(["ENTRY main {", *lines, "}"])


def add(size: int) -> str:
    shape = f"f32[{size}]"
    return module(f"x = {shape} parameter(0)", f"y = {shape} parameter(1)", f"ROOT sum = {shape} add(x, y)")


def add_bias(rows: int, columns: int) -> str:
    shape = f"f32[{rows},{columns}]"
    return module(
        f"x = {shape} parameter(0)",
        f"bias = f32[{columns}] parameter(1)",
        f"biases = {shape} broadcast(bias), dimensions={{1}}",
        f"ROOT sum = {shape} add(x, biases)",
    )


def matmul(rows: int, inner: int, columns: int) -> str:
    return module(
        f"a = f32[{rows},{inner}] parameter(0)",
        f"b = f32[{inner},{columns}] parameter(1)",
        f"ROOT c = f32[{rows},{columns}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
    )


def running_sums(arrays: int, size: int) -> str:
    """One loop with many inputs and as many outputs."""
    shape = f"f32[{size}]"
    return module(
        *(f"x{k} = {shape} parameter({k})" for k in range(arrays)),
        f"sum0 = {shape} negate(x0)",
        *(f"sum{k} = {shape} add(sum{k - 1}, x{k})" for k in range(1, arrays)),
        f"ROOT all = ({', '.join([shape] * arrays)}) tuple({', '.join(f'sum{k}' for k in range(arrays))})",
    )


def look_up(entries: int, size: int) -> str:
    return module(
        f"table = f32[{entries}] parameter(0)",
        f"at = s32[{size}] parameter(1)",
        f"picked = f32[{size}] gather(table, at), offset_dims={{}}, collapsed_slice_dims={{0}}, start_index_map={{0}},"
        " index_vector_dim=1, slice_sizes={1}",
        f"ROOT bent = f32[{size}] tanh(picked)",
    )


PROGRAMS = {
    "add, 16384": add(16384),
    "bias, 2048x8": add_bias(2048, 8),
    "matmul, 4096x4x4": matmul(4096, 4, 4),
    "12 running sums, 2000": running_sums(12, 2000),
    "tanh of a gather, 16384": look_up(1000, 16384),
}


def measure(text: str, alias_scopes: bool) -> tuple[float, float, object]:
    """The fastest call and the compile, in seconds, and the result."""
    arguments = random_arguments(hlo.parse(hlo.read(text)), 0)
    start = time.perf_counter()
    executable = hlocc.compile(text, schedule="plain", opt_level=3, alias_scopes=alias_scopes, cache=False)
    compiling = time.perf_counter() - start
    running = min(timeit.repeat(lambda: executable(*arguments), number=10, repeat=200)) / 10
    return running, compiling, executable(*arguments)


def main() -> None:
    measure(add(8), True)  # loads LLVM and the runtime
    print(f"{'':26}{'on, µs':>9}{'off, µs':>9}{'gain':>8}{'compile on, ms':>17}{'off, ms':>9}")
    for name, text in PROGRAMS.items():
        (on, compiling_on, result), (off, compiling_off, expected) = measure(text, True), measure(text, False)
        if difference := disagreement(result, expected, [EXACT] * len(leaves(expected))):
            raise SystemExit(f"{name}: {difference}")
        times = f"{on * 1e6:9.1f}{off * 1e6:9.1f}{off / on:7.1f}x{compiling_on * 1e3:17.0f}{compiling_off * 1e3:9.0f}"
        print(f"{name:26}{times}")


if __name__ == "__main__":
    main()
