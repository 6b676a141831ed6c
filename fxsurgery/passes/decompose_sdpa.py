"""Attention as primitive operators."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, rule


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    # Fused kernels keep scores in float32; in half precision they would round or overflow.
    dtype = query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    if enable_gqa:
        key, value = _repeat_heads(key, query.shape[-3]), _repeat_heads(value, query.shape[-3])
    scores = _cast(query, wide) @ _cast(key, wide).transpose(-2, -1)
    scores = scores / torch.sym_sqrt(query.shape[-1]) if scale is None else scores * scale

    if is_causal:
        rows = torch.arange(query.shape[-2], device=query.device).unsqueeze(-1)
        columns = torch.arange(key.shape[-2], device=query.device)
        scores = scores.masked_fill(columns > rows, -torch.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(attn_mask.logical_not(), -torch.inf)
    elif attn_mask is not None:
        scores = scores + _cast(attn_mask, wide)

    weights = scores.softmax(-1)
    if attn_mask is not None:
        # A query that may see no key gives zeros, where softmax gives NaN.
        sees_a_key = (scores != -torch.inf).any(-1, keepdim=True)
        weights = weights.masked_fill(sees_a_key.logical_not(), 0.0)
    if dropout_p:
        weights = F.dropout(weights, dropout_p, training=True)
    return _cast(weights @ _cast(value, wide), dtype)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, groups, length, size = x.shape
    if groups == heads:
        return x
    repeated = x.unsqueeze(-3).expand(*batch, groups, heads // groups, length, size)
    return repeated.reshape(*batch, heads, length, size)


@rule(root=torch.ops.aten.scaled_dot_product_attention.default)
def sdpa_to_primitives(at: Cursor) -> Proposal:
    return at.replace(attention, **at.args)


@make_pass
def decompose_sdpa() -> list[Rule]:
    """Spell attention out as products, masks and a softmax."""
    return [sdpa_to_primitives]
