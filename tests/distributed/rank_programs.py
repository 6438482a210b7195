"""What each MPI rank runs in the tests. The first argument names the function."""

import os
import signal
import sys
import time

import numpy as np
from collective_cases import CASES, SUM, UNEVEN_LOOP, assert_agree, inputs_and_expected
from mpi4py import MPI
from support import ROOT

import hlocc
from hlocc import hlo
from hlocc.hlo.devices import grid_of

WORLD = MPI.COMM_WORLD
ONES = np.ones(3, np.float32)


def all_is_well():
    for text in list(CASES.values())[WORLD.rank :: WORLD.size]:  # so that the others find it in the cache
        hlocc.compile(text, **grid_of(hlo.parse(hlo.read(text)))._asdict())
    WORLD.Barrier()
    for text in CASES.values():
        arguments, expected = inputs_and_expected(text)
        assert_agree(hlocc.on_ranks(text)(*arguments[WORLD.rank]), expected[WORLD.rank])
    training_matches_one_process()

    half = WORLD.Split(WORLD.rank % 2)
    assert hlocc.on_ranks(SUM, half)(ONES * WORLD.rank)[0][0] == (2, 4)[WORLD.rank % 2]

    total = hlocc.on_ranks(SUM)
    time.sleep(0.8 * (WORLD.rank == 1))  # long enough for the others to wonder
    assert total(ONES)[0][0] == 4

    refused(lambda: hlocc.on_ranks(SUM.replace("add_f32\n", "maximum_f32\n") if WORLD.rank else SUM), "different")
    refused(lambda: hlocc.on_ranks(SUM.replace("all-reduce", "all-deduce") if WORLD.rank == 2 else SUM), "all-deduce")
    refused(lambda: hlocc.on_ranks(SUM, replicas=2), "mpirun -n 2")
    refused(lambda: hlocc.on_ranks(SUM, "world"), "intracommunicator")
    print("all is well")
    MPI.Finalize()


def training_matches_one_process():
    text = (ROOT / "examples/step.hlo").read_text()
    shared, whole = hlocc.on_ranks(text), hlocc.compile(text.replace("48", str(48 * WORLD.size)))
    generator = np.random.default_rng(0)
    ours = theirs = [generator.standard_normal(dims, np.float32) / 8 for dims in ((16, 64), (64, 4))]
    x = generator.standard_normal((48 * WORLD.size, 16), np.float32)
    batch, losses = (x, np.sin(x[:, :4])), []
    for _ in range(10):
        *ours, loss = shared(*ours, *(np.split(each, WORLD.size)[WORLD.rank] for each in batch))
        *theirs, expected = whole(*theirs, *batch)
        for mine, wanted in zip((*ours, loss), (*theirs, expected), strict=True):
            np.testing.assert_allclose(mine, wanted, rtol=1e-5, atol=1e-6)
        losses.append(loss)
    assert losses[-1] < losses[0] / 2
    assert len(set(WORLD.allgather(ours[0].tobytes()))) == 1


def refused(call, words):
    try:
        call()
    except hlocc.Error as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error about {words}")


def lose_a_rank(how):
    total = hlocc.on_ranks(SUM)
    total(ONES)
    if WORLD.rank == 1:
        how()
    total(ONES)


def one_is_killed():
    lose_a_rank(lambda: os.kill(os.getpid(), signal.SIGKILL))


def one_raises():
    lose_a_rank(lambda: 1 / 0)


def one_leaves():
    lose_a_rank(sys.exit)


def they_part_ways():
    hlocc.on_ranks(UNEVEN_LOOP)(np.int32(2 + WORLD.rank))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
