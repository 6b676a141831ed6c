"""Launch a convolution around a generated epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..gemm.generated import load_with
from ..launch import FLOAT32_PRECISION, Launch, ceil_div, multiprocessors, power_of_2

_ENTRY = """

from fxsurgery.kernels.conv.{kernel} import convolve


@triton.jit(do_not_specialize={unspecialised})
def {kernel}_convolution(x, weight, {outputs}{inputs}{steps}{sizes}, channel_step, {declared}):
    convolve(
        epilogue, {kinds}, {down}, {across}, x, weight, ({outputs}), ({inputs}), ({steps}),
        {sizes}, channel_step, {options},
    )
"""
_SIZES = "samples height width out_height out_width sample_step line_step column_step"
_THREADS = 128
_SUMS_OF_A_WARP = 2048  # that fit in its registers twice
_WIDEST_WINDOW = 64  # of the depthwise kernel, which holds a line of it in registers


class Axis(NamedTuple):
    """How the window moves along one axis of the image. ``before`` is the padding."""

    taps: int
    stride: int
    before: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class Tile(NamedTuple):
    rows: int
    columns: int
    terms: int
    warps: int
    stages: int


def is_depthwise(weight: Tensor, groups: int, across: Axis) -> bool:
    one_each = weight.shape[0] == groups and weight.shape[-1] == 1
    return one_each and max(across.reach, 8 * across.stride) <= _WIDEST_WINDOW


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: tuple[str, ...],
    source: str,
    axes: tuple[Axis, Axis],
    groups: int,
) -> Launch:
    """A ``Launcher`` of x, the weight, the contiguous outputs and the flat inputs, in that order.

    The weight is contiguous, but for a depthwise one, whose channels come last in memory.
    """
    (samples, out_height, out_width, filters), channels = outputs[0].shape, weight.shape[-1]
    # Steps go in units of 16 bytes where they can, so the compiler knows what is aligned.
    units = (unit for unit in (8, 4, 2, 1) if all(known(s % unit == 0) for s in x.stride()[:3]))
    unit = next(units)
    layout = [*x.shape[:3], out_height, out_width, *(step // unit for step in x.stride()[:3])]
    fixed: dict[str, Any] = {"UNIT": unit}
    if is_depthwise(weight, groups, axes[1]):
        kernel, (vector, abreast, span) = "depthwise", _depthwise_tile(groups, axes[1], out_width)
        threads = samples * out_height * ceil_div(out_width, span) * (groups // vector)
        programs, options = ceil_div(threads, _THREADS), {"num_warps": _THREADS // 32}
        fixed |= {"CHANNELS": groups, "VECTOR": vector, "ABREAST": abreast, "SPAN": span}
        fixed |= {"THREADS": _THREADS, "IS_HUGE": not known(threads < 2**31 - _THREADS)}
    else:
        kernel, rows, filters = "implicit_gemm", samples * out_height * out_width, filters // groups
        tile = _gemm_tile(rows, filters, weight, groups)
        programs = ceil_div(rows, tile.rows) * groups * ceil_div(filters, tile.columns)
        # Tensor cores truncate as they add, which over many terms shows in a float32 result.
        by_parts = x.itemsize == 2 and any(each.dtype == torch.float32 for each in outputs)
        warps = max(tile.warps, tile.rows * tile.columns // _SUMS_OF_A_WARP if by_parts else 0)
        options = {"num_warps": warps, "num_stages": tile.stages}
        fixed |= {"GROUPS": groups, "CHANNELS": int(channels), "FILTERS": int(filters)}
        fixed |= {"ROWS": tile.rows, "COLUMNS": tile.columns, "TERMS": tile.terms}
        fixed["PRECISION"] = FLOAT32_PRECISION if x.dtype == torch.float32 else None
        fixed["BY_PARTS"] = by_parts
    counts = {"outputs": len(outputs), "inputs": len(kinds), "steps": len(kinds)}
    spelled = {"sizes": ", ".join(_SIZES.split()), "unspecialised": _SIZES.split()}
    window = {"down": tuple(axes[0]), "across": tuple(axes[1]), "kinds": kinds, "kernel": kernel}
    entry = load_with(source, _ENTRY, " ".join(fixed), counts, **spelled, **window)
    steps = (each.stride(0) if each.dim() == 2 else 0 for each in inputs)
    function = getattr(entry, f"{kernel}_convolution")
    return Launch(function, (programs,), *steps, *layout, x.stride(3), *fixed.values(), **options)


def _depthwise_tile(channels: int, across: Axis, out_width: int) -> tuple[int, int, int]:
    """A thread's channels, the threads side by side, and a thread's positions."""
    vector = math.gcd(channels, 4 if across.reach <= 7 else 2)
    abreast = max(n for n in range(1, 64 // vector + 1) if channels // vector % n == 0)
    return vector, abreast, 7 if known(out_width % 7 == 0) else 8


def _gemm_tile(rows: int, filters: int, weight: Tensor, groups: int) -> Tile:
    """As measured on an H200."""
    columns, channels = min(max(power_of_2(filters), 16), 128), weight.shape[-1]
    terms = min(max(power_of_2(math.prod(weight.shape[1:])), 16), 64)
    if weight.itemsize > 2:
        return Tile(64, min(columns, 64), min(terms, 32), 4, 3)
    if channels % 8:  # The loads are narrow, so each should serve many filters.
        if filters <= 64:
            return Tile(256, columns, min(terms, 32), 8 if columns == 64 else 4, 2)
        return Tile(64, 256 if filters > 128 else 128, min(terms, 32), 4, 2)
    tiles = ceil_div(rows, 128) * groups * ceil_div(filters, columns)
    if known(4 * tiles < 3 * multiprocessors(weight.device)):
        return Tile(64, columns, terms, 4, 4)
    return Tile(128, columns, terms, 4, 3)
