"""RMSNorm and LayerNorm over the last dimension, with a residual add before or a quantise after.

``gain`` says how RMSNorm applies its weight:

- ``"after_cast"``: ``weight * normed.to(dtype)``, as in Llama and T5
- ``"before_cast"``: ``(normed * weight).to(dtype)``, as in ``F.rms_norm``
- ``"one_plus"``: ``(normed * (1 + weight.float())).to(dtype)``, as in Gemma
"""

from __future__ import annotations

import math
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.operands import Bias, Residual, Scale, Scheme, Weight
from fxsurgery.ops.preconditions import (
    check_choice,
    check_device,
    check_floats,
    check_rows,
    known,
    same_shape,
)
from fxsurgery.ops.quantization import check_quantize, quantize_reference
from fxsurgery.ops.rows import define_row_op

MAX_WIDTH = 32768  # a row stays in registers
Gain = Literal["after_cast", "before_cast", "one_plus"]


def check_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> str | None:
    if reason := check_rows(x=x) or check_floats(weight=weight, bias=bias):
        return reason
    if not known(x.shape[-1] <= MAX_WIDTH):
        return f"the row length {x.shape[-1]} is not known to be at most {MAX_WIDTH}"
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and not same_shape(vector.shape, x.shape[-1:]):
            return f"the {name} has shape {list(vector.shape)}, not [{x.shape[-1]}]"
    if not (isinstance(eps, int | float) and math.isfinite(eps)):
        return f"eps is {eps}, not a finite constant"
    return check_device(x, weight, bias)


def check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, gain: str) -> str | None:
    if gain == "after_cast" and weight is not None and weight.dtype != x.dtype:
        return f"the weight is {weight.dtype} and multiplies {x.dtype} values after their cast"
    return check_choice("gain", gain, get_args(Gain)) or check_layer_norm(x, weight, None, eps)


def check_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, gain: str
) -> str | None:
    reason = check_rows(x=x, residual=residual) or check_device(x, residual)
    return reason or check_rms_norm(x, weight, eps, gain)


def check_rms_norm_quantize(
    x: Tensor, weight: Tensor | None, scale: Tensor | None, eps: float, gain: str, scheme: str
) -> str | None:
    return check_rms_norm(x, weight, eps, gain) or check_quantize(x, scale, scheme)


def check_add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    eps: float,
    gain: str,
    scheme: str,
) -> str | None:
    return check_add_rms_norm(x, residual, weight, eps, gain) or check_quantize(x, scale, scheme)


def _rms_reference(x: Tensor, weight: Weight | None, eps: float, gain: Gain) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if gain == "after_cast":
        return weight * normed.to(x.dtype)
    weight = weight.to(wide.dtype)
    return (normed * (1.0 + weight if gain == "one_plus" else weight)).to(x.dtype)


def _layer_reference(x: Tensor, weight: Weight | None, bias: Bias | None, eps: float) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if vector is None else vector.to(wide) for vector in (weight, bias))
    return F.layer_norm(x.to(wide), x.shape[-1:], weight, bias, eps).to(x.dtype)


def _quantized_reference(
    x: Tensor, weight: Weight | None, scale: Scale | None, eps: float, gain: Gain, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    return quantize_reference(_rms_reference(x, weight, eps, gain), scale, scheme)


def _added_reference(
    x: Tensor, residual: Residual, weight: Weight | None, eps: float, gain: Gain
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_reference(total, weight, eps, gain), total


def _added_quantized_reference(
    x: Tensor,
    residual: Residual,
    weight: Weight | None,
    scale: Scale | None,
    eps: float,
    gain: Gain,
    scheme: Scheme,
) -> tuple[Tensor, Tensor, Tensor]:
    normed, total = _added_reference(x, residual, weight, eps, gain)
    return *quantize_reference(normed, scale, scheme), total


def _added_layer_reference(
    x: Tensor, residual: Residual, weight: Weight | None, bias: Bias | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _layer_reference(total, weight, bias, eps), total


def _check_added_layer(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> str | None:
    reason = check_rows(x=x, residual=residual) or check_device(x, residual)
    return reason or check_layer_norm(x, weight, bias, eps)


def _modulated_reference(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _layer_reference(x, None, None, eps) * (1 + weight) + bias


def _check_modulated(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> str | None:
    if reason := check_layer_norm(x, None, None, eps) or check_rows(scale=weight, shift=bias):
        return reason
    wanted = (*x.shape[:1], *[1] * (x.dim() - 2), x.shape[-1])
    if x.dim() < 2 or weight.dtype != x.dtype or not same_shape(weight.shape, wanted):
        return f"the scale is {weight.dtype} {list(weight.shape)}, not {x.dtype} {list(wanted)}"
    return check_device(x, weight, bias)


add_layer_norm = define_row_op(
    "add_layer_norm", _added_layer_reference, check=_check_added_layer, norm="layer"
)
modulated_layer_norm = define_row_op(
    "modulated_layer_norm", _modulated_reference, check=_check_modulated, norm="modulated"
)
layer_norm = define_row_op("layer_norm", _layer_reference, check=check_layer_norm, norm="layer")
rms_norm = define_row_op("rms_norm", _rms_reference, check=check_rms_norm)
rms_norm_quantize = define_row_op(
    "rms_norm_quantize", _quantized_reference, check=check_rms_norm_quantize
)
add_rms_norm = define_row_op("add_rms_norm", _added_reference, check=check_add_rms_norm)
add_rms_norm_quantize = define_row_op(
    "add_rms_norm_quantize", _added_quantized_reference, check=check_add_rms_norm_quantize
)
