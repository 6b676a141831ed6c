"""Launches flash attention on operands of any rank, with the scratch tensors that it needs."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .attention_plan import MaskLayout, Problem, plan_attention
from .launch import (
    Fill,
    allocator,
    describer,
    do_nothing,
    is_aligned,
    is_hopper,
    multiprocessors,
    rearranging,
    through_dense,
)


def prepare(is_causal: bool, scale: float | None, out: Tensor, *operands: Any) -> Fill:
    """The operands are query, key, value and mask. The last dimension of ``out`` is contiguous."""
    if out.numel() == 0:
        return do_nothing
    if operands[1].shape[-2] == 0:
        return lambda out, *_: out.zero_()
    # Several batch dimensions of a permuted result may not merge into one.
    if out.dim() > 4 and not out.is_contiguous():
        return through_dense(functools.partial(prepare, is_causal, scale), out, *operands)
    prepare_rank_4 = functools.partial(_prepare_rank_4, is_causal, scale)
    return rearranging(_as_rank_4, prepare_rank_4, out, *operands)


def _as_rank_4(*tensors: Any) -> tuple[Any, ...]:
    _, query, key, value, _ = tensors
    if query.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]:
        return tensors
    batch = query.shape[:-3]

    def merged(tensor: Tensor) -> Tensor:
        matrices = (1, 1, 1, *tensor.shape)[-3:]
        return tensor.expand(*batch, *matrices).reshape(math.prod(batch), *matrices)

    return tuple(None if tensor is None else merged(tensor) for tensor in tensors)


def _prepare_rank_4(
    is_causal: bool,
    scale: float | None,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Fill:
    device = out.device
    plan = plan_attention(
        Problem(
            query.shape, value.shape, out.stride(), query.stride(), key.stride(), value.stride(),
            None if mask is None else MaskLayout(mask.shape, mask.stride(), mask.dtype),
            is_causal, scale, query.dtype, is_hopper(device), multiprocessors(device),
            is_aligned(key) and is_aligned(value),
        )
    )  # fmt: skip
    if plan.tma_blocks:
        describe_key, describe_value = map(describer, (key, value), plan.tma_blocks)
    if plan.combine is not None:
        new_partial = allocator(out.new_empty(plan.partial_shape, dtype=torch.float32))
        new_stats = allocator(out.new_empty((*plan.partial_shape[:-1], 2), dtype=torch.float32))

    def fill(out: Tensor, query: Tensor, key: Any, value: Any, mask: Tensor | None) -> None:
        survey = None
        if plan.survey is not None:
            survey = out.new_zeros(plan.survey_size, dtype=torch.int32)
            plan.survey(survey, mask)
        if plan.tma_blocks:
            key, value = describe_key(key), describe_value(value)
        if plan.combine is None:
            plan.main(out, query, key, value, mask, survey, None)
        else:
            partial, stats = new_partial(), new_stats()
            plan.main(partial, query, key, value, mask, survey, stats)
            plan.combine(out, partial, stats)

    return fill
