"""Choose each group's scale and zero point, round to them, and pack as ``ops/packing.py`` says."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery import ops
from fxsurgery.ops.packing import BLOCK_BYTES, CODES, Packed

_HIGHEST = {"int4": 15.0, "int8": 127.0, "fp8": 448.0}
_ELEMENTS_AT_ONCE = 1 << 24


class Format(NamedTuple):
    """``group`` terms share a scale, or with None a whole channel. ``block`` rotate together."""

    to: str
    group: int | None = None
    block: int | None = None

    def __str__(self) -> str:
        return self.to if self.group is None else f"{self.to}/{self.group}"


def _group_size(width: int, format: Format) -> int:
    block = BLOCK_BYTES * (2 if format.to == "int4" else 1)
    return width + -width % block if format.group is None or width <= format.group else format.group


def rotated(weight: Tensor, format: Format) -> Tensor:
    """In float32, so that only the codes round it."""
    wide = weight.float()
    return wide if format.block is None else ops.hadamard.reference(wide, format.block)


def grouped(weight: Tensor, format: Format) -> Tensor:
    """[..., channels, groups, terms] in float32, padded with zeros."""
    width = weight.shape[-1]
    group = _group_size(width, format)
    return F.pad(weight.float(), (0, -width % group)).unflatten(-1, (-1, group))


def extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def grid(low: Tensor, high: Tensor, to: str, dtype: torch.dtype) -> Tensor:
    """The ``scales`` that span those ranges. They are float32, with values that ``dtype`` holds."""
    top = _HIGHEST[to]
    scale = high / top - low / top if to == "int4" else torch.maximum(high, -low) / top
    # Neither a group of zeros nor float16's underflow may give a scale too small for its values.
    least = 2.0**-24 if dtype == torch.float16 else 2.0**-100
    scale = (scale + least).to(dtype).float()
    return torch.cat([scale, (-low / scale).round().clamp(0, top)], -1) if to == "int4" else scale


def rounded(values: Tensor, scales: Tensor, to: str) -> Tensor:
    """The nearest steps from zero, in float32. The last axis of ``scales`` is that of ``grid``."""
    steps, top = values / scales[..., :1], _HIGHEST[to]
    if to == "int4":
        return steps.round().clamp(-scales[..., 1:], top - scales[..., 1:])
    steps = steps.clamp(-top, top)
    return steps.round() if to == "int8" else steps.to(CODES[to]).float()


def packed(steps: Tensor, scales: Tensor, to: str, dtype: torch.dtype) -> Packed:
    if to == "int4":
        halves = (steps + scales[..., 1:]).flatten(-2).unflatten(-1, (-1, 2, BLOCK_BYTES))
        steps = halves[..., 0, :] + 16 * halves[..., 1, :]
    return Packed(steps.flatten(-2).to(CODES[to]).contiguous(), scales.to(dtype).contiguous())


def nearest(weight: Tensor, format: Format) -> Packed:
    """In pieces, since a vocabulary's weight would take gigabytes in float32."""
    pieces = []
    for piece in weight.split(max(1, _ELEMENTS_AT_ONCE // weight[0].numel())):
        groups = grouped(rotated(piece, format), format)
        scales = grid(*extremes(groups), format.to, weight.dtype)
        pieces.append(packed(rounded(groups, scales, format.to), scales, format.to, weight.dtype))
    return Packed(*map(torch.cat, zip(*pieces, strict=True)))


def _like_nearest(
    weight: Tensor, to: str, group: int | None, block: int | None
) -> tuple[Tensor, Tensor]:
    *channels, width = weight.shape
    size, halves = _group_size(width, Format(to, group)), 2 if to == "int4" else 1
    groups = (width + size - 1) // size
    codes = weight.new_empty((*channels, groups * size // halves), dtype=CODES[to])
    return codes, weight.new_empty((*channels, groups, halves))


# For replacements. As one operator it is traced at once, where its steps would take a second.
_LIBRARY = torch.library.Library("fxsurgery_trace", "FRAGMENT")
_LIBRARY.define("nearest(Tensor weight, str to, int? group, int? block) -> (Tensor, Tensor)")
_LIBRARY.impl(
    "nearest",
    lambda weight, *format: tuple(nearest(weight, Format(*format))),
    "CompositeExplicitAutograd",
)
torch.library.register_fake("fxsurgery_trace::nearest", _like_nearest, lib=_LIBRARY)
traced_nearest = torch.ops.fxsurgery_trace.nearest.default
