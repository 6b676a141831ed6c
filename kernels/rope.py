"""Rotary embedding: ``x * cos + rotate_half(x) * sin``, rounded where eager PyTorch rounds.

Rows (one head of one token) are taken in the order of the output's memory, so that the heads of a
token are neighbours in Hugging Face's layout and share their cos and sin in the cache.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from .launch import Fill, Launch, broadcast_steps, ceil_div, do_nothing, power_of_2

PAIRS_PER_PROGRAM = 1024


@triton.jit
def _halves(row, step, pairs, inside, HALF: tl.constexpr):
    low = tl.load(row + pairs * step, inside).to(tl.float32)
    return low, tl.load(row + (pairs + HALF) * step, inside).to(tl.float32)


@triton.jit
def _product(a, b, dtype: tl.constexpr):
    return (a * b).to(dtype).to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=["row_count", "middle_size", "inner_size"])
def rope_kernel(
    out, x, cos, sin, row_count, middle_size, inner_size,
    x_outer, x_middle, x_inner, x_step,
    cos_outer, cos_middle, cos_inner, cos_step,
    sin_outer, sin_middle, sin_inner, sin_step,
    HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    pairs = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    inside = (rows < row_count) & (pairs < HALF)
    above, inner = rows // inner_size, rows % inner_size
    outer, middle = above // middle_size, above % middle_size
    x += outer * x_outer + middle * x_middle + inner * x_inner
    cos += outer * cos_outer + middle * cos_middle + inner * cos_inner
    sin += outer * sin_outer + middle * sin_middle + inner * sin_inner
    x_low, x_high = _halves(x, x_step, pairs, inside, HALF)
    cos_low, cos_high = _halves(cos, cos_step, pairs, inside, HALF)
    sin_low, sin_high = _halves(sin, sin_step, pairs, inside, HALF)

    dtype: tl.constexpr = out.dtype.element_ty
    low = _product(x_low, cos_low, dtype) - _product(x_high, sin_low, dtype)
    high = _product(x_high, cos_high, dtype) + _product(x_low, sin_high, dtype)
    out += rows * (2 * HALF) + pairs
    tl.store(out, low.to(dtype), inside)
    tl.store(out + HALF, high.to(dtype), inside)


def prepare(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Fill:
    """``out`` is dense, with its last dimension innermost."""
    if out.numel() == 0:
        return do_nothing
    shape = x.shape
    order = sorted(range(len(shape) - 1), key=lambda dim: -out.stride()[dim])
    absent = 3 - len(order)
    sizes = [1] * absent + [shape[dim] for dim in order]
    angles = [broadcast_steps(each.shape, each.stride(), len(shape)) for each in (cos, sin)]
    steps = []
    for strides in (x.stride(), *angles):
        steps += [0] * absent + [strides[dim] for dim in order] + [strides[-1]]
    half = int(shape[-1]) // 2
    block = power_of_2(half)
    rows, tile_rows = sizes[0] * sizes[1] * sizes[2], PAIRS_PER_PROGRAM // block
    return Launch(
        rope_kernel, (ceil_div(rows, tile_rows),), rows, *sizes[1:], *steps, half, tile_rows, block,
        num_warps=4, enable_fp_fusion=False,
    )  # fmt: skip
