"""Programmatic dependent launch: a kernel starts while the one before it still runs.

Until ``gdc_wait`` it may trust nothing in memory. It can ask L2 for what it will read, though, as
that cache is coherent, and so the memory stays busy between two kernels.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from ..launch import is_hopper, is_tracing

_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; "
    "mov.u32 $0, 0; }"
)


def can_overlap(device: torch.device) -> bool:
    return is_hopper(device) and not is_tracing()


@triton.jit
def prefetch(pointers, byte_counts):
    """One for each thread, or some would be asked for twice. Both are multiples of 16."""
    operands = [pointers.to(tl.int64), byte_counts.to(tl.int32)]
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)
