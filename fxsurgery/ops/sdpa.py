"""``attention``: scaled dot-product attention without dropout."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fxsurgery.inspection.flops import attention_flops
from fxsurgery.kernels.launch import Launcher, Passing
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.layout import empty_in_order_of
from fxsurgery.ops.operands import Key, Mask, Query, Value
from fxsurgery.ops.preconditions import (
    FLOATS,
    broadcasts_to,
    check_device,
    check_floats,
    known,
    same_shape,
)

MAX_HEAD_SIZE = 256


def _reference(
    query: Query,
    key: Key,
    value: Value,
    mask: Mask | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    return attend(query, key, value, mask, None, 0 if is_causal else None, scale)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    behind: int | None,
    ahead: int | None,
    scale: float | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (_for_each_query_head(operand.to(wide), query) for operand in (key, value))
    scores = query.to(wide) @ key.transpose(-2, -1)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(mask.logical_not(), -math.inf)
    elif mask is not None:
        scores = scores + mask.to(wide)
    if behind is not None or ahead is not None:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        if ahead is not None:
            scores = scores.masked_fill(
                columns > (rows + ahead if ahead else rows)[:, None], -math.inf
            )
        if behind is not None:
            scores = scores.masked_fill(columns < (rows - behind)[:, None], -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).expand(*scores.shape[:-1], 1)], -1)
    sees_nothing = (scores != -math.inf).any(-1, keepdim=True).logical_not()
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0.0)
    return ((weights if sinks is None else weights[..., :-1]) @ value).to(query.dtype)


def _for_each_query_head(operand: Tensor, query: Tensor) -> Tensor:
    if query.dim() == 2 or known(operand.shape[-3] == query.shape[-3]):
        return operand
    *batch, heads, length, width = operand.shape
    repeated = operand.unsqueeze(-3).expand(*batch, heads, query.shape[-3] // heads, length, width)
    return repeated.clone(memory_format=torch.contiguous_format).flatten(-4, -3)


def _check(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> str | None:
    if not query.dtype == key.dtype == value.dtype:
        return f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}"
    if mask is not None and mask.dtype not in (torch.bool, *FLOATS):
        return f"the mask is {mask.dtype}; the kernel takes bool, bfloat16, float16 or float32"
    if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
        return f"the scale {scale} is not a finite constant"
    return (
        check_floats(query=query)
        or _check_shapes(query, key, value, mask)
        or check_device(query, key, value, mask)
    )


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    shapes = f"query {list(query.shape)}, key {list(key.shape)}, value {list(value.shape)}"
    if not query.dim() == key.dim() == value.dim() >= 2:
        return f"the operands need one rank, of 2 or more: {shapes}"
    for size in (query.shape[-1], value.shape[-1]):
        if not (known(size >= 1) and known(size <= MAX_HEAD_SIZE)):
            return f"head size {size} is not known to lie between 1 and {MAX_HEAD_SIZE}"
    if not known(query.shape[-1] == key.shape[-1]):
        return f"query and key differ in head size: {shapes}"
    if not same_shape(key.shape[-3:-1], value.shape[-3:-1]):
        return f"key and value differ in heads or length: {shapes}"
    if query.dim() > 2:
        heads, key_heads = query.shape[-3], key.shape[-3]
        if not (
            known(heads == key_heads) or (known(key_heads > 0) and known(heads % key_heads == 0))
        ):
            return f"the query's heads are not a multiple of the key's: {shapes}"
    if not all(broadcasts_to(operand.shape[:-3], query.shape[:-3]) for operand in (key, value)):
        return f"the batch sizes of key and value do not broadcast to the query's: {shapes}"
    scores = [*query.shape[:-1], key.shape[-2]]
    if mask is not None and not broadcasts_to(mask.shape, scores):
        return f"the mask {list(mask.shape)} does not broadcast to the scores {scores}"
    return None


def _prepare(out: Tensor, is_causal: bool, scale: float | None, **operands: Any) -> Launcher:
    from fxsurgery.kernels.attention import attention_launch, attention_plan

    scoring = attention_plan.Scoring(None, 0 if is_causal else None, scale, None)
    launcher = attention_launch.prepare(scoring, out, *operands.values(), None)
    return Passing(lambda *tensors: (*tensors, None), launcher)


attention = define_op(
    "attention",
    _reference,
    check=_check,
    outputs=lambda query, value: empty_in_order_of(query, value.shape[-1]),
    prepare=_prepare,
    flops=attention_flops,
    kernel_file="attention/flash.py",
)
