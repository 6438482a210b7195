"""What many tests share."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="outside test files are not in ../shared")


def require_tools(*names, find=shutil.which):
    """Skip the test if one is absent. CI installs them all from .ci/packages, so there it fails."""
    if missing := [name for name in names if not find(name)]:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {', '.join(missing)}")
