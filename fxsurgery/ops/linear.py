"""``scaled_linear``: a linear layer on 8-bit activations and weights."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fxsurgery.kernels.launch import Launcher
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.operands import Bias, Codes, FastAccum, Matrix, MatrixScale, Scale
from fxsurgery.ops.preconditions import (
    ADA,
    AMPERE,
    FLOATS,
    check_device,
    check_floats,
    known,
    same_shape,
)

_MOST_INT8_TERMS = 2**17 - 1  # each is at most 2**14, and their sum is an int32


def _reference(
    codes: Codes,
    scale: Scale,
    weight_codes: Matrix,
    weight_scale: MatrixScale,
    bias: Bias | None,
    out_dtype: torch.dtype,
    fast_accum: FastAccum = True,
) -> Tensor:
    wide = torch.promote_types(torch.promote_types(scale.dtype, out_dtype), torch.float32)
    scale = scale.reshape(()) if known(scale.numel() == 1) else scale
    out = (codes.to(wide) @ weight_codes.to(wide).t()) * scale * weight_scale.flatten()
    return (out if bias is None else out + bias).to(out_dtype)


def _check(
    codes: Tensor,
    scale: Tensor,
    weight_codes: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> str | None:
    if codes.dtype != weight_codes.dtype or codes.dtype not in (torch.float8_e4m3fn, torch.int8):
        return f"the codes are {codes.dtype} and {weight_codes.dtype}, not both FP8 e4m3 or int8"
    if not scale.dtype == weight_scale.dtype == torch.float32:
        return f"the scales are {scale.dtype} and {weight_scale.dtype}, not float32"
    if out_dtype not in FLOATS:
        return f"out_dtype is {out_dtype}; the kernel gives bfloat16, float16 or float32"
    if codes.dim() == 0 or not same_shape(weight_codes.shape[1:], codes.shape[-1:]):
        return f"the weight {list(weight_codes.shape)} is not [N, K] for {list(codes.shape)} codes"
    outputs, terms = weight_codes.shape
    if codes.dtype == torch.int8 and not known(terms <= _MOST_INT8_TERMS):
        return f"a sum of {terms} int8 products may overflow int32"
    if not (known(scale.numel() == 1) or same_shape(scale.shape, [*codes.shape[:-1], 1])):
        return f"the scale {list(scale.shape)} is neither one number nor one for each token"
    per_channel = any(same_shape(weight_scale.shape, s) for s in ([outputs], [outputs, 1]))
    if not (per_channel or known(weight_scale.numel() == 1)):
        return f"the weight scale {list(weight_scale.shape)} is neither one number, [N] nor [N, 1]"
    if bias is not None and not same_shape(bias.shape, [outputs]):
        return f"the bias has shape {list(bias.shape)}, not [{outputs}]"
    needs = AMPERE if codes.dtype == torch.int8 else ADA
    return check_floats(bias=bias) or check_device(
        codes, scale, weight_codes, weight_scale, bias, needs=needs
    )


def _prepare(out: Tensor, out_dtype: torch.dtype, fast_accum: bool, **operands: Any) -> Launcher:
    from fxsurgery.kernels.gemm import scaled_matmul

    return scaled_matmul.prepare(fast_accum, out, *operands.values())


def _outputs(codes: Tensor, weight_codes: Tensor, out_dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], weight_codes.shape[0]), dtype=out_dtype)


scaled_linear = define_op(
    "scaled_linear",
    _reference,
    check=_check,
    outputs=_outputs,
    prepare=_prepare,
    flops=lambda codes, weight_codes: 2 * math.prod(codes) * weight_codes[0],
    kernel_file="gemm/scaled_matmul.py",
)
