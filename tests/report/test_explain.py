"""The page of `hlocc explain`: what it says, and that a browser shows it."""

import base64
import gzip
import html
import json
import os
import re
import subprocess

import pytest
from click.testing import CliRunner
from support import ROOT, require_tools

from hlocc.cli.main import main
from hlocc.report.limits import Limits

MARKUP = "</script><b id='written'>$x"

TWO_KERNELS = f"""HloModule two
sum {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
ENTRY main {{
  x = f32[512,512] parameter(0)
  zero = f32[] constant(0)
  powers = f32[512,512] exponential(x), metadata={{source_file="{MARKUP}" source_line=5}}
  total = f32[] reduce(powers, zero), dimensions={{0,1}}, to_apply=sum
  totals = f32[512,512] broadcast(total), dimensions={{}}
  shares = f32[512,512] divide(powers, totals)
  ROOT sums = f32[512] reduce(shares, zero), dimensions={{1}}, to_apply=sum
}}"""


def unpacked(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


@pytest.fixture
def explain(tmp_path):
    def run(text, *flags):
        (tmp_path / "in.hlo").write_text(text)
        command = ["explain", str(tmp_path / "in.hlo"), "-o", str(tmp_path / "page.html"), *flags]
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        page = (tmp_path / "page.html").read_text()
        assert not re.search(r"\bsrc=|<link|url\(|@import", page)
        return unpacked(re.search('type="text/plain">([^<]*)<', page)[1])

    return run


def test_boundaries_have_reasons(explain):
    first, second = explain(TWO_KERNELS)["rows"]
    assert {array["name"]: array["why"] for stage in first["stages"] for array in stage["writes"]} == {
        "powers": "its users would compute each element more than once",
        "total": "reduce needs loops of its own",
    }
    assert all(array["from"] == 0 and "no loop in common" in array["why"] for array in second["inputs"])
    assert "plain schedule" in explain(TWO_KERNELS, "--schedule", "plain")["rows"][-1]["inputs"][0]["why"]


@pytest.mark.parametrize("flags", [(), ("--triple", "aarch64-unknown-linux-gnu")])
def test_each_kernel_has_its_own_code(explain, flags):
    content = explain(TWO_KERNELS, *flags)
    row = content["rows"][1]
    name = row["functions"][0]
    code = unpacked(content["functions"][name])
    assert "shares = f32[512,512] divide(powers, totals)" in row["hlo"]
    assert code["kernel"].startswith(f"function {name}(") and code["assembly"].startswith(f"{name}:")
    assert re.search("fdiv|divps", code["assembly"]) and code["assembly"].count("kernel.") <= 2
    assert all(code[stage].count("define ") == 1 and "fdiv" in code[stage] for stage in ("llvm", "optimized"))


@pytest.mark.parametrize("example", ["heat.hlo", "transformer_block.hlo"])
def test_live_buffers_fit_the_arena_and_never_overlap(explain, example):
    content = explain((ROOT / "examples" / example).read_text())
    assert content["arena"]
    for step in range(len(content["rows"])):
        end = 0
        for buffer in sorted(content["arena"], key=lambda buffer: buffer["offset"]):
            if buffer["first"] <= step <= buffer["last"]:
                assert buffer["offset"] >= end
                end = buffer["offset"] + buffer["bytes"]
        assert end <= content["memory"]["arena"]


def test_a_profile_adds_times(explain, monkeypatch):
    limits = Limits(1, {"f32": 1e11, "f64": 5e10}, {"memory": 1e10}, {})
    monkeypatch.setattr("hlocc.cli.explain.limits_for", lambda threads: limits)
    monkeypatch.setattr("hlocc.cli.explain._PROFILE_SECONDS", 0)
    assert [row["timing"]["calls"] for row in explain(TWO_KERNELS, "--profile")["rows"]] == [1, 1]


def test_a_browser_shows_it_and_text_stays_text(explain, tmp_path):
    require_tools("chromium")
    explain(TWO_KERNELS)
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags = [*quiet.split(), "--disable-component-update", "--disable-sync", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--user-data-dir={tmp_path / 'browser'}", "--virtual-time-budget=10000", "--dump-dom"]
    address = f"{(tmp_path / 'page.html').as_uri()}#0/fusion"
    output = subprocess.run(["chromium", *flags, address], capture_output=True, text=True, timeout=120, check=True)
    shown = output.stdout[output.stdout.index("<body") : output.stdout.index("<script")]
    assert html.escape(MARKUP, quote=False) in shown and "<b id=" not in shown
    assert "no loop in common" in shown and "exponential: powers" in shown and 'class="buffer written"' in shown
