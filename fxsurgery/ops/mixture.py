"""``experts`` and ``packed_experts``: each token through its chosen gated MLPs, weighted."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import shims
from fxsurgery.kernels.launch import Launcher, do_nothing, rearranging
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.epilogue import dense
from fxsurgery.ops.gating import Activation, gated
from fxsurgery.ops.packing import check_packed, dequantize
from fxsurgery.ops.preconditions import check_device, check_floats, known, same_shape

MOST_EXPERTS, MOST_CHOSEN = 1024, 32


def _reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    activation: Activation,
) -> Tensor:
    def through(rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        hidden: Tensor = gated.reference(*(rows @ gate_up.mT).chunk(2, -1), activation)
        return hidden @ down.mT

    if type(choices) is Tensor and not (choices.is_meta or shims.is_intercepted()):
        results = x.new_full((*choices.shape, x.shape[1]), torch.nan)
        for expert in range(len(down)):
            token, place = (choices == expert).nonzero(as_tuple=True)
            results[token, place] = through(x[token], gate_up[expert], down[expert])
    else:  # A trace has no sizes that depend on values, so every expert takes every token.
        tokens = torch.arange(x.shape[0], device=x.device)[:, None]
        results = through(x, gate_up, down)[choices, tokens]
    wide = torch.promote_types(x.dtype, torch.float32)
    return (results.to(wide) * weights.to(wide)[..., None]).sum(1).to(x.dtype)


def _check(
    x: Tensor, gate_up: Tensor, down: Tensor, choices: Tensor, weights: Tensor, activation: str
) -> str | None:
    if not x.dtype == gate_up.dtype == down.dtype or choices.dtype != torch.int64:
        return f"the operands are {x.dtype}, {gate_up.dtype}, {down.dtype} and {choices.dtype}"
    if (x.dim(), down.dim(), choices.dim()) != (2, 3, 2):
        return "it takes [tokens, width], [experts, width, inner] and [tokens, chosen]"
    experts, width, inner = down.shape
    if not same_shape((*gate_up.shape, x.shape[1]), (experts, 2 * inner, width, width)):
        return f"gate and up are {list(gate_up.shape)}, and down is {list(down.shape)}"
    if not (same_shape(choices.shape, weights.shape) and known(choices.shape[0] == x.shape[0])):
        return f"the choices are {list(choices.shape)}, and their weights {list(weights.shape)}"
    limits = (
        (experts, MOST_EXPERTS),
        (choices.shape[1], MOST_CHOSEN),
        (inner, 2**20),
        (width, 2**20),
    )
    if not all(known(size >= 1) and known(size <= most) for size, most in limits):
        return f"it takes 1 to {MOST_CHOSEN} of up to {MOST_EXPERTS} experts, none of them empty"
    reason = gated.unfit(x, x, activation) or check_floats(weights=weights)
    return reason or check_device(x, gate_up, down, choices, weights)


def _prepare(out: Tensor, activation: str, **operands: Tensor) -> Launcher:
    from fxsurgery.kernels.gemm import experts

    def arrange(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> Any:
        stacks = (each.contiguous() if each.itemsize == 1 else each for each in (gate_up, down))
        return out, dense(x), *stacks, *(each.contiguous() for each in others)

    if out.numel() == 0:
        return do_nothing
    return rearranging(
        arrange, functools.partial(experts.prepare, activation), out, *operands.values()
    )


experts = define_op(
    "experts",
    _reference,
    check=_check,
    outputs=lambda x: x.new_empty(x.shape),
    prepare=_prepare,
    flops=lambda choices, down: 6 * math.prod(choices) * math.prod(down[1:]),
    kernel_file="gemm/experts.py",
)


def _packed_reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    choices: Tensor,
    weights: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    activation: Activation,
) -> Tensor:
    first = dequantize.reference(gate_up, gate_up_scales, x.shape[1])
    second = dequantize.reference(down, down_scales, gate_up.shape[1] // 2)
    return _reference(x, first, second, choices, weights, activation)


def _check_packed(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    **others: Any,
) -> str | None:
    if (x.dim(), gate_up.dim()) != (2, 3):
        return "it takes [tokens, width], and stacks of codes"
    packed = (gate_up, gate_up_scales, x.shape[1]), (down, down_scales, gate_up.shape[1] // 2)
    if reason := check_packed(*packed[0], rank=3) or check_packed(*packed[1], rank=3):
        return reason
    first, second = (like.new_empty(()).expand(*codes.shape[:2], n) for codes, like, n in packed)
    return _check(x, first, second, **others)


packed_experts = define_op(
    "packed_experts",
    _packed_reference,
    check=_check_packed,
    outputs=lambda x: x.new_empty(x.shape),
    prepare=_prepare,
    flops=lambda x, gate_up, choices: 3 * math.prod(choices) * gate_up[1] * x[1],
    kernel_file="gemm/experts.py",
)
