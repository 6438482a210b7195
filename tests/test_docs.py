"""The manual's examples run, and its links lead somewhere."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from support import ROOT, require_tools

import hlocc
from hlocc.checking.emulation import emulated_gpu
from hlocc.cli.main import main

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
MODEL = """
ENTRY main {
  x = f32[8,16] parameter(0)
  w = f32[16,4] parameter(1)
  ROOT y = f32[8,4] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""
X, W = np.ones((8, 16), np.float32), np.ones((16, 4), np.float32)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page].read_text(), re.S | re.M)
    return [textwrap.dedent(block) for block in found]


def commands(page):
    lines = (line.removeprefix("./dev ") for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == ["hlocc"]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the examples speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (tmp_path / "model.hlo").write_text(MODEL)
    np.save("x.npy", X)
    np.save("w.npy", W)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if page != "architecture"])
def test_examples_run(page, folder):
    for words in commands(page):
        if words[0] not in ("fuzz", "sweep"):  # these go on for long, and have tests of their own
            require_tools(*["opt-22"] * ("--llvm-flags=-polly" in words), *["cc"] * (words[0] == "build"))
            result = CliRunner().invoke(main, words)
            assert result.exit_code == 0, (words, result.output)
    for block in blocks(page, "c"):
        if block.startswith("// cc "):
            require_tools("cc")
            words = shlex.split(block.splitlines()[0][3:])
            (folder / next(word for word in words if word.endswith(".c"))).write_text(block)
            subprocess.run(words, check=True)
    names = {"hlocc": hlocc, "jax": jax, "jnp": jnp, "np": np, "text": MODEL, "x": X, "w": W}
    with emulated_gpu() if page == "gpu" else contextlib.nullcontext():
        for block in blocks(page, "python"):
            exec(block, names)
        names.clear()


def test_the_walks_through_adding_an_op_and_a_pass(tmp_path):
    shutil.copytree(ROOT / "src" / "hlocc", tmp_path / "hlocc")
    row, *additions = blocks("architecture", "python")
    table = tmp_path / "hlocc" / "hlo" / "opcodes.py"
    table.write_text(table.read_text().replace("\n_elementwise(", f"\n{row}_elementwise(", 1))
    for name, block in zip(
        ("reference/elementwise", "kernel/elementwise", "passes/arithmetic"), additions, strict=True
    ):
        with (tmp_path / "hlocc" / f"{name}.py").open("a") as file:
            file.write(block)
    script = """
        import hlocc, numpy as np
        text = "ENTRY e { x = f32[3] parameter(0) a = f32[3] negate(x) b = f32[3] abs(a) ROOT c = f32[3] exp2(b) }"
        x, exe = np.float32([-3, 0, 5]), hlocc.compile(text, cache=False)
        assert exe(x).tolist() == hlocc.evaluate(text, x).tolist() == [8, 1, 32]
        assert "negate" not in exe.hlo
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
