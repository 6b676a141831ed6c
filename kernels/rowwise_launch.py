"""Chooses tiles for the row-wise kernel and launches it. The number of rows never recompiles it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .launch import Launch, ceil_div, is_hopper, power_of_2, remembered
from .rowwise import rowwise_kernel

WIDEST_ROW_IN_REGISTERS = 32768


class Tile(NamedTuple):
    rows: int
    block: int
    warps: int
    registers: int | None = None


def choose_tile(width: int, whole_rows: bool) -> Tile:
    block = power_of_2(width)
    if whole_rows:
        rows = max(2048 // block, 1)
        warps = min(max(rows * block // 1024, 4), 32)
        # With more registers, a multiprocessor has room for one row only, and waits for its loads.
        return Tile(rows, block, warps, 64 if warps == 16 else None)
    block = min(block, 2048)
    while block > 256 and -width % block > width // 8:  # too much of the last tile would idle
        block //= 2
    return Tile(2048 // block, block, 4)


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
    steps = (*x_steps, *other_steps, _step(weight), _step(bias))
    launches, amax_count = _plan(
        rows, width, steps, eps, norm, activation, scheme, is_hopper(x.device)
    )
    amax = None if amax_count is None else x.new_zeros(amax_count, dtype=torch.int32)
    for launch in launches:
        launch(out, x, other, total, weight, bias, static_scale, scales, amax)


@remembered
def _plan(
    rows: int,
    width: int,
    steps: tuple[int, ...],
    eps: float,
    norm: str | None,
    activation: str | None,
    scheme: Any,
    hopper: bool,
) -> tuple[list[Launch], int | None]:
    """The launches, and how many maxima the first gathers for the second, if there are two."""
    quantizer = _quantizer(scheme)
    scaling = quantizer[0]
    whole_rows = norm is not None or (scaling == "token" and width <= WIDEST_ROW_IN_REGISTERS)
    tile = choose_tile(max(width, 128 if scaling == "group128" else 1), whole_rows)
    amax_count = {"tensor": 1, "token": None if whole_rows else rows}.get(scaling)
    # An empty input still has a scale to write, so there is always one program.
    down = (ceil_div(rows, tile.rows) or 1) if isinstance(rows, int) else rows // tile.rows + 1
    across = ceil_div(width, tile.block) or 1
    # As a float it is no constant to Triton, so that each layer's does not compile again.
    zero_point = 0.0 if scheme is None else float(scheme.zero_point)
    launches = [
        Launch(
            rowwise_kernel, (down * across,), rows, width, *steps, float(eps), zero_point,
            tile.rows, tile.block, across > 1, norm, activation, gather_amax, hopper, *quantizer,
            num_warps=tile.warps, maxnreg=tile.registers,
        )
        for gather_amax in ((False,) if amax_count is None else (True, False))
    ]  # fmt: skip
    return launches, amax_count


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
