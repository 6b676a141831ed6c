"""``gated`` and ``gated_quantize``: activation(gate) x up, as in SwiGLU and GeGLU."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fxsurgery.ops.preconditions import choice_unfit, device_unfit, rows_unfit
from fxsurgery.ops.quantization import Quantized, quantize_reference, quantize_unfit
from fxsurgery.ops.rows import define_row_op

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


def _quantized_reference(
    gate: Tensor, up: Tensor, scale: Tensor | None, activation: str, scheme: str
) -> Quantized:
    return quantize_reference(_gated_reference(gate, up, activation), scale, scheme)


gated = define_row_op(
    "gated(Tensor gate, Tensor up, str activation) -> Tensor",
    reference=_gated_reference,
    unfit=gated_unfit,
)
gated_quantize = define_row_op(
    "gated_quantize(Tensor gate, Tensor up, Tensor? scale, str activation, str scheme)"
    " -> (Tensor, Tensor)",
    reference=_quantized_reference,
    unfit=gated_quantize_unfit,
)
