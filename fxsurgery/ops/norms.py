"""RMSNorm and LayerNorm over the last dimension, with a residual add before or a quantise after.

``gain`` says how RMSNorm applies its weight:

- ``"after_cast"``: ``weight * normed.to(dtype)``, as in Llama and T5
- ``"before_cast"``: ``(normed * weight).to(dtype)``, as in ``F.rms_norm``
- ``"one_plus"``: ``(normed * (1 + weight.float())).to(dtype)``, as in Gemma
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.preconditions import (
    choice_unfit,
    device_unfit,
    floats_unfit,
    known,
    rows_unfit,
    same_shape,
)
from fxsurgery.ops.quantization import quantize_reference, quantize_unfit
from fxsurgery.ops.rows import define_row_op

MAX_WIDTH = 32768  # a row stays in registers
_GAINS = ("after_cast", "before_cast", "one_plus")


def layer_norm_unfit(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> str | None:
    """Why ``layer_norm`` cannot take these operands, or None if it can."""
    if reason := rows_unfit(x=x) or floats_unfit(weight=weight, bias=bias):
        return reason
    if not known(x.shape[-1] <= MAX_WIDTH):
        return f"the row length {x.shape[-1]} is not known to be at most {MAX_WIDTH}"
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and not same_shape(vector.shape, x.shape[-1:]):
            return f"the {name} has shape {list(vector.shape)}, not [{x.shape[-1]}]"
    if not (isinstance(eps, int | float) and math.isfinite(eps)):
        return f"eps is {eps}, not a finite constant"
    return device_unfit(x, weight, bias)


def rms_norm_unfit(x: Tensor, weight: Tensor | None, eps: float, gain: str) -> str | None:
    """Why ``rms_norm`` cannot take these operands, or None if it can."""
    if gain == "after_cast" and weight is not None and weight.dtype != x.dtype:
        return f"the weight is {weight.dtype} and multiplies {x.dtype} values after their cast"
    return choice_unfit("gain", gain, _GAINS) or layer_norm_unfit(x, weight, None, eps)


def add_rms_norm_unfit(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, gain: str
) -> str | None:
    """Why ``add_rms_norm`` cannot take these operands, or None if it can."""
    reason = rows_unfit(x=x, residual=residual) or device_unfit(x, residual)
    return reason or rms_norm_unfit(x, weight, eps, gain)


def rms_norm_quantize_unfit(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, eps: float, gain: str, scheme: str
) -> str | None:
    """Why ``rms_norm_quantize`` cannot take these operands, or None if it can."""
    return rms_norm_unfit(x, weight, eps, gain) or quantize_unfit(x, scale, scheme)


def add_rms_norm_quantize_unfit(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    eps: float,
    gain: str,
    scheme: str,
) -> str | None:
    """Why ``add_rms_norm_quantize`` cannot take these operands, or None if it can."""
    return add_rms_norm_unfit(x, residual, weight, eps, gain) or quantize_unfit(x, scale, scheme)


def _rms_reference(x: Tensor, weight: Tensor | None, eps: float, gain: str) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if gain == "after_cast":
        return weight * normed.to(x.dtype)
    weight = weight.to(wide.dtype)
    return (normed * (1.0 + weight if gain == "one_plus" else weight)).to(x.dtype)


def _layer_reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if vector is None else vector.to(wide) for vector in (weight, bias))
    return F.layer_norm(x.to(wide), x.shape[-1:], weight, bias, eps).to(x.dtype)


def _quantized_reference(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, eps: float, gain: str, scheme: str
) -> tuple[Tensor, Tensor]:
    return quantize_reference(_rms_reference(x, weight, eps, gain), scale, scheme)


def _added_reference(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, gain: str
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_reference(total, weight, eps, gain), total


def _added_quantized_reference(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    eps: float,
    gain: str,
    scheme: str,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = _added_reference(x, residual, weight, eps, gain)
    return *quantize_reference(normed, scale, scheme), total


layer_norm = define_row_op(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    reference=_layer_reference,
    unfit=layer_norm_unfit,
    norm="layer",
)
rms_norm = define_row_op(
    "rms_norm(Tensor x, Tensor? weight, float eps, str gain) -> Tensor",
    reference=_rms_reference,
    unfit=rms_norm_unfit,
)
rms_norm_quantize = define_row_op(
    "rms_norm_quantize(Tensor x, Tensor? weight, Tensor? scale, float eps, str gain, str scheme)"
    " -> (Tensor, Tensor)",
    reference=_quantized_reference,
    unfit=rms_norm_quantize_unfit,
)
add_rms_norm = define_row_op(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, str gain)"
    " -> (Tensor, Tensor)",
    reference=_added_reference,
    unfit=add_rms_norm_unfit,
)
add_rms_norm_quantize = define_row_op(
    "add_rms_norm_quantize(Tensor x, Tensor residual, Tensor? weight, Tensor? scale, float eps,"
    " str gain, str scheme) -> (Tensor, Tensor, Tensor)",
    reference=_added_quantized_reference,
    unfit=add_rms_norm_quantize_unfit,
)
