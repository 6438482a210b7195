"""What hlocc does not run, and why."""

from __future__ import annotations

from typing import NamedTuple

from hlocc import natives
from hlocc.errors import UnsupportedError
from hlocc.hlo.graph import Instruction
from hlocc.passes.expand.registry import EXPANSIONS


class Refusal(NamedTuple):
    what: str
    why: str

    def error(self, instruction: Instruction) -> UnsupportedError:
        target = instruction.attributes.get("custom_call_target")
        op = f'{instruction.opcode} to "{target}"' if target else instruction.opcode
        return UnsupportedError(f"{op} is not supported here: {self.why}", at=instruction.span)


TRANSFER_OPCODES = ("infeed", "outfeed", "send", "send-done", "recv", "recv-done")
GPU_LIBRARY_PREFIXES = ("__cublas", "__cudnn", "__cusolver", "__cub", "__gpu$", "__triton", "cusolver_", "te_")

TRANSFER = Refusal(", ".join(TRANSFER_OPCODES), "a program's only inputs and outputs are its parameters and results")
UNPARTITIONED = Refusal(
    "the calls that mark a shard_map's body, in a module that has not been partitioned",
    "the module has not been partitioned; run it through the JAX back end, or dump it after spmd-partitioning",
)
GPU_LIBRARY = Refusal(
    f"custom-call to {', '.join(prefix + '*' for prefix in GPU_LIBRARY_PREFIXES)}",
    "it calls a GPU library through XLA's own runtime",
)
NON_SCALAR_COMBINER = Refusal(
    "loops, arrays and custom calls inside a reducer, comparator or selector",
    "a reducer, comparator or selector must be straight-line code on scalars",
)
RANDOM_COMBINER = Refusal(
    "rng inside a map, scan, reducer or comparator", "only calls, loops and conditionals pass on the random state"
)
COMPLEX_OPERAND = Refusal("select-and-scatter on complex numbers", "it has no form for complex operands")
DYNAMIC_OPERAND = Refusal(
    "a dynamic dimension that fft, cholesky, triangular-solve or select-and-scatter works along, or any in scan, "
    "batch-norm, ragged-dot, bitcast, collectives and asynchronous ops",
    "the size of that dimension must be known when it is compiled",
)

REFUSALS = (
    TRANSFER,
    UNPARTITIONED,
    GPU_LIBRARY,
    NON_SCALAR_COMBINER,
    RANDOM_COMBINER,
    COMPLEX_OPERAND,
    DYNAMIC_OPERAND,
)


@EXPANSIONS.on(*TRANSFER_OPCODES)
def refuse_transfer(instruction: Instruction) -> None:
    raise TRANSFER.error(instruction)


@EXPANSIONS.on("custom-call")
def refuse_gpu_library(call: Instruction) -> None:
    target = call["custom_call_target"]
    if target.startswith(GPU_LIBRARY_PREFIXES) and target not in natives.TARGETS:
        raise GPU_LIBRARY.error(call)
