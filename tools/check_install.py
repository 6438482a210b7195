"""Install hlocc as a user would, and run it outside the checkout: `python tools/check_install.py [PYTHON ...]`.

For each interpreter (by default python3.11, python3.12 and python3.13 from PATH), it installs a wheel of the working
tree and then the last commit by its git URL, first alone and then with the jax extra. hlocc runs with nothing on PATH
but its environment, so with no C compiler.
"""

import argparse
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INTERPRETERS = ["python3.11", "python3.12", "python3.13"]

CORE = """
import importlib.util, pathlib, sys
import hlocc, numpy as np

assert pathlib.Path(hlocc.__file__).is_relative_to(sys.prefix), hlocc.__file__
assert not importlib.util.find_spec("jax")
x = np.linspace(0, 1, 1000, dtype=np.float32)
got = hlocc.compile("main { x = f32[1000] parameter(0) y = exponential(x) }")(x)
np.testing.assert_allclose(got, np.exp(x), rtol=1e-6)
got = hlocc.compile("main { x = f64[400,400] parameter(0) y = cholesky(x), lower=true }")(4 * np.eye(400))
np.testing.assert_array_equal(got, 2 * np.eye(400))

needs = {
    "jax": lambda: hlocc.jit(abs),
    "mpi": lambda: hlocc.on_ranks("mlp.hlo"),
    "cuda": lambda: hlocc.compile("main { x = f32[1000] parameter(0) y = negate(x) }", target="cuda")(x),
}
for extra, action in needs.items():
    try:
        action()
    except hlocc.Error as error:
        assert f"pip install 'hlocc[{extra}]'" in str(error), error
    else:
        sys.exit(f"no error without the {extra} extra")
"""

PLUGIN = """
import hlocc, jax, jax.numpy as jnp, numpy as np

assert jax.devices()[0].device_kind == "hlocc"
x = np.linspace(0, 1, 1000, dtype=np.float32)
slope = jax.grad(lambda x: jnp.sin(x).sum())
for compiled in (slope, jax.jit(slope), hlocc.jit(slope)):
    np.testing.assert_allclose(compiled(x), np.cos(x), rtol=1e-6)
"""

# Each command, and words that it must print.
COMMANDS = {
    "hlocc --version": "version",
    "hlocc run mlp.hlo --check": "check passed",
    "hlocc emit mlp.hlo --stage asm": "hlocc_main",
    "hlocc build mlp.hlo -o mlp.o": "",
    "hlocc explain mlp.hlo -o mlp.html": "",
    "hlo_to_llvm_ir softmax.hlo --ptx": ".entry",
}


def run(*command: object, expected: str = "", **keywords: object) -> None:
    words = list(map(str, command))
    child = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **keywords)
    if child.returncode or expected not in child.stdout:
        sys.exit(f"{child.stdout}\nfailed: {shlex.join(words)}")


def pip(python: Path, *arguments: object) -> None:
    run(python, "-m", "pip", "--disable-pip-version-check", *arguments, cwd=python.parent)


def build_wheel(python: Path, folder: Path) -> Path:
    pip(python, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    if "hlocc/py.typed" not in names or not any(name.endswith("/LICENSE") for name in names):
        sys.exit(f"{wheel.name} lacks py.typed or the licence")
    return wheel


def use(python: Path, has_jax: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="hlocc-user-") as home:
        for example in (ROOT / "examples").glob("*.hlo"):
            shutil.copy(example, home)
        environment = {"HOME": home, "PATH": str(python.parent)}
        if has_jax:
            run(python, "-c", PLUGIN, cwd=home, env=environment | {"JAX_PLATFORMS": "hlocc"})
            return
        run(python, "-c", CORE, cwd=home, env=environment)
        for line, expected in COMMANDS.items():
            run(*line.split(), expected=expected, cwd=home, env=environment)


def check(interpreter: str) -> None:
    with tempfile.TemporaryDirectory(prefix="hlocc-install-") as folder:
        run(interpreter, "-m", "venv", folder)
        python = Path(folder, "bin/python")
        repository = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips want a host after a name
        sources = {"wheel": build_wheel(python, Path(folder)).as_uri(), "git URL": repository}
        for name, (source, url) in itertools.product(["hlocc", "hlocc[jax]"], sources.items()):
            pip(python, "install", "--no-compile", f"{name} @ {url}")
            use(python, has_jax="jax" in name)
            pip(python, "uninstall", "--yes", "hlocc")
            print(f"{interpreter}: {name} from the {source}: ok", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interpreters", nargs="*", default=INTERPRETERS, metavar="PYTHON")
    interpreters = parser.parse_args().interpreters
    if missing := [name for name in interpreters if not shutil.which(name)]:
        parser.error(f"cannot find {', '.join(missing)}; name the interpreters to use")
    os.environ.pop("PYTHONPATH", None)
    for interpreter in interpreters:
        check(interpreter)


if __name__ == "__main__":
    main()
