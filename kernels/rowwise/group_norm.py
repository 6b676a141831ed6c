"""GroupNorm and SiLU in two launches: one gathers each group's moments, and one applies them.

The input is [batch, channels, positions], with any strides. Several programs share a group, each
with its own stretch of positions, so that a small batch still fills the GPU.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import (
    Launch,
    Launcher,
    allocator,
    ceil_div,
    do_nothing,
    multiprocessors,
    power_of_2,
    rearranging,
)
from .rows import activate

_TILE, _MOST_CHANNELS_IN_A_TILE, _MOST_SPLITS = 4096, 64, 64


@triton.jit
def _merged(moments, splits, SPLITS: tl.constexpr):
    """The mean and variance of a group, from each split's count, mean and squared deviations."""
    each = tl.arange(0, SPLITS)
    counts = tl.load(moments + 3 * each, each < splits, 0.0)
    means = tl.load(moments + 3 * each + 1, each < splits, 0.0)
    squares = tl.load(moments + 3 * each + 2, each < splits, 0.0)
    count = tl.sum(counts)
    mean = tl.sum(means * (counts / count))
    gaps = tl.where(counts > 0, means - mean, 0.0)
    return mean, tl.sum(squares + counts * gaps * gaps) / count


@triton.jit
def group_norm_kernel(
    out, x, weight, bias, moments,
    groups, width, positions, splits, stretch,
    out_batch_step, out_channel_step, out_step, x_batch_step, x_channel_step, x_step,
    weight_step, bias_step, eps,
    CHANNELS: tl.constexpr, POSITIONS: tl.constexpr, SPLITS: tl.constexpr, GATHERS: tl.constexpr,
):  # fmt: skip
    # Neighbouring groups run side by side: with channels last, they share cache lines.
    program = tl.program_id(0).to(tl.int64)
    group, split, sample = program % groups, program // groups % splits, program // groups // splits
    moments += (sample * groups + group) * splits * 3
    start = split * stretch
    end = tl.minimum(start + stretch, positions)
    count, mean, squares, pivot = 0.0, 0.0, 0.0, 0.0
    if x.dtype.element_ty == tl.float32:  # Around a rough mean, a large one's rounding is not felt.
        some = group * width * x_channel_step + tl.arange(0, 32).to(tl.int64) % positions * x_step
        pivot = tl.sum(tl.load(x + sample * x_batch_step + some) / 32)
    if not GATHERS:
        mean, variance = _merged(moments, splits, SPLITS)
        scale = tl.rsqrt(variance + tl.cast(eps, tl.float32))
    for first_channel in range(0, width, CHANNELS):
        own = first_channel + tl.arange(0, CHANNELS)[:, None]
        channels = group * width + own
        for first in range(start, end, POSITIONS):
            at = first + tl.arange(0, POSITIONS)[None, :].to(tl.int64)
            inside = (own < width) & (at < end)
            source = x + sample * x_batch_step + channels * x_channel_step + at * x_step
            values = tl.load(source, inside, pivot).to(tl.float32) - pivot
            if GATHERS:
                # Chan's update: a sum of squares would cancel where the mean is large.
                size = tl.minimum(width - first_channel, CHANNELS) * tl.minimum(
                    end - first, POSITIONS
                )
                more = size.to(tl.float32)
                centre = tl.sum(values) / more
                deviations = tl.where(inside, values - centre, 0.0)
                gap, share = centre - mean, more / (count + more)
                squares += tl.sum(deviations * deviations) + gap * (gap * count * share)
                mean += gap * share
                count += more
            else:
                y = (values - mean) * scale
                if weight is not None:
                    y *= tl.load(weight + channels * weight_step, own < width, 0.0).to(tl.float32)
                if bias is not None:
                    y += tl.load(bias + channels * bias_step, own < width, 0.0).to(tl.float32)
                target = out + sample * out_batch_step + channels * out_channel_step + at * out_step
                tl.store(target, activate(y.to(out.dtype.element_ty), "silu"), inside)
    if GATHERS:
        tl.store(moments + 3 * split, count)
        tl.store(moments + 3 * split + 1, mean)
        tl.store(moments + 3 * split + 2, squares)


def prepare(groups: int, eps: float, *tensors: Tensor | None) -> Launcher:
    """The tensors are the kernel's, up to ``bias``. ``out`` is contiguous or channels-last."""
    return rearranging(_with_flat_positions, functools.partial(_prepare, groups, eps), *tensors)


def _with_flat_positions(out: Tensor, x: Tensor, *vectors: Any) -> tuple[Any, ...]:
    """``x`` is copied only if its positions are unevenly spaced."""
    shape = *x.shape[:2], math.prod(x.shape[2:])
    return out.view(shape), x.reshape(shape), *vectors


def _prepare(groups: int, eps: float, out: Tensor, x: Tensor, *vectors: Tensor | None) -> Launcher:
    batch, width, positions = x.shape[0], int(x.shape[1]) // groups, x.shape[2]
    channels = min(power_of_2(width), _MOST_CHANNELS_IN_A_TILE)
    block, splits = _TILE // channels, 8
    if isinstance(batch, int) and isinstance(positions, int):
        if not x.numel():
            return do_nothing
        block = min(block, power_of_2(positions))
        wanted = ceil_div(8 * multiprocessors(x.device), batch * groups)
        splits = min(wanted, ceil_div(positions, block), _MOST_SPLITS)
    stretch = ceil_div(positions, splits * block) * block
    steps = [0 if vector is None else vector.stride(0) for vector in vectors]
    gather, finish = (
        Launch(
            group_norm_kernel, (batch * splits * groups,), groups, width, positions, splits,
            stretch, *out.stride(), *x.stride(), *steps, float(eps),
            channels, block, _MOST_SPLITS, gathers, num_warps=8,
        )
        for gathers in (True, False)
    )  # fmt: skip
    new_moments = allocator(x.new_empty((batch, groups, splits, 3), dtype=torch.float32))

    def launch(*tensors: Any) -> None:
        gather(*tensors, moments := new_moments())
        finish(*tensors, moments)

    return launch
