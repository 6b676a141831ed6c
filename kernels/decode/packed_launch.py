"""Launch the product of ``packed.py``, or of ``mixed.py`` where that suits, around an epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..gemm import mixed_launch
from ..gemm.generated import load_with
from ..gemm.unpacking import Layout
from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Launcher,
    Passing,
    ThroughScratch,
    ceil_div,
    is_aligned,
    power_of_2,
)
from .norm import norm_rows
from .overlap import can_overlap

_ENTRY = """

from fxsurgery.kernels.decode.packed import multiply_packed


@triton.jit(do_not_specialize=["rows"])
def packed_product({outputs}x, {codes}{scales}{inputs}gain, shift, rows, eps, {declared}):
    multiply_packed(
        epilogue, {kinds}, {parts}, {heights}, x, gain, shift, ({codes}), ({scales}), ({outputs}),
        ({inputs}), rows, eps, {options},
    )
"""
_OPTIONS = "WIDTH DEPTH X_STEP NORM BLOCKS GROUPS HALVES ROWS COLUMNS COUNT STAGES SPAN PRECISION"
_OPTIONS += " OVERLAP AHEAD THREADS BY_WORDS SLICES"


class Tile(NamedTuple):
    """``blocks`` of 16 bytes of each of ``columns`` channels are read in one step of a slice."""

    rows: int
    columns: int
    blocks: int
    warps: int
    stages: int
    slices: int = 1


def choose_tile(rows: Any, width: int, halves: int, itemsize: int) -> Tile:
    if known(rows == 1):  # Measured on an H100. int4 has more work for each block of the input.
        return Tile(1, 4 * halves, 128, 4, 1)
    blocks = 16 // halves // (itemsize // 2)
    if known(rows <= 16):  # Narrow products need small tiles to fill the GPU.
        return Tile(16, 32, blocks, 4, 3) if width >= 8192 else Tile(16, 16, blocks, 2, 3)
    return Tile(64 if known(rows <= 64) or itemsize > 2 else 128, 64, max(blocks // 4, 1), 4, 3)


def choose_slices(rows: Any, width: int, layout: Layout, gated: bool) -> Tile | None:
    """For up to 16 rows, unless a group is too short to be a slice."""
    blocks = 4 // layout.halves
    if layout.groups > 1:
        blocks = min(blocks, layout.blocks // layout.groups)
    if known(rows == 1) or not known(rows <= 16) or blocks < 2:
        return None
    # Each program reads all of the input, so they are as wide as still fills the GPU.
    channels = width * (1 + gated)
    columns, warps = (64, 4) if channels >= 16384 else (32 if channels >= 4096 else 16, 8)
    height = 8 if known(rows <= 8) else 16
    return Tile(height, max(columns // (1 + gated), 16), blocks, warps, 2 + layout.halves, warps)


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
    norm: str,
    eps: float,
) -> Launcher:
    """A ``Launcher`` of the outputs, x, the codes, the scales, the inputs, the gain and the shift.

    The weights are packed alike, the last stride of ``x`` is 1, and the rest is contiguous.
    """
    rows, width, depth = x.shape[0], int(outputs[0].shape[1]), int(x.shape[1])
    heights = (width,) if gated else tuple(int(each.shape[0]) for each in codes)
    layout = Layout.of(codes[0], scales[0])
    in_words = x.itemsize == 2 and all(map(is_aligned, (*codes, *scales)))
    is_mixed = in_words and mixed_launch.suits(x) and is_aligned(x) and x.stride(0) % 8 == 0
    tile = choose_slices(rows, width, layout, gated) if in_words else None
    if (tile or is_mixed) and norm != "none":  # Or every program would norm all the rows.
        normed = x.new_empty(x.shape)
        product = prepare(outputs, normed, codes, scales, kinds, gated, source, "none", 0.0)
        return _after_a_norm(product, x, normed, len(outputs), norm, eps)
    if is_mixed:
        mixed = mixed_launch.prepare(outputs, x, codes, scales, kinds, gated, source)
        return Passing(lambda *tensors: tensors[:-2], mixed)
    if tile is None:
        tile = choose_tile(rows, width, layout.halves, x.itemsize)
        tile = tile._replace(blocks=min(tile.blocks, power_of_2(layout.blocks)))
        # Taking zero points off afterwards costs a few bits, which only 16-bit results can spare.
        by_words = in_words and (tile.rows, layout.halves) == (1, 2)
        by_words &= all(each % tile.columns == 0 for each in heights)
    else:
        by_words = not codes[0].is_floating_point()
    programs = ceil_div(rows, tile.rows) * sum(ceil_div(each, tile.columns) for each in heights)
    overlap = tile.rows <= 16 and can_overlap(x.device)
    # One row of int4 after a norm is bound by arithmetic, and prefetching only adds to that.
    prefetches = all(map(is_aligned, codes)) and not (layout.halves == 2 and norm != "none")
    ahead = min(16 * layout.blocks, 2048) if prefetches else 0
    counts = {"outputs": len(outputs), "codes": len(codes), "scales": len(codes)}
    counts["inputs"] = len(kinds)
    fixed = {"kinds": kinds, "parts": 1 + gated, "heights": heights}
    return Launch(
        load_with(source, _ENTRY, _OPTIONS, counts, **fixed).packed_product, (programs,),
        rows, float(eps), width, depth, int(x.stride(0)), norm, *layout,
        tile.rows, tile.columns, tile.blocks, tile.stages,
        min(max(power_of_2(depth), 16), 4096 if tile.rows == 1 else 512),
        FLOAT32_PRECISION if x.dtype == torch.float32 else None,
        overlap, ahead, 32 * tile.warps, by_words, tile.slices,
        num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip


def _after_a_norm(
    product: Launcher, x: Tensor, normed: Tensor, place_of_x: int, norm: str, eps: float
) -> Launcher:
    depth, overlap = int(x.shape[1]), can_overlap(x.device)
    norming = Launch(
        norm_rows, (x.shape[0],),
        float(eps), depth, int(x.stride(0)), min(power_of_2(depth), 8192), norm, overlap,
        num_warps=8, launch_pdl=overlap,
    )  # fmt: skip

    def with_normed_x(normed: Tensor, *tensors: Any) -> tuple[Any, ...]:
        return *tensors[:place_of_x], normed, *tensors[place_of_x + 1 : -2], None, None

    return ThroughScratch(
        normed,
        Passing(lambda normed, *tensors: (normed, tensors[place_of_x], *tensors[-2:]), norming),
        Passing(with_normed_x, product),
    )
