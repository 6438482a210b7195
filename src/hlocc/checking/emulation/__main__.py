"""`python -m hlocc.checking.emulation SCRIPT [ARGUMENT ...]` runs a script with an emulated GPU."""

import runpy
import sys

from hlocc.checking.emulation import emulated_gpu

if len(sys.argv) < 2:
    sys.exit(__doc__)
del sys.argv[0]
with emulated_gpu():
    runpy.run_path(sys.argv[0], run_name="__main__")
