import pytest
from support import require_tools

from hlocc.llvm.tools import LLVM_MAJOR


@pytest.fixture
def opt():
    require_tools(f"opt-{LLVM_MAJOR}")
