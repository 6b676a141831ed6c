"""Launches flash attention on operands of any rank, with the scratch tensors that it needs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .attention_plan import MaskLayout, Problem, plan_attention
from .launch import is_aligned, is_hopper, multiprocessors


def attend(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> None:
    """Fill ``out``, whose last dimension is contiguous. Operands have one rank, of 2 or more."""
    if out.numel() == 0:
        return
    if key.shape[-2] == 0:
        out.zero_()
        return
    dense = result = out
    if not (query.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]):
        # Several batch dimensions of a permuted result may not merge into one.
        if query.dim() > 4 and not out.is_contiguous():
            dense = out.new_empty(out.shape)
        batch = query.shape[:-3]
        mask = None if mask is None else _rank_4(mask, batch)
        out, query, key, value = (_rank_4(tensor, batch) for tensor in (dense, query, key, value))

    device = out.device
    plan = plan_attention(
        Problem(
            query.shape, value.shape, out.stride(), query.stride(), key.stride(), value.stride(),
            None if mask is None else MaskLayout(mask.shape, mask.stride(), mask.dtype),
            is_causal, scale, query.dtype, is_hopper(device), multiprocessors(device),
            is_aligned(key) and is_aligned(value),
        )
    )  # fmt: skip
    survey = None
    if plan.survey is not None:
        survey = out.new_zeros(plan.survey_size, dtype=torch.int32)
        plan.survey(survey, mask)
    sources: list[Any] = [key, value]
    for index, block in enumerate(plan.tma_blocks):
        sources[index] = TensorDescriptor.from_tensor(sources[index], block)
    if plan.combine is None:
        plan.main(out, query, *sources, mask, survey, None)
    else:
        partial = out.new_empty(plan.partial_shape, dtype=torch.float32)
        stats = partial.new_empty((*plan.partial_shape[:-1], 2))
        plan.main(partial, query, *sources, mask, survey, stats)
        plan.combine(out, partial, stats)
    if dense is not result:
        result.copy_(dense)


def _rank_4(tensor: Tensor, batch: torch.Size) -> Tensor:
    matrices = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *matrices).reshape(math.prod(batch), *matrices)
