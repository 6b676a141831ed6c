"""Rotary embedding of one or two tensors of heads, rounded where eager PyTorch rounds.

A head is two sets of partners, which turn, and a rest, which does not. It may get an RMSNorm first.
Rows (one head of one token) are taken in the order of the output's memory, so that the heads of a
token are neighbours in Hugging Face's layout and share their cos and sin in the cache.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, Passing, broadcast_steps, ceil_div, do_nothing, power_of_2

PAIRS_PER_PROGRAM = 1024

# fmt: off


@triton.jit
def _partners(row, step, inside, HALF: tl.constexpr, BLOCK: tl.constexpr, PAIRED: tl.constexpr):
    if PAIRED:
        places = tl.arange(0, 2 * BLOCK)[None, :].to(tl.int64)
        both = tl.load(row + places * step, inside & (places < 2 * HALF), 0.0).to(tl.float32)
        return both.reshape(both.shape[0], BLOCK, 2).split()
    else:
        pairs = tl.arange(0, BLOCK)[None, :].to(tl.int64)
        inside = inside & (pairs < HALF)
        low = tl.load(row + pairs * step, inside, 0.0).to(tl.float32)
        return low, tl.load(row + (pairs + HALF) * step, inside, 0.0).to(tl.float32)


@triton.jit
def _rounded(x, dtype: tl.constexpr):
    return x.to(dtype).to(tl.float32)


@triton.jit
def _gained(normed, gain, NORM: tl.constexpr, dtype: tl.constexpr):
    normed = _rounded(normed, dtype) if NORM == "after_cast" else normed
    return _rounded(normed * (1.0 + gain if NORM == "one_plus" else gain), dtype)


@triton.jit
def _turn(
    program, out, x, gain, cos, sin, eps, row_count, middle_size, inner_size,
    x_steps, cos_steps, sin_steps,
    HALF: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr, PAIRED: tl.constexpr, WIDE: tl.constexpr, NORM: tl.constexpr,
):
    dtype: tl.constexpr = out.dtype.element_ty
    rows = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = rows < row_count
    above, inner = rows // inner_size, rows % inner_size
    outer, middle = above // middle_size, above % middle_size
    x += outer * x_steps[0] + middle * x_steps[1] + inner * x_steps[2]
    cos += outer * cos_steps[0] + middle * cos_steps[1] + inner * cos_steps[2]
    sin += outer * sin_steps[0] + middle * sin_steps[1] + inner * sin_steps[2]
    out += rows * (2 * HALF + REST)
    x_low, x_high = _partners(x, x_steps[3], inside, HALF, BLOCK, PAIRED)
    cos_low, cos_high = _partners(cos, cos_steps[3], inside, HALF, BLOCK, PAIRED)
    sin_low, sin_high = _partners(sin, sin_steps[3], inside, HALF, BLOCK, PAIRED)
    others = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :].to(tl.int64)
    in_rest = others < 2 * HALF + REST
    if REST > 0:
        rest = tl.load(x + others * x_steps[3], inside & in_rest, 0.0).to(tl.float32)
    if gain is not None:
        squares = tl.sum(x_low * x_low + x_high * x_high, 1, keep_dims=True)
        if REST > 0:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        factor = tl.rsqrt(squares / (2 * HALF + REST) + tl.cast(eps, tl.float32))
        gain_low, gain_high = _partners(gain + 0 * rows, 1, inside, HALF, BLOCK, PAIRED)
        x_low = _gained(x_low * factor, gain_low, NORM, dtype)
        x_high = _gained(x_high * factor, gain_high, NORM, dtype)
        if REST > 0:
            gain_rest = tl.load(gain + others, in_rest).to(tl.float32)
            rest = _gained(rest * factor, gain_rest, NORM, dtype)

    working: tl.constexpr = tl.float32 if WIDE else dtype
    low = _rounded(x_low * cos_low, working) - _rounded(x_high * sin_low, working)
    high = _rounded(x_high * cos_high, working) + _rounded(x_low * sin_high, working)
    if PAIRED:
        places = tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.join(low, high).reshape(ROWS, 2 * BLOCK)
        tl.store(out + places, both.to(dtype), inside & (places < 2 * HALF))
    else:
        pairs = tl.arange(0, BLOCK)[None, :]
        tl.store(out + pairs, low.to(dtype), inside & (pairs < HALF))
        tl.store(out + pairs + HALF, high.to(dtype), inside & (pairs < HALF))
    if REST > 0:
        tl.store(out + others, rest.to(dtype), inside & in_rest)


@triton.jit(do_not_specialize=["count", "middle", "inner", "y_count", "y_middle", "y_inner"])
def rope_kernel(
    out, x, gain, y_out, y, y_gain, cos, sin, eps,
    count, middle, inner, x0, x1, x2, x3, y_count, y_middle, y_inner, y0, y1, y2, y3,
    cos0, cos1, cos2, cos3, sin0, sin1, sin2, sin3,
    HALF: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr, PAIRED: tl.constexpr, WIDE: tl.constexpr, NORM: tl.constexpr,
):
    """The first programs take ``x``, and the others ``y``. PAIRED partners are neighbours."""
    program, firsts = tl.program_id(0), tl.cdiv(count, ROWS)
    if program < firsts:
        _turn(program, out, x, gain, cos, sin, eps, count, middle, inner,
              (x0, x1, x2, x3), (cos0, cos1, cos2, cos3), (sin0, sin1, sin2, sin3),
              HALF, REST, ROWS, BLOCK, REST_BLOCK, PAIRED, WIDE, NORM)
    elif y is not None:
        _turn(program - firsts, y_out, y, y_gain, cos, sin, eps, y_count, y_middle, y_inner,
              (y0, y1, y2, y3), (cos0, cos1, cos2, cos3), (sin0, sin1, sin2, sin3),
              HALF, REST, ROWS, BLOCK, REST_BLOCK, PAIRED, WIDE, NORM)
# fmt: on


class Turning(NamedTuple):
    interleaved: bool = False
    wide: bool = False
    norm: str | None = None
    eps: float = 0.0


def prepare(
    how: Turning, outs: Sequence[Tensor], heads: Sequence[Tensor], cos: Tensor, sin: Tensor
) -> Launcher:
    """A ``Launcher`` of the results, the heads, cos, sin, and the contiguous gains if any.

    The results are dense in one order, with their last dimension innermost.
    """
    if not any(out.numel() for out in outs):
        return do_nothing
    rank, count = heads[0].dim(), len(heads)
    order = sorted(range(rank - 1), key=lambda dim: [-out.stride()[dim] for out in outs])
    absent = 3 - len(order)

    def steps(tensor: Tensor) -> list[Any]:
        strides = broadcast_steps(tensor.shape, tensor.stride(), rank)
        return [0] * absent + [strides[dim] for dim in order] + [strides[-1]]

    size = int(heads[0].shape[-1])
    half = (int(cos.shape[-1]) if cos.dim() and cos.shape[-1] > 1 else size) // 2
    block, rest = power_of_2(half), size - 2 * half
    tile_rows, layouts, programs = max(2 * PAIRS_PER_PROGRAM // power_of_2(size), 1), [], 0
    for x in heads:
        outer, middle, inner = [1] * absent + [x.shape[dim] for dim in order]
        layouts += [outer * middle * inner, middle, inner, *steps(x)]
        programs += ceil_div(outer * middle * inner, tile_rows)
    launch = Launch(
        rope_kernel, (programs,), float(how.eps), *layouts, *[0] * (14 - len(layouts)),
        *steps(cos), *steps(sin), half, rest, tile_rows, block, power_of_2(rest),
        how.interleaved, how.wide, how.norm, num_warps=4, enable_fp_fusion=False,
    )  # fmt: skip

    def arrange(*tensors: Tensor) -> tuple[Any, ...]:
        gains = tensors[2 * count + 2 :] or (None,) * count
        parts = [(tensors[i], tensors[count + i], gains[i]) for i in range(count)] + [(None,) * 3]
        return *parts[0], *parts[1], *tensors[2 * count : 2 * count + 2]

    return Passing(arrange, launch)
