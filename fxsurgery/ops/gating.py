"""``gated`` and ``gated_quantize``: activation(gate) x up, as in SwiGLU and GeGLU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.custom_op import define_op
from fxsurgery.ops.layout import empty_rows
from fxsurgery.ops.preconditions import checked, choice_unfit, device_unfit, rows_unfit
from fxsurgery.ops.quantization import (
    Quantized,
    empty_quantized,
    quantize_reference,
    quantize_rows,
    quantize_unfit,
)

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def gated_unfit(gate: Tensor, up: Tensor, activation: str) -> str | None:
    """Why ``gated`` cannot take these operands, or None if it can."""
    return (
        choice_unfit("the activation", activation, list(_ACTIVATIONS))
        or rows_unfit(gate=gate, up=up)
        or device_unfit(gate, up)
    )


def gated_quantize_unfit(
    gate: Tensor, up: Tensor, scale: Tensor | None, activation: str, scheme: str
) -> str | None:
    """Why ``gated_quantize`` cannot take these operands, or None if it can."""
    return gated_unfit(gate, up, activation) or quantize_unfit(gate, scale, scheme)


def _gated_reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _ACTIVATIONS[activation](gate) * up


@checked(gated_unfit)
def _gated_kernel(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    from fxsurgery.kernels.rowwise_launch import transform_rows

    out = empty_rows(gate)
    transform_rows(out, gate, up=up, activation=activation)
    return out


gated = define_op(
    "gated(Tensor gate, Tensor up, str activation) -> Tensor",
    reference=_gated_reference,
    kernel=_gated_kernel,
    fake=empty_rows,
    kernel_file="rowwise.py",
)


def _quantized_reference(
    gate: Tensor, up: Tensor, scale: Tensor | None, activation: str, scheme: str
) -> Quantized:
    return quantize_reference(_gated_reference(gate, up, activation), scale, scheme)


@checked(gated_quantize_unfit)
def _quantized_kernel(
    gate: Tensor, up: Tensor, scale: Tensor | None, activation: str, scheme: str
) -> Quantized:
    return quantize_rows(gate, scale, scheme, up=up, activation=activation)


gated_quantize = define_op(
    "gated_quantize(Tensor gate, Tensor up, Tensor? scale, str activation, str scheme)"
    " -> (Tensor, Tensor)",
    reference=_quantized_reference,
    kernel=_quantized_kernel,
    fake=lambda gate, up, scale, activation, scheme: empty_quantized(gate, scale, scheme),
    kernel_file="rowwise.py",
)
