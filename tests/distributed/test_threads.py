"""Collectives between threads of one process."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from collective_cases import CASES, SUM, UNEVEN_LOOP, assert_agree, inputs_and_expected, module_text
from support import ROOT

import hlocc
from hlocc.cli.main import main
from hlocc.passes.expand import collectives

ONES = np.ones(3, np.float32)
Target = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_size_t)


@pytest.mark.parametrize("name", CASES)
def test_results_are_the_evaluators_and_repeat(name):
    arguments, expected = inputs_and_expected(CASES[name])
    executable = hlocc.on_threads(CASES[name])
    first = executable(*arguments)
    assert_agree(tuple(first), tuple(expected))
    for _ in range(10):
        np.testing.assert_equal(executable(*arguments), first)


def test_a_device_alone_needs_no_exchange():
    alone = module_text(
        "",
        ["x = f32[4,2]"],
        [
            "r0 = f32[4,2] all-reduce(x), to_apply=maximum_f32",
            "r1 = f32[4,2] all-to-all(x), dimensions={0}",
            "r2 = f32[4,2] collective-broadcast(x)",
            "r3 = f32[4,2] reduce-scatter(x), dimensions={1}, to_apply=add_f32",
        ],
    )
    executable, x = hlocc.compile(alone), np.arange(8, dtype=np.float32).reshape(4, 2)
    np.testing.assert_equal(executable(x), (x,) * 4)
    assert "hlocc_exchange" not in executable.llvm_ir


def test_blocks_too_long_for_mpi_go_in_parts(monkeypatch):
    monkeypatch.setattr(collectives, "MAX_BLOCK_BYTES", 16)
    text = module_text(
        "replica_count=2",
        ["x = f32[2,9]"],
        ["r0 = f32[2,9] all-reduce(x), to_apply=add_f32", "r1 = f32[2,9] all-to-all(x), dimensions={0}"],
    )
    arguments, expected = inputs_and_expected(text)
    assert_agree(tuple(hlocc.on_threads(text, cache=False)(*arguments)), tuple(expected))
    assert hlocc.compile(text, cache=False).hlo.count("hlocc.deal") == 3


def test_equal_collectives_are_not_merged_nor_moved_out_of_loops():
    twice = module_text("", ["x = f32[3]"], [f"r{n} = f32[3] all-reduce(x), to_apply=add_f32" for n in range(2)])
    assert hlocc.compile(twice, replicas=2).hlo.count("hlocc.sum") == 2
    assert "hlocc.sum" not in hlocc.compile(UNEVEN_LOOP, replicas=2).hlo.partition("ENTRY")[2]


def test_devices_that_part_ways_are_told_and_can_go_on_afterwards():
    executable = hlocc.on_threads(UNEVEN_LOOP, replicas=3)
    with pytest.raises(hlocc.Error, match="never reach"):
        executable([np.int32(2)], [np.int32(5)], [np.int32(2)])
    assert [result[0].tolist() for result in executable(*[[np.int32(2000)]] * 3)] == [[2000] * 3] * 3


def test_a_failure_releases_the_others():
    executable = hlocc.on_threads(SUM, replicas=4)
    with pytest.raises(hlocc.Error, match=r"(?s)f32\[3\].*on device 2"):
        executable([ONES], [ONES], [ONES[:2]], [ONES])
    with pytest.raises(hlocc.Error, match="each of 4 devices"):
        executable([ONES])
    assert executable(*[[ONES]] * 4)[3][0].tolist() == [4, 4, 4]


ENDLESS = """
always {
  x = f32[3] parameter(0)
  me = u32[] replica-id()
  zero = u32[] constant(0)
  ROOT go = pred[] compare(me, zero), direction=EQ
}
spin {
  x = f32[3] parameter(0)
  ROOT y = f32[3] cosine(x)
}
"""


def test_ctrl_c_stops_the_device_that_loops_and_those_that_wait_for_it():
    lines = ["y = f32[3] while(x), condition=always, body=spin", "r = f32[3] all-reduce(y), to_apply=add_f32"]
    executable = hlocc.on_threads(module_text("replica_count=3", ["x = f32[3]"], lines, ENDLESS))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        executable(*[[ONES]] * 3)


def test_devices_that_wait_use_no_processor_time():
    late = iter([0.5])
    hlocc.register_custom_call("dawdle", Target(lambda *_: time.sleep(next(late, 0)) or 0))
    lines = [
        'y = f32[3] custom-call(x), custom_call_target="dawdle", output_to_operand_aliasing={{}: (0, {})}',
        "r = f32[3] all-reduce(y), to_apply=add_f32",
    ]
    executable = hlocc.on_threads(module_text("", ["x = f32[3]"], lines), replicas=16)
    before = time.process_time()
    assert executable(*[[ONES]] * 16)[0][0][0] == 16
    assert time.process_time() - before < 0.2


def test_callers_take_turns():
    executable = hlocc.on_threads(SUM, replicas=3)
    with ThreadPoolExecutor(4) as callers:
        totals = callers.map(lambda n: executable(*[[ONES * n]] * 3)[n % 3][0][0], range(100))
    assert list(totals) == list(range(0, 300, 3))


def test_too_few_threads_is_an_error_and_the_next_call_works():
    script = f"""if True:
        import resource, numpy, pytest, hlocc
        total, arguments = hlocc.on_threads({SUM!r}, replicas=200), [[numpy.ones(3, "f")]] * 200
        limits, pages = resource.getrlimit(resource.RLIMIT_AS), int(open("/proc/self/statm").read().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (100 << 20), limits[1]))
        with pytest.raises(hlocc.Error, match="will not start a thread"):
            total(*arguments)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert total(*arguments)[7][0][0] == 200
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_plain_executable_says_how_to_run_on_several_devices():
    with pytest.raises(hlocc.Error, match=r"(?s)4 devices.*on_threads"):
        hlocc.compile(SUM, replicas=4)(ONES)


def test_the_command_runs_a_module_on_threads():
    outcome = CliRunner().invoke(main, ["run", str(ROOT / "examples/step.hlo"), "--replicas", "3", "--check"])
    assert outcome.output.count("every device: ") == 3 and "check passed" in outcome.output
