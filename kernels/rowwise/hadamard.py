"""The Hadamard transform of each block of a row's terms, as butterflies in float32."""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, ceil_div, rearranging

_TERMS_OF_A_PROGRAM = 2048


@triton.jit(do_not_specialize=["blocks"])
def hadamard_kernel(
    out, x, blocks, blocks_in_a_row, row_step, term_step,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    block = (tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    term = tl.arange(0, BLOCK)[None, :]
    start = x + block // blocks_in_a_row * row_step
    place = (block % blocks_in_a_row * BLOCK + term) * term_step
    values = tl.load(start + place, block < blocks).to(tl.float32) * SCALE
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(values, (BLOCKS, BLOCK // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCKS, BLOCK))
    tl.store(out + block * BLOCK + term, values, block < blocks)


def prepare(block: int, out: Tensor, x: Tensor) -> Launcher:
    """``out`` is contiguous. ``x`` is copied only if its rows are unevenly spaced."""

    def as_matrix(out: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return out, x.reshape(math.prod(x.shape[:-1]), x.shape[-1])

    def launcher(out: Tensor, x: Tensor) -> Launcher:
        in_a_row, together = x.shape[1] // block, _TERMS_OF_A_PROGRAM // block
        blocks = x.shape[0] * in_a_row
        return Launch(
            hadamard_kernel, (ceil_div(blocks, together),), blocks, in_a_row, *x.stride(),
            together, block, block.bit_length() - 1, block**-0.5, num_warps=4,
        )  # fmt: skip

    return rearranging(as_matrix, launcher, out, x)
