"""The profile: its counts, its places and its arithmetic. Times are never judged."""

import numpy as np
import pytest
from click.testing import CliRunner

from hlocc import hlo
from hlocc.cli.main import main
from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.report import limits, table
from hlocc.report.places import Places
from hlocc.report.profile import Row, profile

LIMITS = limits.Limits(2, {"f32": 1e11, "f64": 5e10}, {"L1": 4e11, "memory": 1e10}, {"L1": 1 << 16})

LOOP = """HloModule loop

FileNames
1 "model.py"
FunctionNames
1 "step"
FileLocations
1 {file_name_id=1 function_name_id=1 line=12 end_line=12 column=4 end_column=9}
StackFrames
1 {file_location_id=1 parent_frame_id=1}

test {
  state = (s32[], f32[256,256], s32[]) parameter(0)
  trip = s32[] get-tuple-element(state), index=0
  trips = s32[] get-tuple-element(state), index=2
  ROOT more = pred[] compare(trip, trips), direction=LT
}
step {
  state = (s32[], f32[256,256], s32[]) parameter(0)
  trip = s32[] get-tuple-element(state), index=0
  x = f32[256,256] get-tuple-element(state), index=1
  trips = s32[] get-tuple-element(state), index=2
  one = s32[] constant(1)
  next = s32[] add(trip, one), metadata={source_file="count.py" source_line=3}
  square = f32[256,256] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}, metadata={stack_frame_id=1}
  ROOT new = (s32[], f32[256,256], s32[]) tuple(next, square, trips)
}
ENTRY main {
  x = f32[256,256] parameter(0)
  trips = s32[] parameter(1)
  zero = s32[] constant(0)
  start = (s32[], f32[256,256], s32[]) tuple(zero, x, trips)
  end = (s32[], f32[256,256], s32[]) while(start), condition=test, body=step
  ROOT y = f32[256,256] get-tuple-element(end), index=1
}"""


def rows_of(text, *arguments):
    return profile(Compilation(hlo.read(text), Options(threads=2)), arguments, 0, LIMITS)


def test_calls_and_work_are_summed_over_trips():
    rows = rows_of(LOOP, np.eye(256, dtype=np.float32), 7)
    (product,) = (row for row in rows if "model.py:12" in row.places)
    assert "dot f32[256,256,256]" in product.description and product.tasks > 1 and product.seconds > 0
    assert (product.calls, product.operations, product.bound) == (7, 7 * 2 * 256**3, "f32")
    assert product.least_seconds == pytest.approx(product.operations / 1e11)
    assert [row.calls for row in rows if row.description.startswith("compare")] == [8]
    assert [row.seconds for row in rows] == sorted((row.seconds for row in rows), reverse=True)


def test_what_never_ran_has_no_row():
    assert not any("dot" in row.description for row in rows_of(LOOP, np.eye(256, dtype=np.float32), 0))


@pytest.mark.parametrize(("size", "level"), [(1000, "L1"), (100_000, "memory")])
def test_the_level_is_the_one_that_holds_the_data(size, level):
    (row,) = rows_of(
        f"ENTRY main {{\n x = f64[{size}] parameter(0)\n ROOT y = f64[{size}] add(x, x)\n}}", np.ones(size)
    )
    assert (row.bytes, row.operations, row.bound) == (16 * size, size, level)
    assert row.least_seconds == pytest.approx(16 * size / LIMITS.bandwidths[level])


def test_places():
    module = hlo.parse(hlo.read(LOOP))
    named = {x.name: x for computation in module.computations() for x in computation.instructions}
    places = Places(module)
    assert places.of([named["more"], named["next"], named["square"]]) == ["count.py:3", "model.py:12"]
    assert places.of([named["more"]]) == [f"{named['more'].span.source.name}:16"]


def test_the_table_joins_kernels_that_share_code():
    def row(name, seconds):
        return Row(name, "add f32[8]", ["/a/b.py:1"], 2, 1, seconds, 1_000_000, 4_000_000, 0.0005, "L2")

    lines = table.lines([row("kernel.1", 0.001), row("kernel.0", 0.0015), row("kernel.1", 0.001), row("k", 0.0005)], 1)
    assert [" ".join(line.split()) for line in lines][1:] == [
        "2.00 ms 50.0% 2 2 4.0 1.0 50% L2 kernel.1 (b.py:1) add f32[8]",
        "2.00 ms 50.0% 2 4.0 1.0 50% L2 2 more",
        "4.00 ms 100.0% 4 4.0 1.0 50% L2 all",
    ]


def test_limits_are_measured_once_and_only_rise(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(limits, "_SECONDS_EACH", 0)
    monkeypatch.setattr(limits.host, "data_cache_bytes", lambda: {3: 1 << 22})
    first = limits.limits_for(1)
    assert list(first.bandwidths) == ["L1", "L2", "L3", "memory"]
    assert all(0 < rate < 1e13 for rate in [*first.flops.values(), *first.bandwidths.values()])  # no loop vanished

    monkeypatch.setattr(limits, "_best_rate", lambda probe, share, options: 1e13 if share == 4096 else 1)
    assert limits.limits_for(1) == first
    assert limits.limits_for(1, measure_again=True) == first._replace(flops={"f32": 1e13, "f64": 1e13})


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr("hlocc.cli.bench.limits_for", lambda threads: LIMITS)
    (tmp_path / "loop.hlo").write_text(LOOP)
    np.savez(tmp_path / "in.npz", np.eye(256, dtype=np.float32), np.int32(3))
    command = ["bench", str(tmp_path / "loop.hlo"), str(tmp_path / "in.npz"), "--profile", "--seconds", "0"]
    output = CliRunner().invoke(main, command, catch_exceptions=False).output
    assert "temporaries" in output and "GFLOP/s f32 100, f64 50" in output and "(model.py:12)" in output


def test_a_disagreement_with_xla_comes_after_all_the_timings(tmp_path, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr("hlocc.cli.bench.disagreement", lambda ours, theirs: "one element differs")
    module = "HloModule m\nENTRY main {\n x = f32[4] parameter(0)\n ROOT y = f32[4] add(x, x)\n}\n"
    (tmp_path / "two.hlo").write_text(f"{module}// -----\n{module}")
    result = CliRunner().invoke(main, ["bench", str(tmp_path / "two.hlo"), "--against", "xla", "--seconds", "0"])
    assert result.exit_code == 1 and result.output.count("temporaries 0 B") == 4
    assert result.output.rindex("XLA's time over") < result.output.index("one element differs")
