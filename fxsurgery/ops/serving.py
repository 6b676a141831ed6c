"""Operators that write into a given result, as serving engines spell SwiGLU and FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.kernels.launch import through_dense
from fxsurgery.ops.custom_op import CustomOp
from fxsurgery.ops.gating import gated
from fxsurgery.ops.launching import Run, define_builtin
from fxsurgery.ops.preconditions import device_unfit, known, rows_unfit, same_shape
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

    def tensors(result: Tensor, input: Tensor, scale: Tensor | None = None) -> tuple[Any, ...]:
        operands = _halves(input) if packed else (input, None)
        return result, *operands, None, None, None, scale, None

    def prepare(result: Tensor, input: Tensor, scale: Tensor | None = None) -> Run:
        from fxsurgery.kernels import rowwise_launch

        if not result.is_contiguous():
            return through_dense(prepare, result, input, scale)
        stages = rowwise_launch.Stages(
            activation="silu" if packed else None, scheme=None if scale is None else _SCHEME
        )
        fill = rowwise_launch.prepare(stages, *tensors(result, input, scale))
        return lambda *args: fill(*tensors(*args))

    return define_builtin(
        schema,
        reference=reference,
        unfit=unfit,
        prepare=prepare,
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
