"""Launch the product of ``mixed.py`` around a generated epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import (
    Launch,
    Launcher,
    Passing,
    ThroughScratch,
    can_use_gluon,
    ceil_div,
    describing,
    multiprocessors,
    power_of_2,
)
from . import split_terms
from .generated import load_with
from .unpacking import Layout

_ENTRY = """

from triton.experimental import gluon

from fxsurgery.kernels.gemm.mixed import multiply_mixed


@gluon.jit(do_not_specialize=["rows", "steps"])
def mixed_product({outputs}x, {codes}{scales}{inputs}rows, steps, {declared}):
    multiply_mixed(
        epilogue, {kinds}, {parts}, {heights}, x, ({codes}), ({scales}), ({outputs}), ({inputs}),
        rows, steps, {options},
    )
"""
_OPTIONS = "WIDTH GROUPS GROUP STAGES AHEAD"
_BARE_SUMS = """
import triton
import triton.language as tl


@triton.jit
def epilogue(acc):
    return (acc,)
"""


class Tile(NamedTuple):
    """``channels`` counts both parts of a gated product."""

    rows: int
    channels: int
    terms: int
    warps: int
    stages: int
    shares: int = 1


# Measured on an H100: programs on a multiprocessor, and microseconds for a wave over 4096 terms.
_LARGE = ((Tile(256, 128, 128, 8, 3), 1, 45.0), (Tile(128, 64, 128, 4, 3), 2, 31.0))
_LEAST_TERMS_OF_A_SHARE, _MOST_SHARES = 1024, 8


def suits(x: Tensor) -> bool:
    """A single row is faster without the tensor cores."""
    return can_use_gluon(x.device) and x.itemsize == 2 and x.numel() > x.shape[-1]


def choose_tile(rows: int, channels: int, depth: int, processors: int) -> Tile:
    def programs(tile: Tile) -> int:
        return int(ceil_div(rows, tile.rows) * ceil_div(channels, tile.channels) * tile.shares)

    def filling(tile: Tile, room: int) -> Tile:
        most = min(room * processors // programs(tile), depth // _LEAST_TERMS_OF_A_SHARE)
        return tile._replace(shares=min(power_of_2(most + 1) // 2 or 1, _MOST_SHARES))

    def microseconds(tile: Tile, room: int, wave: float) -> float:
        summing = ceil_div(programs(tile), room * processors) * wave * depth / 4096 / tile.shares
        return float(summing + (tile.shares > 1) * (1 + 4e-6 * tile.shares * rows * channels))

    height = max(power_of_2(rows), 8)
    if rows <= 16:
        return filling(Tile(height, 64, 256, 4, 3), 4)
    if rows <= 64:
        return filling(Tile(height, 64, 128, 4, 4), 2)
    timed = (
        (microseconds(each, room, wave), each)
        for tile, room, wave in _LARGE
        for each in (tile, filling(tile, room))
    )
    return min(timed)[1]


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
) -> Launcher:
    """A ``Launcher`` of the outputs, x, the codes, the scales and the inputs.

    The weights and the rows of ``x`` start on 16-byte boundaries, and all else is contiguous.
    """
    (rows, depth), channels = x.shape, sum(len(each) for each in codes)
    tile = choose_tile(rows, channels, depth, multiprocessors(x.device))
    if tile.shares == 1:
        return _product(tile, outputs, x, codes, scales, kinds, gated, source)
    sums = x.new_empty((tile.shares, rows, channels), dtype=torch.float32)
    summing = _product(tile, [sums[0]], x, codes, scales, (), False, _BARE_SUMS)
    steps = [outputs[0].shape[1] * (kind == "tile") for kind in kinds]
    finishing = split_terms.finishing(sums, outputs, steps, kinds, source)
    first, stop = len(outputs), len(outputs) + 1 + 2 * len(codes)
    return ThroughScratch(
        sums,
        Passing(lambda sums, *tensors: (sums, *tensors[first:stop]), summing),
        Passing(lambda sums, *tensors: (sums, *tensors[:first], *tensors[stop:]), finishing),
    )


def _product(
    tile: Tile,
    outputs: Sequence[Tensor],
    x: Tensor,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
) -> Launcher:
    (rows, width), layout = outputs[0].shape, Layout.of(codes[0], scales[0])
    heights = (width,) if gated else tuple(len(each) for each in codes)
    columns, group = tile.channels // (1 + gated), 16 * layout.blocks * layout.halves
    group = tile.terms if layout.groups == 1 else group // layout.groups
    programs = ceil_div(rows, tile.rows) * sum(ceil_div(each, columns) for each in heights)
    counts = dict.fromkeys(("codes", "scales"), len(codes))
    counts |= {"outputs": len(outputs), "inputs": len(kinds)}
    fixed = {"kinds": kinds, "parts": 1 + gated, "heights": heights}
    entry = load_with(source, _ENTRY, _OPTIONS, counts, **fixed)
    launch = Launch(
        entry.mixed_product, (programs, tile.shares),
        rows, ceil_div(x.shape[1], tile.shares * tile.terms), width, layout.groups, group,
        tile.stages, layout.groups * layout.halves % 8 == 0,
        num_warps=tile.warps, launch_pdl=True,
    )  # fmt: skip
    blocks = [(tile.rows, tile.terms), *[(columns, tile.terms // layout.halves)] * len(codes)]
    by_place = dict(enumerate(blocks, len(outputs)))
    return Passing(describing((*outputs, x, *codes), by_place, for_gluon=True), launch)
