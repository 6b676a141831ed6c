"""``structured_attention``: attention within a band, with capped scores and sinks."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from fxsurgery.inspection.flops import attention_flops
from fxsurgery.kernels.launch import Launcher
from fxsurgery.ops import sdpa
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.layout import empty_in_order_of
from fxsurgery.ops.operands import Key, Mask, Query, Value
from fxsurgery.ops.preconditions import broadcasts_to, check_device, check_floats, known


def _reference(
    query: Query,
    key: Key,
    value: Value,
    mask: Mask | None = None,
    behind: int | None = None,
    ahead: int | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    return sdpa.attend(query, key, value, mask, behind, ahead, scale, cap, sinks)


def _check(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    behind: int | None,
    ahead: int | None,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> str | None:
    if reason := sdpa.attention.unfit(query, key, value, mask, False, scale):
        return reason
    for reach in (behind, ahead):
        if reach is not None and not (isinstance(reach, int) and 0 <= reach < 2**30):
            return f"a band reaches {reach} keys, which is no constant from 0 to 2^30"
    if cap is not None and not (isinstance(cap, int | float) and 1e-30 < cap < math.inf):
        return f"the cap {cap} is not a positive constant"
    heads = query.shape[-3] if query.dim() > 2 else 1
    if sinks is not None and not (query.dim() > 2 and broadcasts_to(sinks.shape, (heads, 1, 1))):
        return f"the sinks are {list(sinks.shape)}, not [{heads}, 1, 1]"
    if sinks is not None and known(key.shape[-2] == 0):
        return "there are no keys beside the sinks"
    return check_floats(sinks=sinks) or check_device(query, sinks)


def _prepare(
    out: Tensor,
    behind: int | None,
    ahead: int | None,
    scale: float | None,
    cap: float | None,
    **operands: Any,
) -> Launcher:
    from fxsurgery.kernels.attention import attention_launch, attention_plan

    scoring = attention_plan.Scoring(behind, ahead, scale, cap)
    return attention_launch.prepare(scoring, out, *operands.values())


structured_attention = define_op(
    "structured_attention",
    _reference,
    check=_check,
    outputs=lambda query, value: empty_in_order_of(query, value.shape[-1]),
    prepare=_prepare,
    flops=attention_flops,
    kernel_file="attention/flash.py",
)
