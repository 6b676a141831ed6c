"""Read packed weights, in blocks of 16 bytes: 16 terms of 8 bits, or two halves of 16 int4 terms.

Converting an integer to a float runs at an eighth of the rate of other arithmetic. A code is put
into the mantissa of 2^23 instead, which is then taken away together with the zero point.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launch, Launcher, ceil_div, power_of_2

_TWO_TO_23 = tl.constexpr(2.0**23)
_ITS_BITS = tl.constexpr(0x4B000000)


class Layout(NamedTuple):
    """Of one channel. A block has ``halves`` runs of 16 terms."""

    blocks: int
    groups: int
    halves: int

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor) -> "Layout":
        return cls(int(codes.shape[-1]) // 16, int(scales.shape[-2]), int(scales.shape[-1]))


# fmt: off
@triton.jit
def load_blocks(
    codes, scales, channels, first,
    COUNT: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
):
    """Each half's steps from zero as [channels, COUNT, 16], and the scales as [channels, COUNT, 1].

    The high half's steps are 16 times too large. Blocks past the end hold some finite value.
    """
    # fmt: on
    # Loaded with three axes, neighbouring threads would take different channels.
    HEIGHT: tl.constexpr = channels.shape[0]
    channels = channels.to(tl.int64)[:, None]
    places = first * 16 + tl.arange(0, COUNT * 16)[None, :]
    inside = (places < BLOCKS * 16) | (BLOCKS % COUNT == 0)
    codes += channels * (BLOCKS * 16) + places
    raw = tl.load(codes, inside, 0.0, eviction_policy="evict_first").reshape(HEIGHT, COUNT, 16)
    blocks = tl.minimum(first + tl.arange(0, COUNT)[None, :], BLOCKS - 1)
    group = (channels * GROUPS + blocks // (BLOCKS // GROUPS)).reshape(HEIGHT * COUNT)
    if codes.dtype.element_ty == tl.uint8:
        scale = tl.load(scales + 2 * group).to(tl.float32).reshape(HEIGHT, COUNT, 1)
        zero = tl.load(scales + 2 * group + 1).to(tl.float32).reshape(HEIGHT, COUNT, 1)
        # The bits of 2^23. Hidden from the compiler, they and a mask are one instruction.
        bits = (zero + _TWO_TO_23).to(tl.int32, bitcast=True) & ~0xFF
        low = (raw.to(tl.int32) & 0x0F | bits).to(tl.float32, bitcast=True) - (zero + _TWO_TO_23)
        high = (raw.to(tl.int32) & 0xF0 | bits).to(tl.float32, bitcast=True)
        high -= 16 * zero + _TWO_TO_23
        steps = (low, high)
    else:
        scale = tl.load(scales + group).to(tl.float32).reshape(HEIGHT, COUNT, 1)
        if codes.dtype.element_ty == tl.int8:
            shifted = raw.to(tl.uint8, bitcast=True).to(tl.int32) ^ (_ITS_BITS | 0x80)
            steps = (shifted.to(tl.float32, bitcast=True) - (_TWO_TO_23 + 128),)
        else:
            steps = (raw.to(tl.float32),)
    return steps, scale


@triton.jit
def terms_of(first, HALF: tl.constexpr, HALVES: tl.constexpr, COUNT: tl.constexpr):
    """The terms that one half of COUNT blocks stands for, as one row."""
    places = tl.arange(0, COUNT * 16)[None, :]
    return (first + places // 16) * (16 * HALVES) + 16 * HALF + places % 16


@triton.jit
def weights_of(steps, scale, HALF: tl.constexpr, dtype: tl.constexpr):
    """One half as a matrix, in the order of ``terms_of``."""
    weights = (steps[HALF] * (scale if HALF == 0 else scale * 0.0625)).to(dtype)
    return weights.reshape(weights.shape[0], weights.shape[1] * 16)


# fmt: off
@triton.jit
def dequantize(
    out, codes, scales, height,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr, HALVES: tl.constexpr,
    CHANNELS: tl.constexpr, COUNT: tl.constexpr,
):
    # fmt: on
    ACROSS: tl.constexpr = (BLOCKS + COUNT - 1) // COUNT
    channels = tl.program_id(0) // ACROSS * CHANNELS + tl.arange(0, CHANNELS)
    first = tl.program_id(0) % ACROSS * COUNT
    steps, scale = load_blocks(
        codes, scales, tl.minimum(channels, height - 1), first, COUNT, BLOCKS, GROUPS
    )
    for half in tl.static_range(HALVES):
        terms = terms_of(first, half, HALVES, COUNT)
        tl.store(
            out + channels.to(tl.int64)[:, None] * WIDTH + terms,
            weights_of(steps, scale, half, out.dtype.element_ty),
            (channels < height)[:, None] & (terms < WIDTH),
        )


def prepare(out: Tensor, codes: Tensor, scales: Tensor) -> Launcher:
    """All three are contiguous, and ``out`` is a matrix."""
    layout, (height, width) = Layout.of(codes, scales), out.shape
    count = min(power_of_2(layout.blocks), 32)
    channels = 256 // count
    grid = (ceil_div(height, channels) * ceil_div(layout.blocks, count),)
    return Launch(dequantize, grid, height, int(width), *layout, channels, count, num_warps=4)
