"""Many threads at once, and `fork`."""

import faulthandler
import gc
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from extremes import ADD, entry
from isolation import alone
from support import ROOT

import hlocc
from hlocc import hlo
from hlocc.checking.arguments import random_arguments

THREADS = 8


def row_sums(rows, columns):
    """Has a temporary, a math function and, with many rows, several tasks."""
    return ADD + entry(
        f"x = f32[{rows},{columns}] parameter(0)",
        "zero = f32[] constant(0)",
        "y = exponential(x)",
        "by_row = reduce(y, zero), dimensions={1}, to_apply=add",
        "by_column = reduce(y, zero), dimensions={0}, to_apply=add",
        f"spread = f32[{rows},{columns}] broadcast(by_column), dimensions={{1}}",
        "shares = divide(y, spread)",
        "both = tuple(by_row, shares)",
    )


def check_row_sums(executable, seed=0):
    x = np.random.default_rng(seed).random(executable.signature.parameters[0].dims, np.float32)
    y, (by_row, shares) = np.exp(x.astype(np.float64)), executable(x)
    np.testing.assert_allclose(by_row, y.sum(1), rtol=1e-5)
    np.testing.assert_allclose(shares, y / y.sum(0), rtol=1e-5)


def together(action):
    start = threading.Barrier(THREADS)

    def after_the_start(number):
        start.wait()
        return action(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(after_the_start, range(THREADS)))


def in_a_fork(action):
    if not (child := os.fork()):
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(60)  # ends a deadlock, and shows where it is
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_call_one_executable():
    module = hlo.parse(hlo.read(ROOT / "examples/transformer_block.hlo"))
    executable = hlocc.compile(module, threads=4)
    arguments = [random_arguments(module, seed) for seed in range(THREADS)]
    expected = [executable(*each).tobytes() for each in arguments]
    assert len(set(expected)) == THREADS
    got = together(lambda number: {executable(*arguments[number]).tobytes() for _ in range(10)})
    assert got == [{each} for each in expected]


@alone
def test_threads_make_a_process_s_first_compiles_at_once(tmp_path):
    """They race to import, to load the runtime, to write the same cache entries and to set LLVM's flags."""
    os.environ["HLOCC_CACHE_DIR"] = str(tmp_path)

    def compile_and_check(number):
        options = [{}, {}, {"cache": False}, {"opt_level": 1}][number % 4]
        for rows in (600, 601 + number):
            check_row_sums(hlocc.compile(row_sums(rows, 300), **options), number)

    together(compile_and_check)
    assert gc.isenabled()
    assert all(path.suffix == ".hlocc" for path in tmp_path.iterdir())


@alone
def test_fork_before_and_after_the_first_compile_and_call():
    def compile_and_call():
        check_row_sums(hlocc.compile(row_sums(700, 300), cache=False, threads=3))

    compile_later = hlocc.compile
    in_a_fork(compile_and_call)
    executable = compile_later(row_sums(600, 300), threads=3)
    in_a_fork(lambda: check_row_sums(executable))
    check_row_sums(executable)
    in_a_fork(lambda: (check_row_sums(executable), compile_and_call(), in_a_fork(lambda: check_row_sums(executable))))
    check_row_sums(executable)


@alone
def test_fork_while_other_threads_compile_and_call():
    executable, is_over = hlocc.compile(row_sums(600, 300), threads=3), threading.Event()
    check_row_sums(executable)  # NumPy imports parts of itself on first use, and a fork during an import deadlocks

    def repeat(action):
        while not is_over.is_set():
            action()

    def use():
        assert gc.isenabled()
        check_row_sums(executable)
        check_row_sums(hlocc.compile(row_sums(5, 3), cache=False))

    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(repeat, lambda: hlocc.compile(row_sums(50, 30), cache=False)),
            pool.submit(repeat, lambda: check_row_sums(executable)),
        ]
        try:
            for _ in range(6):
                in_a_fork(use)
        finally:
            is_over.set()
    assert [job.exception() for job in jobs] == [None, None]
