"""What schedules need to know about the processor that they write code for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str  # LLVM's spelling: +avx2,-avx512f
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    has_f16_conversion: bool  # f32 to and from f16 without a library call
    has_rounding: bool  # floor and its kin without a library call
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    threads: int
    has_bf16_dot: bool = False  # an instruction that does twice the work of a multiply-add in the same time
    is_branch_free: bool = False  # math functions are straight-line code, for LLVM to vectorise

    @property
    def has_bypassing_stores(self) -> bool:
        """Stores that go straight to memory. Arm's cores notice for themselves when to do that."""
        return self.triple.startswith("x86_64")

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")
