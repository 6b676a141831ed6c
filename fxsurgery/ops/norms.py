"""RMSNorm and LayerNorm over the last dimension, with a residual add before or a quantise after.

``gain`` says how RMSNorm applies its weight:

- ``"after_cast"``: ``weight * normed.to(dtype)``, as in Llama and T5
- ``"before_cast"``: ``(normed * weight).to(dtype)``, as in ``F.rms_norm``
- ``"one_plus"``: ``(normed * (1 + weight.float())).to(dtype)``, as in Gemma
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.custom_op import CustomOp, define_op
from fxsurgery.ops.layout import empty_rows
from fxsurgery.ops.preconditions import (
    checked,
    choice_unfit,
    device_unfit,
    floats_unfit,
    known,
    rows_unfit,
    same_shape,
)
from fxsurgery.ops.quantization import (
    empty_quantized,
    quantize_reference,
    quantize_rows,
    quantize_unfit,
)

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


def _norm_kernel(x: Tensor, weight: Tensor | None, eps: float, gain: str, **stages: Any) -> Tensor:
    from fxsurgery.kernels.rowwise_launch import transform_rows

    out = empty_rows(x)
    transform_rows(out, x, norm=gain, weight=weight, eps=eps, **stages)
    return out


def _layer_kernel(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _norm_kernel(x, weight, eps, "layer", bias=bias)


def _quantized_kernel(
    x: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    eps: float,
    gain: str,
    scheme: str,
    **stages: Any,
) -> tuple[Tensor, Tensor]:
    return quantize_rows(x, scale, scheme, norm=gain, weight=weight, eps=eps, **stages)


def _after_add(norm: CustomOp, schema: str, unfit: Callable[..., str | None]) -> CustomOp:
    """``norm`` on ``x + residual``, with that sum as a last output."""
    quantizes = norm is rms_norm_quantize

    def with_sum(results: Any, total: Tensor) -> tuple[Tensor, ...]:
        return (*results, total) if quantizes else (results, total)

    def reference(x: Tensor, residual: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        total = x + residual
        return with_sum(norm.reference(total, *args, **kwargs), total)

    def fake(x: Tensor, residual: Tensor, *args: Any) -> tuple[Tensor, ...]:
        results = empty_quantized(x, None, args[-1]) if quantizes else empty_rows(x)
        return with_sum(results, empty_rows(x))

    @checked(unfit)
    def kernel(x: Tensor, residual: Tensor, *args: Any) -> tuple[Tensor, ...]:
        total = empty_rows(x)
        run: Callable[..., Any] = _quantized_kernel if quantizes else _norm_kernel
        return with_sum(run(x, *args, residual=residual, total=total), total)

    return define_op(
        schema, reference=reference, kernel=kernel, fake=fake, kernel_file="rowwise.py"
    )


layer_norm = define_op(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    reference=_layer_reference,
    kernel=checked(layer_norm_unfit)(_layer_kernel),
    fake=empty_rows,
    kernel_file="rowwise.py",
)
rms_norm = define_op(
    "rms_norm(Tensor x, Tensor? weight, float eps, str gain) -> Tensor",
    reference=_rms_reference,
    kernel=checked(rms_norm_unfit)(_norm_kernel),
    fake=empty_rows,
    kernel_file="rowwise.py",
)
rms_norm_quantize = define_op(
    "rms_norm_quantize(Tensor x, Tensor? weight, Tensor? scale, float eps, str gain, str scheme)"
    " -> (Tensor, Tensor)",
    reference=_quantized_reference,
    kernel=checked(rms_norm_quantize_unfit)(_quantized_kernel),
    fake=lambda x, weight, scale, eps, gain, scheme: empty_quantized(x, scale, scheme),
    kernel_file="rowwise.py",
)
add_rms_norm = _after_add(
    rms_norm,
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, str gain)"
    " -> (Tensor, Tensor)",
    add_rms_norm_unfit,
)
add_rms_norm_quantize = _after_add(
    rms_norm_quantize,
    "add_rms_norm_quantize(Tensor x, Tensor residual, Tensor? weight, Tensor? scale, float eps,"
    " str gain, str scheme) -> (Tensor, Tensor, Tensor)",
    add_rms_norm_quantize_unfit,
)
