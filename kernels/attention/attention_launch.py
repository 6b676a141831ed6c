"""Launches flash attention on operands of any rank, with the scratch tensors that it needs."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..launch import (
    Launcher,
    Passing,
    allocator,
    broadcast_steps,
    can_use_gluon,
    describing,
    do_nothing,
    is_aligned,
    is_hopper,
    multiprocessors,
    rearranging,
    through_dense,
)
from .attention_plan import MaskLayout, Problem, Scoring, plan_attention


def prepare(scoring: Scoring, out: Tensor, *operands: Any) -> Launcher:
    """Of query, key, value, mask and sinks. The last dimension of ``out`` is contiguous."""
    if out.numel() == 0:
        return do_nothing
    if operands[1].shape[-2] == 0:
        return lambda out, *_: out.zero_()
    # Several batch dimensions of a permuted result may not merge into one.
    if out.dim() > 4 and not out.is_contiguous():
        return through_dense(functools.partial(prepare, scoring), out, *operands)
    prepare_rank_4 = functools.partial(_prepare_rank_4, scoring)
    return rearranging(_as_rank_4, prepare_rank_4, out, *operands)


def _as_rank_4(*tensors: Any) -> tuple[Any, ...]:
    _, query, key, value, _, sinks = tensors
    if query.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]:
        return tensors
    batch = query.shape[:-3]

    def merged(tensor: Tensor) -> Tensor:
        matrices = (1, 1, 1, *tensor.shape)[-3:]
        return tensor.expand(*batch, *matrices).reshape(math.prod(batch), *matrices)

    return *(None if tensor is None else merged(tensor) for tensor in tensors[:-1]), sinks


def _prepare_rank_4(
    scoring: Scoring,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> Launcher:
    device = out.device
    sink_step = 0 if sinks is None else broadcast_steps(sinks.shape, sinks.stride(), 3)[0]
    plan = plan_attention(
        Problem(
            query.shape, value.shape, out.stride(), query.stride(), key.stride(), value.stride(),
            None if mask is None else MaskLayout(mask.shape, mask.stride(), mask.dtype),
            scoring, sink_step, query.dtype, is_hopper(device), multiprocessors(device),
            is_aligned(key) and is_aligned(value), can_use_gluon(device) and is_aligned(query),
        )
    )  # fmt: skip
    described = describing((out, query, key, value), plan.tma_blocks, plan.is_specialized)
    if plan.is_specialized:
        return Passing(lambda *tensors: described(*tensors[:4], tensors[5]), plan.main)
    if plan.survey is None and plan.combine is None:
        return Passing(lambda *tensors: described(*tensors, None, None), plan.main)
    if plan.combine is not None:
        new_partial = allocator(out.new_empty(plan.partial_shape, dtype=torch.float32))
        new_stats = allocator(out.new_empty((*plan.partial_shape[:-1], 2), dtype=torch.float32))

    def launch(out: Tensor, query: Tensor, key: Any, value: Any, mask: Any, sinks: Any) -> None:
        survey = None
        if plan.survey is not None:
            survey = out.new_zeros(plan.survey_size, dtype=torch.int32)
            plan.survey(survey, mask)
        if plan.combine is None:
            plan.main(*described(out, query, key, value, mask, sinks, survey, None))
        else:
            partial, stats = new_partial(), new_stats()
            plan.main(*described(partial, query, key, value, mask, sinks, survey, stats))
            plan.combine(out, partial, stats)

    return launch
