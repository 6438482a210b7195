"""JAX's two ways into hlocc: the back end (`plugin.py`) and `hlocc.jit` (`jit.py`)."""
