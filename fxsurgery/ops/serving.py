"""Operators that write into a given result, as serving engines spell SwiGLU and FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ops.custom_op import CustomOp, define_op
from fxsurgery.ops.gating import gated
from fxsurgery.ops.preconditions import checked, device_unfit, known, rows_unfit, same_shape
from fxsurgery.ops.quantization import quantize_reference, quantize_unfit
from fxsurgery.ops.scheme import QuantScheme

_SCHEME = QuantScheme("fp8_e4m3", "static", reciprocal=True)


def silu_and_mul_unfit(result: Tensor, input: Tensor) -> str | None:
    """Why ``silu_and_mul`` cannot take these operands, or None if it can."""
    return _result_unfit(result, input, input.dtype, parts=2)


def static_scaled_fp8_quant_unfit(result: Tensor, input: Tensor, scale: Tensor) -> str | None:
    """Why ``static_scaled_fp8_quant`` cannot take these operands, or None if it can."""
    reason = _result_unfit(result, input, _SCHEME.dtype, parts=1)
    return reason or quantize_unfit(input, scale, str(_SCHEME))


def silu_and_mul_quant_unfit(result: Tensor, input: Tensor, scale: Tensor) -> str | None:
    """Why ``silu_and_mul_quant`` cannot take these operands, or None if it can."""
    reason = _result_unfit(result, input, _SCHEME.dtype, parts=2)
    return reason or quantize_unfit(input, scale, str(_SCHEME))


def _result_unfit(result: Tensor, input: Tensor, dtype: torch.dtype, parts: int) -> str | None:
    if reason := rows_unfit(input=input):
        return reason
    if result.dtype != dtype:
        return f"result is {result.dtype}, not {dtype}"
    if not known(input.shape[-1] % parts == 0):
        return f"the input's last size, {input.shape[-1]}, does not split into gate and up"
    shape = [*input.shape[:-1], input.shape[-1] // parts]
    if not same_shape(result.shape, shape):
        return f"result has shape {list(result.shape)}, not {shape}"
    return device_unfit(result, input)


def _halves(packed: Tensor) -> tuple[Tensor, Tensor]:
    width = packed.shape[-1] // 2
    return packed.narrow(-1, 0, width), packed.narrow(-1, width, width)


def _define(schema: str, unfit: Callable[..., str | None], *, packed: bool) -> CustomOp:
    def reference(result: Tensor, input: Tensor, scale: Tensor | None = None) -> None:
        values = gated.reference(*_halves(input), "silu") if packed else input
        result.copy_(
            values if scale is None else quantize_reference(values, scale, str(_SCHEME))[0]
        )

    @checked(unfit)
    def kernel(result: Tensor, input: Tensor, scale: Tensor | None = None) -> None:
        from fxsurgery.kernels.rowwise_launch import transform_rows

        stages: dict[str, Any] = {} if scale is None else {"scheme": _SCHEME, "static_scale": scale}
        if packed:
            input, up = _halves(input)
            stages.update(up=up, activation="silu")
        if result.is_contiguous():
            transform_rows(result, input, **stages)
        else:
            dense = result.new_empty(result.shape)
            transform_rows(dense, input, **stages)
            result.copy_(dense)

    return define_op(
        schema,
        reference=reference,
        kernel=kernel,
        fake=lambda result, input, scale=None: None,
        kernel_file="rowwise.py",
    )


silu_and_mul = _define(
    "silu_and_mul(Tensor(a!) result, Tensor input) -> ()", silu_and_mul_unfit, packed=True
)
static_scaled_fp8_quant = _define(
    "static_scaled_fp8_quant(Tensor(a!) result, Tensor input, Tensor scale) -> ()",
    static_scaled_fp8_quant_unfit,
    packed=False,
)
silu_and_mul_quant = _define(
    "silu_and_mul_quant(Tensor(a!) result, Tensor input, Tensor scale) -> ()",
    silu_and_mul_quant_unfit,
    packed=True,
)
