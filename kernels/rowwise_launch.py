"""Chooses tiles for the row-wise kernel and launches it. The number of rows never recompiles it."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch import ceil_div, launch, power_of_2
from .rowwise import rowwise_kernel

WIDEST_ROW_IN_REGISTERS = 32768


class Tile(NamedTuple):
    rows: int
    block: int
    warps: int
    registers: int | None = None


@functools.lru_cache(maxsize=1024)
def choose_tile(width: int, whole_rows: bool) -> Tile:
    block = power_of_2(width)
    if whole_rows:
        rows = max(2048 // block, 1)
        return Tile(rows, block, min(max(rows * block // 1024, 4), 32))
    block = min(block, 2048)
    while block > 256 and -width % block > width // 8:  # too much of the last tile would idle
        block //= 2
    return Tile(2048 // block, block, 4)


@functools.lru_cache(maxsize=256)
def _quantizer(scheme: Any) -> tuple[Any, ...]:
    """The kernel's last constants, from an object with the attributes of a ``QuantScheme``."""
    if scheme is None:
        return (None,) * 8
    return (
        scheme.scaling,
        scheme.lowest,
        float(scheme.amax_floor),
        float(scheme.divisor or scheme.highest),
        float(scheme.scale_floor),
        scheme.narrow_scale,
        scheme.narrow_quotient,
        scheme.reciprocal,
    )


def transform_rows(
    out: Tensor,
    x: Tensor,
    *,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    norm: str | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
    up: Tensor | None = None,
    activation: str | None = None,
    scheme: Any = None,
    static_scale: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    """Fill ``out``, and ``total`` and ``scales`` where given. All three are contiguous."""
    *leading, width = x.shape
    rows, width = math.prod(leading), int(width)
    x, *x_steps = _as_matrix(x, rows, width)
    other, *other_steps = _as_matrix(residual if up is None else up, rows, width)
    quantizer = _quantizer(scheme)
    scaling = quantizer[0]
    whole_rows = norm is not None or (scaling == "token" and width <= WIDEST_ROW_IN_REGISTERS)
    tile = choose_tile(max(width, 128 if scaling == "group128" else 1), whole_rows)

    amax = None
    if scaling == "tensor" or (scaling == "token" and not whole_rows):
        amax = x.new_zeros(1 if scaling == "tensor" else rows, dtype=torch.int32)
    # An empty input still has a scale to write, so there is always one program.
    down = (ceil_div(rows, tile.rows) or 1) if isinstance(rows, int) else rows // tile.rows + 1
    across = ceil_div(width, tile.block) or 1
    for gather_amax in (False,) if amax is None else (True, False):
        launch(
            rowwise_kernel, (down * across,),
            out, x, other, total, weight, bias, static_scale, scales, amax,
            rows, width, *x_steps, *other_steps, _step(weight), _step(bias), float(eps),
            tile.rows, tile.block, across > 1, norm, activation, gather_amax, *quantizer,
            num_warps=tile.warps, maxnreg=tile.registers,
        )  # fmt: skip


def _as_matrix(tensor: Tensor | None, rows: int, width: int) -> tuple[Any, ...]:
    """A tensor with its row and column steps. It is copied only if its rows are unevenly spaced."""
    if tensor is None:
        return None, 0, 0
    if tensor.is_contiguous():
        return tensor, width, 1
    matrix = tensor.reshape(rows, width)
    return matrix, *matrix.stride()


def _step(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.stride(0)
