"""A site's inputs cut down to a few rows, for probes that only its weights make worth repeating."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.runtime.running import NodeError
from fxsurgery.verify.activations import takes_indices
from fxsurgery.verify.float64 import Float64
from fxsurgery.verify.sides import Sides

Cut = tuple[int, int, int]  # An axis from the end, its size, and how much of it stays.

_SMALL = 1 << 16
_ROWS = 32  # Kernels may ask for a multiple of 16.


def cuts_for(sides: Sides, values: Sequence[Any], device: torch.device) -> tuple[Cut, ...]:
    """Cuts on which both sides still run. Sizes that a graph spells out admit none."""
    activations = _activations(sides, values)
    largest = max((values[index] for index in activations), key=Tensor.numel, default=None)
    if largest is None or largest.numel() <= _SMALL or takes_indices(sides.new):
        return ()
    kept: tuple[Cut, ...] = ()
    for cut in _candidates(largest):
        if _both_run(sides, sliced(sides, values, (*kept, cut)), device):
            kept = (*kept, cut)
    return kept


def sliced(sides: Sides, values: Sequence[Any], cuts: Sequence[Cut]) -> list[Any]:
    result = list(values)
    for index in _activations(sides, values) if cuts else ():
        for axis, size, keep in cuts:
            if (x := result[index]).dim() >= -axis and x.shape[axis] == size:
                result[index] = x.narrow(axis, 0, keep)
        if values[index].is_contiguous():
            result[index] = result[index].contiguous()
    return result


def _activations(sides: Sides, values: Sequence[Any]) -> list[int]:
    constants = sides.step.before.constants
    return [
        index
        for index, node in enumerate(sides.needs)
        if isinstance(values[index], Tensor) and node.name not in constants
    ]


def _candidates(x: Tensor) -> Iterator[Cut]:
    leading = sorted(range(-x.dim(), -1), key=lambda axis: -x.shape[axis])
    for axis in leading:
        if x.shape[axis] > (keep := _ROWS if axis == leading[0] else 2):
            yield axis, x.shape[axis], keep


def _both_run(sides: Sides, values: Sequence[Any], device: torch.device) -> bool:
    """In float64, where references stand in for kernels that might read past the end."""
    runner, shapes = Float64(device, strict=True), []
    try:
        for side in (sides.old, sides.unfolded, sides.new):
            shapes.append(
                [getattr(x, "shape", ()) for x in side.run(runner, side.arguments(values))]
            )
    except NodeError:
        return False
    return shapes[0] == shapes[1] == shapes[2]
