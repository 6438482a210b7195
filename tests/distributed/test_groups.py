"""Which devices take part in a collective, and what is said when that makes no sense."""

import re

import numpy as np
import pytest
from collective_cases import SUM, UNEVEN_LOOP, module_text
from support import SHARED, needs_shared

import hlocc
from hlocc import hlo
from hlocc.hlo.devices import grid_of, with_grid
from hlocc.hlo.digest import digest_of
from hlocc.hlo.replica_groups import read_groups
from hlocc.reference import evaluate_devices


def parsed(text):
    return hlo.parse(hlo.read(text))


def with_op(line, header=""):
    return module_text(header, ["x = f32[4]"], [f"r = {line}"])


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", []),
        ("{ {2, 0}, {1} }", [[2, 0], [1]]),
        ("[2,3]<=[6]", [[0, 1, 2], [3, 4, 5]]),
        ("[3,2]<=[2,3]T(1,0)", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['x'=2,'y z'=3] {'y z'}", [[0, 1, 2], [3, 4, 5]]),
        ("mesh['x'=2,'u'=1,'y'=2] {'y','u','x'}", [[0, 2, 1, 3]]),
        ("mesh['x'=8] {'x':(2)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['x'=2,'y'=2], device_ids=(3,1,2,0) {'x'}", [[3, 2], [1, 0]]),
    ],
)
def test_spellings(text, groups):
    assert list(map(list, read_groups(text))) == groups
    module = parsed(with_op(f"f32[4] all-reduce(x), replica_groups={text}, to_apply=add_f32"))
    assert digest_of(parsed(hlo.to_text(module))) == digest_of(module)


@pytest.mark.parametrize(
    ("header", "attributes", "grid"),
    [
        ("", "replica_groups={}", (1, 1)),
        ("", "replica_groups={{0,2},{1}}", (3, 1)),
        ("", "replica_groups=[2,4]<=[8], channel_id=1, use_global_device_ids=true", (1, 8)),
        ("replica_count=2", "replica_groups=[2,4]<=[8], channel_id=1, use_global_device_ids=true", (2, 4)),
        ("num_partitions=3", "replica_groups={{0,1}}, channel_id=1", (2, 3)),
    ],
)
def test_a_silent_header_leaves_the_grid_to_the_groups(header, attributes, grid):
    assert grid_of(parsed(with_op(f"f32[4] all-reduce(x), {attributes}, to_apply=add_f32", header))) == grid


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f32[4] all-reduce(x), replica_groups={{0,1,2,7}}, to_apply=add_f32", "names replica 7"),
        ("f32[4] all-reduce(x), replica_groups={{0,1},{1,2,3}}, to_apply=add_f32", "replica 1 twice"),
        ("f32[4] all-reduce(x), replica_groups={{0,1}}, to_apply=add_f32", "replica 2 is in no group"),
        ("f32[4] all-reduce(x), use_global_device_ids=true, to_apply=add_f32", "needs a channel_id"),
        ("f32[8] all-gather(x), dimensions={0}", "a group of 4"),
        ("f32[2] reduce-scatter(x), dimensions={0}, to_apply=add_f32", "a group of 4"),
        ("f32[4] all-to-all(x), dimensions={0}, replica_groups={{0,1,2},{3}}", "a group of 3"),
        ("(f32[4], f32[4]) all-to-all(x, x)", "a group of 4"),
        ("f32[4] collective-permute(x), source_target_pairs={{0,1},{2,1}}", "replica 1 twice"),
        ("f32[4] collective-permute(x), channel_id=1, source_target_pairs={{0,1}}", "names partition 1"),
        *(
            (f"f32[4] collective-broadcast(x), replica_groups={groups}", "cannot read the replica_groups")
            for groups in (
                "{0,1}",
                "[2,2]<=[5]",
                "[2,2]<=[2,2]T(1,1)",
                "[1,99999999999]<=[99999999999]",
                "mesh['x'=4] {'y'}",
                "mesh['x'=4] {'x','x'}",
                "mesh['x'=4] {'x':(3)2}",
                "mesh['x'=4], device_ids=(0,1) {'x'}",
            )
        ),
    ],
)
def test_a_collective_that_makes_no_sense_is_an_error_at_its_place(line, message):
    text = with_op(line, "replica_count=4, num_partitions=1")
    with pytest.raises(hlocc.Error, match=re.escape(message)) as caught:
        hlocc.compile(text)
    assert line in text.splitlines()[caught.value.at.line - 1]


@pytest.mark.parametrize("header", ["replica_count=0", "num_partitions=many", "replica_count=300, num_partitions=300"])
def test_a_header_that_makes_no_sense_is_an_error(header):
    with pytest.raises(hlocc.Error, match="case"):
        hlocc.compile(with_op("u32[] replica-id()", header))


def test_the_digest_ignores_names_and_places_but_not_meaning():
    renamed = SUM.replace("add_f32", "plus").replace("ROOT all", "// a remark\n ROOT every")
    assert digest_of(parsed(renamed)) == digest_of(parsed(SUM))
    assert digest_of(parsed(UNEVEN_LOOP.replace("constant(1)", "constant(2)"))) != digest_of(parsed(UNEVEN_LOOP))


def test_the_evaluator_says_when_devices_cannot_meet():
    with pytest.raises(hlocc.Error, match="never gets here"):
        evaluate_devices(with_grid(parsed(UNEVEN_LOOP), 2, 1), [[np.int32(1)], [np.int32(2)]])
    with pytest.raises(hlocc.Error, match="is for 2 devices"):
        hlocc.evaluate(with_op("f32[4] collective-broadcast(x), replica_groups={{0,1}}"), np.ones(4, np.float32))


@needs_shared
@pytest.mark.parametrize(("name", "devices"), [("dump_llama31_70b_fp8", 128), ("dump_llama3_8b_offloading", 8)])
def test_large_sharded_models_are_refused_only_for_their_gpu_libraries(name, devices):
    module = parsed(SHARED / "hlo" / f"{name}.hlo")
    assert grid_of(module).size == devices
    with pytest.raises(hlocc.Error, match=r"te_fused_attn.*GPU library"):
        hlocc.compile(module, cache=False)
