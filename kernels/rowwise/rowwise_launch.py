"""Chooses tiles for the row-wise kernel and launches it. The number of rows never recompiles it."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import (
    Launch,
    Launcher,
    Passing,
    ceil_div,
    do_nothing,
    is_hopper,
    power_of_2,
    rearranging,
)
from .rows import rowwise_kernel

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


class Stages(NamedTuple):
    """What the kernel does, besides what the presence of a tensor says."""

    norm: str | None = None
    eps: float = 0.0
    activation: str | None = None
    scheme: Any = None


def prepare(stages: Stages, *tensors: Tensor | None) -> Launcher:
    """The tensors are the kernel's, up to ``scales``. Those that it writes are contiguous."""
    return rearranging(_as_matrices, functools.partial(_prepare_matrices, stages), *tensors)


def _as_matrices(out: Tensor, x: Tensor, other: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    """An operand is copied only if its rows are unevenly spaced."""
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    return out, x.reshape(shape), None if other is None else other.reshape(shape), *rest


def _prepare_matrices(
    stages: Stages,
    out: Tensor,
    x: Tensor,
    other: Tensor | None,
    total: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *_: Tensor | None,
) -> Launcher:
    norm, eps, activation, scheme = stages
    rows, width = x.shape[0], int(x.shape[1])
    steps = (*_steps(x, width), *_steps(other, width), _step(weight), _step(bias))
    samples = (1, 0, 0)
    if norm == "modulated" and weight is not None and bias is not None:
        if rows == 0:
            return do_nothing
        samples = (rows // weight.shape[0], weight.stride(0), bias.stride(0))
    quantizer = _quantizer(scheme)
    scaling = quantizer[0]
    whole_rows = norm is not None or (scaling == "token" and width <= WIDEST_ROW_IN_REGISTERS)
    tile = choose_tile(max(width, 128 if scaling == "group128" else 1), whole_rows)
    # An empty input still has a scale to write, so there is always one program.
    down = (ceil_div(rows, tile.rows) or 1) if isinstance(rows, int) else rows // tile.rows + 1
    across = ceil_div(width, tile.block) or 1
    # As a float it is no constant to Triton, so that each layer's does not compile again.
    zero_point = 0.0 if scheme is None else float(scheme.zero_point)
    gather, finish = (
        Launch(
            rowwise_kernel, (down * across,), rows, width, *steps, *samples,
            float(eps), zero_point,
            tile.rows, tile.block, across > 1, norm, activation, gathers, is_hopper(x.device),
            *quantizer, num_warps=tile.warps, maxnreg=tile.registers,
        )
        for gathers in (True, False)
    )  # fmt: skip
    maxima = {"tensor": 1, "token": None if whole_rows else rows}.get(scaling)
    if maxima is None:
        return Passing(lambda *tensors: (*tensors, None), finish)

    def launch(*tensors: Any) -> None:
        amax = tensors[0].new_zeros(maxima, dtype=torch.int32)
        gather(*tensors, amax)
        finish(*tensors, amax)

    return launch


def _steps(matrix: Tensor | None, width: int) -> tuple[Any, ...]:
    if matrix is None:
        return 0, 0
    return (width, 1) if matrix.is_contiguous() else matrix.stride()


def _step(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.stride(-1)
