"""Loading compiled programs and running them."""

from hlocc.runtime.executable import Executable, load

__all__ = ["Executable", "load"]
