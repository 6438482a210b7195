"""Modules that use every collective, in every spelling, for threads and for MPI ranks alike."""

from hlocc import hlo
from hlocc.checking.agreement import disagreement
from hlocc.checking.arguments import random_arguments
from hlocc.hlo.devices import grid_of
from hlocc.reference import evaluate_devices


def combiner(name, dtype, body):
    return f"{name} {{\n a = {dtype}[] parameter(0)\n b = {dtype}[] parameter(1)\n {body}\n}}\n"


def combiners(opcode, *dtypes):
    return "".join(combiner(f"{opcode}_{t}", t, f"ROOT c = {t}[] {opcode}(a, b)") for t in dtypes)


SUMMED = ("f32", "f64", "bf16", "f16", "s8", "s4", "u16", "s32", "u64", "c64", "c128")
CALLEES = (
    combiners("add", *SUMMED)
    + combiners("maximum", "f32", "s32")
    + combiners("multiply", "f64", "c64")
    + combiners("or", "pred")
    # Associative, but not commutative.
    + combiner(
        "first_nonzero",
        "s32",
        "z = s32[] constant(0)\n p = pred[] compare(a, z), direction=NE\n ROOT c = s32[] select(p, a, b)",
    )
)


def module_text(header, parameters, results, callees=""):
    """`parameters` has `name = shape` lines, and `results` whole instructions. Those named r... are returned."""
    lines = [f"{line} parameter({n})" for n, line in enumerate(parameters)] + list(results)
    returned = [line.split(" = ")[0] for line in results if line.startswith("r")]
    body = "\n  ".join([*lines, f"ROOT all = tuple({', '.join(returned)})"])
    return f"HloModule case{header and ', '}{header}\n{CALLEES}{callees}\nENTRY main {{\n  {body}\n}}\n"


LOOP = """
more {
  s = (s32[], f32[200]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  total = s32[] all-reduce(i), to_apply=add_s32
  limit = s32[] constant(40)
  ROOT go = pred[] compare(total, limit), direction=LT
}
step {
  s = (s32[], f32[200]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  x = f32[200] get-tuple-element(s), index=1
  one = s32[] constant(1)
  everyone = s32[] all-reduce(one), to_apply=maximum_s32
  j = s32[] add(i, everyone)
  y = f32[200] collective-permute(x), source_target_pairs={{0,1},{1,2},{2,3},{3,0}}
  z = f32[200] subtract(y, x)
  ROOT t = (s32[], f32[200]) tuple(j, z)
}
in_pairs {
  x = f32[200] parameter(0)
  ROOT y = f32[200] all-reduce(x), replica_groups={{0,1},{2,3}}, to_apply=add_f32
}
alone {
  x = f32[200] parameter(0)
  ROOT y = f32[200] negate(x)
}
scatter {
  x = f32[8,4] parameter(0)
  ROOT y = f32[2,4] reduce-scatter(x), dimensions={0}, to_apply=add_f32
}
"""

GLOBAL = "channel_id=1, use_global_device_ids=true"
GATHER = "all-gather(x), dimensions={0}"

CASES = {
    "sums": module_text(
        "replica_count=4",
        [*(f"x{t} = {t}[3,7]" for t in SUMMED), "long = f32[40003]", "scalar = f64[]", "empty = f32[0,3]"],
        [
            *(f"r{t} = {t}[3,7] all-reduce(x{t}), to_apply=add_{t}" for t in SUMMED),
            "r1 = (f32[40003], f32[0,3]) all-reduce(long, empty), to_apply=add_f32",
            "r2 = f64[] all-reduce(scalar), replica_groups={{3,0,1},{2}}, to_apply=add_f64",
        ],
    ),
    "other combiners": module_text(
        "replica_count=4",
        ["x = f32[5]", "long = f32[5001]", "n = s32[60]", "p = pred[9]", "z = c64[3]", "d = f64[8,3]"],
        [
            "wave = f32[5001] sine(long)",
            "tenth = f32[] constant(0.1)",
            "tenths = f32[5001] broadcast(tenth), dimensions={}",
            "mixed = f32[5001] subtract(wave, tenths)",
            "nans = f32[5001] sqrt(mixed)",
            "r0 = f32[5] all-reduce(x), to_apply=maximum_f32",
            "r1 = f32[5001] all-reduce(nans), to_apply=maximum_f32",
            "r2 = s32[60] all-reduce(n), replica_groups={{2,0,3,1}}, to_apply=first_nonzero",
            "r3 = pred[9] all-reduce(p), replica_groups={{0,1},{2,3}}, to_apply=or_pred",
            "r4 = c64[3] all-reduce(z), replica_groups={{0,1,3},{2}}, to_apply=multiply_c64",
            "r5 = f64[2,3] reduce-scatter(d), dimensions={0}, to_apply=multiply_f64",
        ],
    ),
    "movement": module_text(
        "replica_count=4",
        ["x = f32[8,4]{0,1}", "y = f32[8,4]", "h = bf16[4,6]", "z = c64[4]", "q = s4[3]"],
        [
            "r0 = f32[32,4] all-gather(x), dimensions={0}",
            "r1 = (f32[8,8]{0,1}, bf16[4,12]) all-gather(x, h), dimensions={1}, replica_groups={{2,0},{1,3}}",
            "r2 = f32[8,1] reduce-scatter(x), dimensions={1}, replica_groups={{3,2,1,0}}, to_apply=add_f32",
            "r3 = bf16[1,6] reduce-scatter(h), dimensions={0}, to_apply=add_bf16",
            "r4 = f32[8,4] all-to-all(x), dimensions={1}",
            "r5 = (f32[8,4], f32[8,4]) all-to-all(x, y), replica_groups={{0,3},{2,1}}",
            "r6 = c64[4] all-to-all(z), dimensions={0}",
            "r7 = s4[3] collective-permute(q), source_target_pairs={{0,1},{1,2},{3,3}}",
            "r8 = (f32[8,4], c64[4]) collective-permute(y, z), source_target_pairs={{0,2},{2,0},{3,1}}",
            "r9 = f32[8,4] collective-broadcast(y), replica_groups={{2,0,1}}",
            "r10 = c64[1] reduce-scatter(z), dimensions={0}, to_apply=add_c64",
            "minor = f32[8,16]{0,1} all-gather(y), dimensions={1}",
            "r11 = f32[128] bitcast(minor)",
        ],
    ),
    "kinds of id": module_text(
        "replica_count=2, num_partitions=2",
        ["x = s32[2]"],
        [
            "r0 = u32[] replica-id()",
            "r1 = u32[] partition-id()",
            f"r2 = s32[4] {GATHER}, replica_groups={{{{1,0}}}}",
            f"r3 = s32[8] {GATHER}, channel_id=1, replica_groups={{{{1,0}}}}",
            f"r4 = s32[4] {GATHER}, channel_id=1, replica_groups={{{{0}},{{1}}}}",
            f"r5 = s32[4] {GATHER}, {GLOBAL}, replica_groups={{{{3,0}},{{1,2}}}}",
            f"r6 = s32[4] {GATHER}, {GLOBAL}, replica_groups=[2,2]<=[2,2]T(1,0)",
            f"r7 = s32[8] {GATHER}, {GLOBAL}, replica_groups=mesh['a'=2,'b'=2] {{'b','a'}}",
            f"r8 = s32[4] {GATHER}, {GLOBAL}, replica_groups=mesh['a'=2,'b'=2], device_ids=(3,1,2,0) {{'a'}}",
            f"r9 = s32[4] {GATHER}, {GLOBAL}, replica_groups=mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {{'a'}}",
            f"r10 = s32[4] {GATHER}, {GLOBAL}, replica_groups=mesh['a'=4] {{'a':(1)2}}",
            "r11 = s32[2] collective-permute(x), source_target_pairs={{0,1}}",
            "r12 = s32[2] collective-permute(x), channel_id=2, source_target_pairs={{0,1}}",
            "r13 = (s32[2], s32[2]) all-to-all(x, r12), channel_id=3, replica_groups={{0,1}}",
        ],
    ),
    "control flow and asynchrony": module_text(
        "replica_count=4",
        ["i = s32[]", "x = f32[200]", "m = f32[8,4]"],
        [
            "state = (s32[], f32[200]) tuple(i, x)",
            "r0 = (s32[], f32[200]) while(state), condition=more, body=step",
            "me = u32[] replica-id()",
            "two = u32[] constant(2)",
            "low = pred[] compare(me, two), direction=LT",
            "r1 = f32[200] conditional(low, x, x), true_computation=in_pairs, false_computation=alone",
            "s2 = f32[200] all-reduce-start(x), to_apply=add_f32",
            "r2 = f32[200] all-reduce-done(s2)",
            "s3 = (f32[200], f32[800]) all-gather-start(x), dimensions={0}",
            "r3 = f32[800] all-gather-done(s3)",
            "s4 = (f32[200], f32[200], u32[], u32[]) collective-permute-start(x), source_target_pairs={{1,0}}",
            "r4 = f32[200] collective-permute-done(s4)",
            "s5 = ((f32[8,4]), f32[2,4]) async-start(m), calls=scatter",
            "r5 = f32[2,4] async-done(s5)",
        ],
        LOOP,
    ),
    # Were the two products one kernel, it would have to run both before the first exchange and after the second.
    "fusion across exchanges": module_text(
        "replica_count=4",
        ["x = f32[64,600]", "y = f32[64,600]"],
        [
            "before = f32[64,600] multiply(x, x)",
            "r0 = f32[64,600] all-reduce(before), to_apply=add_f32",
            "total = f32[64,600] all-reduce(y), to_apply=add_f32",
            "r1 = f32[64,600] multiply(x, total)",
        ],
    ),
    "ragged": module_text(
        "replica_count=4",
        ["x = f32[12,2]", "y = f32[14,2]", "a = s32[4]", "n = s32[4]", "b = s32[4]"],
        ["r = f32[14,2] ragged-all-to-all(x, y, a, n, b, n), replica_groups={{0,2},{3,1}}"],
    ),
}

SUM = module_text("", ["x = f32[3]"], ["r = f32[3] all-reduce(x), to_apply=add_f32"])

# Each device makes as many trips as it is told to, around a collective of something that never changes.
UNEVEN_LOOP = module_text(
    "",
    ["trips = s32[]"],
    [
        "zero = s32[] constant(0)",
        "state = (s32[], s32[]) tuple(zero, trips)",
        "loop = (s32[], s32[]) while(state), condition=below, body=count",
        "last = s32[] get-tuple-element(loop), index=0",
        "wide = s32[3] broadcast(last), dimensions={}",
        "r = s32[3] all-reduce(wide), to_apply=maximum_s32",
    ],
    """
below {
  s = (s32[], s32[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  ROOT go = pred[] compare(i, n), direction=LT
}
count {
  s = (s32[], s32[]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] get-tuple-element(s), index=1
  one = s32[] constant(1)
  devices = s32[] all-reduce(one), to_apply=add_s32
  step = s32[] minimum(one, devices)
  j = s32[] add(i, step)
  ROOT t = (s32[], s32[]) tuple(j, n)
}
""",
)


def inputs_and_expected(text):
    """For each device, seeded arguments and the evaluator's result."""
    module = hlo.parse(hlo.read(text))
    hlo.verify(module)
    arguments = [random_arguments(module, seed) for seed in range(grid_of(module).size)]
    return arguments, evaluate_devices(module, arguments)


def assert_agree(result, expected):
    assert disagreement(result, expected) is None
