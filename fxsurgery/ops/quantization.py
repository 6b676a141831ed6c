"""``quantize``, and the parts that every operator ending in a quantisation shares."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxsurgery.ops.custom_op import define_op
from fxsurgery.ops.preconditions import (
    ADA,
    AMPERE,
    checked,
    device_unfit,
    floats_unfit,
    known,
    rows_unfit,
)
from fxsurgery.ops.scheme import QuantScheme

Quantized = tuple[Tensor, Tensor]


def quantize_unfit(x: Tensor, scale: Tensor | None, scheme: str) -> str | None:
    """Why ``quantize`` cannot take these operands, or None if it can."""
    how = QuantScheme.parse(scheme)
    if reason := rows_unfit(x=x) or floats_unfit(scale=scale):
        return reason
    if (scale is not None) != (how.scaling == "static"):
        return f"a scale goes with a static scheme and with no other, and this one is {scheme!r}"
    if scale is not None and not known(scale.numel() == 1):
        return f"a static scale is one number, and this one has shape {list(scale.shape)}"
    if how.group_size and not known(x.shape[-1] % how.group_size == 0):
        return f"the row length {x.shape[-1]} is not known to be a multiple of {how.group_size}"
    return device_unfit(x, scale, needs=AMPERE if how.dtype == torch.int8 else ADA)


def quantize_reference(x: Tensor, scale: Tensor | None, scheme: str) -> Quantized:
    how = QuantScheme.parse(scheme)
    wide = torch.promote_types(x.dtype, torch.float32)
    if how.group_size:
        x = x.unflatten(-1, (x.shape[-1] // how.group_size, how.group_size))
    scale = _dynamic_scale(x, how, wide) if scale is None else scale.reshape(())
    scale = scale.to(wide)
    working = x.dtype if how.narrow_quotient else wide
    values, unit = x.to(working), scale.to(working)
    quotient = values * unit.reciprocal() if how.reciprocal else values / unit
    quotient = quotient.clamp(how.lowest - how.zero_point, how.highest - how.zero_point)
    if how.dtype == torch.int8:
        quotient = quotient.round().masked_fill(quotient != quotient, 0.0)
    codes = (quotient + how.zero_point if how.zero_point else quotient).to(how.dtype)
    return (codes.flatten(-2), scale.squeeze(-1)) if how.group_size else (codes, scale)


def _dynamic_scale(x: Tensor, how: QuantScheme, wide: torch.dtype) -> Tensor:
    magnitudes = x.abs() if how.narrow_scale else x.abs().to(wide)
    # amax refuses to reduce nothing, where sum gives the zero that is wanted.
    reduce = torch.sum if known(x.numel() == 0) else torch.amax
    if how.scaling == "tensor":
        amax = reduce(magnitudes, list(range(x.dim())))
    else:
        amax = reduce(magnitudes, [-1], keepdim=True)
    if how.amax_floor:
        amax = amax.clamp(min=how.amax_floor)
    scale = amax / (how.divisor or how.highest)
    return scale.clamp(min=how.scale_floor) if how.scale_floor else scale


def empty_quantized(x: Tensor, scale: Tensor | None, scheme: str) -> Quantized:
    how = QuantScheme.parse(scheme)
    shape: tuple[Any, ...] = ()
    if how.scaling == "token":
        shape = (*x.shape[:-1], 1)
    elif how.group_size:
        shape = (*x.shape[:-1], x.shape[-1] // how.group_size)
    return x.new_empty(x.shape, dtype=how.dtype), x.new_empty(shape, dtype=torch.float32)


def quantize_rows(x: Tensor, scale: Tensor | None, scheme: str, **stages: Any) -> Quantized:
    """Run the row kernel's ``stages`` on ``x`` and quantise what they give."""
    from fxsurgery.kernels.rowwise_launch import transform_rows

    codes, scales = empty_quantized(x, scale, scheme)
    how = QuantScheme.parse(scheme)
    transform_rows(codes, x, scheme=how, static_scale=scale, scales=scales, **stages)
    return codes, scales


quantize = define_op(
    "quantize(Tensor x, Tensor? scale, str scheme) -> (Tensor, Tensor)",
    reference=quantize_reference,
    kernel=checked(quantize_unfit)(quantize_rows),
    fake=empty_quantized,
    kernel_file="rowwise.py",
)
