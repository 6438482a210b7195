"""Runs the `// RUN: hlocc ... | filecheck ...` lines of each .hlo file here, and checks the values too."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from hlocc.cli.main import main

HERE = Path(__file__).parent
FILES = sorted(HERE.rglob("*.hlo"))
RUNS = [
    pytest.param(path, line, id=f"{path.relative_to(HERE)}-{number}")
    for path in FILES
    for number, line in enumerate(re.findall(r"^// RUN: (.*)", path.read_text(), re.MULTILINE))
]


def parse(path, line):
    """The environment, hlocc's arguments and filecheck's."""
    words = [str(path) if word == "%s" else word for word in shlex.split(line)]
    start, pipe = words.index("hlocc"), words.index("|")
    return dict(word.split("=", 1) for word in words[:start]), words[start + 1 : pipe], words[pipe + 1 :]


def without(arguments, *flags):
    return [word for before, word in zip(["", *arguments], arguments, strict=False) if not {before, word} & set(flags)]


def test_every_file_has_a_run_line():
    assert {run.values[0] for run in RUNS} == set(FILES)


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_text(path, line, tmp_path):
    environment, arguments, filecheck = parse(path, line)
    result = CliRunner().invoke(main, arguments, env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (tmp_path / "output").write_text(result.stdout)
    options = parse_argv_options([*filecheck, "--input-file", str(tmp_path / "output")])
    assert Matcher.from_opts(options).run() == 0


@pytest.mark.parametrize(("path", "line"), RUNS)
def test_values(path, line):
    """With the same options, but for this machine, and without hooks, which change what the program means."""
    environment, arguments, _ = parse(path, line)
    kept = without(arguments[1:], "--stage", "--triple", "--cpu", "--features", "--pre-optimization-hook", "--dump-to")
    result = CliRunner().invoke(main, ["run", "--check", *kept], env=environment, catch_exceptions=False)
    assert "check passed" in result.stdout, result.output
