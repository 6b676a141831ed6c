"""Launch the product of ``linear.py`` around a generated epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..gemm.generated import load_with
from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Launcher,
    ceil_div,
    is_aligned,
    is_hopper,
    power_of_2,
)
from .overlap import can_overlap

_ENTRY = """

from fxsurgery.kernels.decode.linear import multiply_rows


@triton.jit
def decode_linear({outputs}x, {weights}{inputs}gain, shift, eps, {declared}):
    multiply_rows(
        epilogue, {kinds}, {parts}, {heights}, x, gain, shift, ({weights}), ({outputs}), ({inputs}),
        eps, {options},
    )
"""
_OPTIONS = "ROWS WIDTH DEPTH X_STEP STEP TERM_STEP NORM COLUMNS TERMS STAGES SPAN PRECISION"
_OPTIONS += " OVERLAP AHEAD THREADS EARLY"


class Tile(NamedTuple):
    """``ahead`` is how many terms of each row a program prefetches."""

    columns: int
    terms: int
    warps: int
    stages: int
    ahead: int = 512


# Both tables were measured on an H100, in whole steps of Llama-1B and Llama-8B.
def tile_for_one_row(width: int, depth: int, gated: bool) -> Tile:
    if depth > 2048:
        return Tile(4, 1024, 4, 3) if gated else Tile(4, 4096 if depth >= 8192 else 2048, 8, 1)
    if depth == 2048 and 2048 < width < 2**15 and not gated:
        return Tile(2, 2048, 8, 1, 2048)
    terms = max(power_of_2(depth), 256)
    columns = 2048 // terms * (2 if width >= 2**15 else 1)
    return Tile(columns, terms, min(terms // 256, 4), 1, 0 if gated else 512)


def tile_for_rows(width: int, depth: int, gated: bool, itemsize: int, hopper: bool) -> Tile:
    terms = 512 // itemsize
    if not hopper:  # It may have half the shared memory.
        return Tile(32, terms // 2, 4, 3)
    if width >= 12288 or (width >= 6144 and depth >= 4096):
        return Tile(64, terms, 4, 3)
    if gated:
        return Tile(16, terms, 4, 4)
    return Tile(32, terms, 4, 5) if width >= 4096 else Tile(16, terms, 2, 4, 1024)


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
    norm: str,
    eps: float,
) -> Launcher:
    """A ``Launcher`` of the outputs, x, the weights, the inputs, and the norm's gain and shift.

    The weights have equal strides, the last stride of ``x`` is 1, and the rest is contiguous.
    """
    (rows, width), depth, parts = map(int, outputs[0].shape), int(x.shape[1]), 1 + gated
    heights = (width,) if gated else tuple(int(weight.shape[0]) for weight in weights)
    step, term_step = map(int, weights[0].stride())
    if term_step != 1:  # As GPT-2's weights lie: wide enough for loads of 32 bytes.
        tile = Tile(16, 512 // x.itemsize, 4, 3)
    elif rows == 1:
        tile = tile_for_one_row(width, depth, gated)
    else:
        tile = tile_for_rows(width, depth, gated, x.itemsize, is_hopper(x.device))
    overlap, line = can_overlap(x.device), 16 // x.itemsize
    aligned = term_step == 1 and step % line == 0 and all(map(is_aligned, weights))
    early = rows > 1 or norm == "none" or (gated and depth > 2048)
    longest = max(power_of_2(depth), 16)
    counts = {"outputs": len(outputs), "weights": len(weights), "inputs": len(kinds)}
    entry = load_with(source, _ENTRY, _OPTIONS, counts, kinds=kinds, parts=parts, heights=heights)
    return Launch(
        entry.decode_linear,
        (sum(ceil_div(height, tile.columns) for height in heights),), float(eps),
        rows, width, depth, int(x.stride(0)), step, term_step, norm,
        tile.columns, min(tile.terms, longest), tile.stages,
        min(longest, 4096 if rows == 1 else 512),
        FLOAT32_PRECISION if x.dtype == torch.float32 else None,
        overlap, min(tile.ahead, depth) // line * line if aligned else 0, 32 * tile.warps,
        early, num_warps=tile.warps, launch_pdl=overlap,
    )  # fmt: skip
