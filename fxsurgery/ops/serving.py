"""Operators that write into a given result, as serving engines spell SwiGLU and FP8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.kernels.launch import Launcher, Passing, through_dense
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.gating import gated
from fxsurgery.ops.operands import Scale, Written
from fxsurgery.ops.preconditions import check_device, check_rows, known, same_shape
from fxsurgery.ops.quantization import check_quantize, quantize_reference
from fxsurgery.ops.rows import KERNEL_FILE
from fxsurgery.ops.scheme import QuantScheme

_SCHEME = QuantScheme("fp8_e4m3", "static", reciprocal=True)


def check_silu_and_mul(result: Tensor, input: Tensor) -> str | None:
    return _check_result(result, input, input.dtype, parts=2)


def check_static_scaled_fp8_quant(result: Tensor, input: Tensor, scale: Tensor) -> str | None:
    reason = _check_result(result, input, _SCHEME.dtype, parts=1)
    return reason or check_quantize(input, scale, str(_SCHEME))


def check_silu_and_mul_quant(result: Tensor, input: Tensor, scale: Tensor) -> str | None:
    reason = _check_result(result, input, _SCHEME.dtype, parts=2)
    return reason or check_quantize(input, scale, str(_SCHEME))


def _check_result(result: Tensor, input: Tensor, dtype: torch.dtype, parts: int) -> str | None:
    if reason := check_rows(input=input):
        return reason
    if result.dtype != dtype:
        return f"result is {result.dtype}, not {dtype}"
    if not known(input.shape[-1] % parts == 0):
        return f"the input's last size, {input.shape[-1]}, does not split into gate and up"
    shape = [*input.shape[:-1], input.shape[-1] // parts]
    if not same_shape(result.shape, shape):
        return f"result has shape {list(result.shape)}, not {shape}"
    return check_device(result, input)


def _halves(packed: Tensor) -> tuple[Tensor, Tensor]:
    width = packed.shape[-1] // 2
    return packed.narrow(-1, 0, width), packed.narrow(-1, width, width)


def _silu_and_mul(result: Written, input: Tensor) -> None:
    result.copy_(gated.reference(*_halves(input), "silu"))


def _static_scaled_fp8_quant(result: Written, input: Tensor, scale: Scale) -> None:
    result.copy_(quantize_reference(input, scale, str(_SCHEME))[0])


def _silu_and_mul_quant(result: Written, input: Tensor, scale: Scale) -> None:
    _static_scaled_fp8_quant(result, gated.reference(*_halves(input), "silu"), scale)


def _define(
    reference: Callable[..., None], check: Callable[..., str | None], *, packed: bool
) -> CustomOp:
    def tensors(result: Tensor, input: Tensor, scale: Tensor | None = None) -> tuple[Any, ...]:
        operands = _halves(input) if packed else (input, None)
        return result, *operands, None, None, None, scale, None

    def prepare(result: Tensor, input: Tensor, scale: Tensor | None = None) -> Launcher:
        from fxsurgery.kernels.rowwise import rowwise_launch

        if not result.is_contiguous():
            return through_dense(prepare, result, input, scale)
        stages = rowwise_launch.Stages(
            activation="silu" if packed else None, scheme=None if scale is None else _SCHEME
        )
        return Passing(tensors, rowwise_launch.prepare(stages, *tensors(result, input, scale)))

    return define_op(
        reference.__name__.removeprefix("_"),
        reference,
        check=check,
        outputs=lambda: None,
        prepare=prepare,
        kernel_file=KERNEL_FILE,
    )


silu_and_mul = _define(_silu_and_mul, check_silu_and_mul, packed=True)
static_scaled_fp8_quant = _define(
    _static_scaled_fp8_quant, check_static_scaled_fp8_quant, packed=False
)
silu_and_mul_quant = _define(_silu_and_mul_quant, check_silu_and_mul_quant, packed=True)
