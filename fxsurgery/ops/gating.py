"""``gated`` and ``gated_quantize``: activation(gate) x up, as in SwiGLU and GeGLU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Literal

import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.operands import Gate, Role, Scale, Scheme, Up
from fxsurgery.ops.preconditions import check_choice, check_device, check_rows
from fxsurgery.ops.quantization import Quantized, check_quantize, quantize_reference
from fxsurgery.ops.rows import define_row_op

Activation = Annotated[Literal["silu", "gelu", "gelu_tanh"], Role("nonlinearity")]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def check_gated(gate: Tensor, up: Tensor, activation: str) -> str | None:
    return (
        check_choice("the activation", activation, list(_ACTIVATIONS))
        or check_rows(gate=gate, up=up)
        or check_device(gate, up)
    )


def check_gated_quantize(
    gate: Tensor, up: Tensor, scale: Tensor | None, activation: str, scheme: str
) -> str | None:
    return check_gated(gate, up, activation) or check_quantize(gate, scale, scheme)


def _gated_reference(gate: Gate, up: Up, activation: Activation) -> Tensor:
    return _ACTIVATIONS[activation](gate) * up


def _quantized_reference(
    gate: Gate, up: Up, scale: Scale | None, activation: Activation, scheme: Scheme
) -> Quantized:
    return quantize_reference(_gated_reference(gate, up, activation), scale, scheme)


gated = define_row_op("gated", _gated_reference, check=check_gated)
gated_quantize = define_row_op("gated_quantize", _quantized_reference, check=check_gated_quantize)
