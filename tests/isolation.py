"""For tests that fork, take signals, measure memory or lower resource limits, and so need a process of their own."""

import functools
import os
import pickle
import resource
import subprocess
import sys
from pathlib import Path

_RUN = """
import importlib, pickle, sys
module, name, fixtures = pickle.load(sys.stdin.buffer)
getattr(importlib.import_module(module), name).__wrapped__(**fixtures)
"""
_PAGE = resource.getpagesize()


def alone(test):
    """Run a test in a new interpreter. Its fixtures must pickle."""
    file = Path(test.__code__.co_filename)

    @functools.wraps(test)
    def in_a_child(**fixtures):
        child = subprocess.run(
            [sys.executable, "-X", "faulthandler", "-c", _RUN],
            input=pickle.dumps((file.stem, test.__name__, fixtures)),
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(file.parent), str(Path(__file__).parent)])},
            timeout=3600,
            check=False,
        )
        assert child.returncode == 0

    return in_a_child


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * _PAGE


def cap(more_bytes, more_seconds=60):
    """From now on, allocations fail beyond so much more address space, and so much more work kills the process."""
    mapped, used = int(Path("/proc/self/statm").read_text().split()[0]) * _PAGE, int(sum(os.times()[:2])) + 1
    for kind, limit in {resource.RLIMIT_AS: mapped + more_bytes, resource.RLIMIT_CPU: used + more_seconds}.items():
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
