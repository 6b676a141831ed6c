"""``quantize``, and the parts that every operator ending in a quantisation shares."""

from __future__ import annotations

import torch
from torch import Tensor

from fxsurgery.ops.operands import Scale, Scheme
from fxsurgery.ops.preconditions import (
    ADA,
    AMPERE,
    OperandError,
    check_device,
    check_floats,
    check_rows,
    known,
)
from fxsurgery.ops.rows import define_row_op
from fxsurgery.ops.scheme import QuantScheme

Quantized = tuple[Tensor, Tensor]


def check_quantize(x: Tensor, scale: Tensor | None, scheme: str) -> str | None:
    how = QuantScheme.parse(scheme)
    if reason := check_rows(x=x) or check_floats(scale=scale):
        return reason
    if (scale is not None) != (how.scaling == "static"):
        return f"a scale goes with a static scheme and with no other, and this one is {scheme!r}"
    if scale is not None and not known(scale.numel() == 1):
        return f"a static scale is one number, and this one has shape {list(scale.shape)}"
    if how.group_size and not known(x.shape[-1] % how.group_size == 0):
        return f"the row length {x.shape[-1]} is not known to be a multiple of {how.group_size}"
    return check_device(x, scale, needs=AMPERE if how.dtype == torch.int8 else ADA)


def quantize_reference(x: Tensor, scale: Scale | None, scheme: Scheme) -> Quantized:
    how = QuantScheme.parse(scheme)
    if scale is None and how.scaling == "static":
        raise OperandError(f"The scheme {scheme!r} is static. Pass its scale.")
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


quantize = define_row_op("quantize", quantize_reference, check=check_quantize)
