"""Full disks, kills and Ctrl-C."""

import gc
import os
import pty
import signal
import subprocess
import sys
import termios
import threading

import numpy as np
import pytest
from extremes import chain, entry
from isolation import alone
from support import ROOT

import hlocc
from hlocc import files

ROOM = 4096
# A file cannot grow past ROOM. Python makes that an error, as a full disk does; by default, it kills in mid-write.
CRAMPED = f"""
import resource, signal, sys
from hlocc.cli.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, ({ROOM}, {ROOM}))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.Handlers[sys.argv.pop(1)])
main()
"""
HLOCC = sys.executable, "-c", "from hlocc.cli.main import main; main()"
MLP = str(ROOT / "examples/mlp.hlo")


def cramped(folder, handler, line):
    """Runs a command in `folder`, and checks that it leaves no file there that is cut short."""
    command, *flags = line.split()
    environment = os.environ | ({"HLOCC_CACHE_DIR": str(folder)} if "--cache=true" in flags else {})
    arguments = [sys.executable, "-B", "-c", CRAMPED, handler, command, MLP, *flags]
    child = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    for path in folder.iterdir():
        assert 0 < path.stat().st_size < ROOM and not path.name.startswith(".")
    return child


@pytest.mark.parametrize("line", ["build -o old.o --cache=false", "run --dump-to=.", "run --cache=true"])
def test_a_kill_in_the_middle_of_a_write(tmp_path, line):
    (tmp_path / "old.o").write_text("old")
    assert cramped(tmp_path, "SIG_DFL", line).returncode == -signal.SIGXFSZ
    assert (tmp_path / "old.o").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --dump-to=.", "error: cannot dump to .: File too large"),
        ("run -o results.npz", "error: cannot write results.npz: File too large"),
        ("emit --stage=asm --llvm-flags=-time-passes", "error: cannot write LLVM's temporary files: File too large"),
    ],
)
def test_a_full_disk_is_an_error(tmp_path, line, message):
    child = cramped(tmp_path, "SIG_IGN", line)
    assert child.returncode == 1 and child.stderr.startswith(message)


def test_a_full_disk_under_the_cache_is_no_error(tmp_path):
    assert "check passed" in cramped(tmp_path, "SIG_IGN", "run --check --cache=true").stdout


def test_a_full_disk_under_standard_output():
    with open("/dev/full", "w") as full:
        child = subprocess.run([*HLOCC, "emit", MLP], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert child.returncode and "No space left on device" in child.stderr and "Traceback" not in child.stderr


def test_files_are_whole_where_all_must_have_names(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # which fails, as on NFS
    with files.whole_file(tmp_path / "file") as file:
        file.write(b"whole")
    with pytest.raises(KeyboardInterrupt), files.whole_file(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


def endless(size, body="step"):
    """Runs while its argument's first element is not NaN. `body` may be `step` or `inner`, a loop itself."""
    x = f"x = f32[{size}] parameter(0)"
    return f"""
    test {{ {x} head = f32[1] slice(x), slice={{[0:1]}} first = f32[] reshape(head)
            goes_on = compare(first, first), direction=EQ }}
    step {{ {x} y = cosine(x) }}
    inner {{ {x} y = f32[{size}] while(x), condition=test, body=step }}
    """ + entry(x, f"y = f32[{size}] while(x), condition=test, body={body}")


def press_ctrl_c(after_seconds):
    threading.Timer(after_seconds, os.kill, [os.getpid(), signal.SIGINT]).start()


@alone
def test_ctrl_c_stops_endless_loops_and_compiles():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(300)
    for size, body in [(1, "step"), (1, "inner"), (1 << 20, "step"), (1 << 20, "inner")]:
        executable = hlocc.compile(endless(size, body))
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(0.05)
            executable(np.zeros(size, np.float32))
        assert np.isnan(executable(np.full(size, np.nan, np.float32))).all()
    text = chain(2000)
    for seconds in (0.02, 0.06, 0.1, 0.14):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(seconds)
            while True:
                hlocc.compile(text, cache=False)
    assert gc.isenabled()
    assert hlocc.compile(chain(2), cache=False)(np.ones(4, np.float32))[0] == -3


def test_a_long_command_shows_progress_on_a_terminal_and_stops_at_ctrl_c(tmp_path):
    (tmp_path / "endless.hlo").write_text(endless(1))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [*HLOCC, "run", "endless.hlo", "-o", "out.npy"]
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=terminal, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as child:
        os.close(terminal)
        shown = os.read(screen, 1000)
        child.send_signal(signal.SIGINT)
        while b"Aborted" not in shown:
            shown += os.read(screen, 1000)
    os.close(screen)
    assert b"compiling and running main [00:" in shown and b"Traceback" not in shown
    assert child.returncode == 1 and os.listdir(tmp_path) == ["endless.hlo"]
