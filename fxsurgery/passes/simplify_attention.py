"""Say with flags what an attention call says with a mask or with repeated heads."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes import _masks
from fxsurgery.passes._reading import call_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, refuse, rule

SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _before_repeating(at: Cursor, repeated: Node) -> Node | None:
    """The heads that ``repeated`` holds several times each, side by side."""
    shape = at.value(repeated).shape
    if len(shape) < 3:
        return None
    if args := call_of(at, repeated, "repeat_interleave"):
        whole = isinstance(args["repeats"], int) and args["dim"] == len(shape) - 3
        return args["self"] if whole else None
    # Hugging Face's repeat_kv: x[:, :, None].expand(b, groups, times, s, d).reshape(b, -1, s, d)
    chain = [repeated]
    for name in ("reshape", "expand", "reshape"):
        if not (args := call_of(at, chain[-1], name)):
            return None
        chain.append(at.graph.source(args["self"]))
    expanded, unsqueezed, heads = (at.value(node).shape for node in chain[1:])
    fits = (
        len(heads) == len(shape)
        and same_shape((*heads[:-3], *heads[-2:]), (*shape[:-3], *shape[-2:]))
        and same_shape(unsqueezed, (*heads[:-2], 1, *heads[-2:]))
        and same_shape(unsqueezed, (*expanded[:-3], 1, *expanded[-2:]))
    )
    return chain[-1] if fits else None


def _as_many_heads(at: Cursor, a: Node, b: Node) -> bool:
    return same_shape(at.value(a).shape[-3:-2], at.value(b).shape[-3:-2])


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


@rule(root=[SDPA, ops.attention])
def flags_for_mask_and_heads(at: Cursor) -> Proposal | None:
    options = dict(at.args)
    query, key, value = (options.pop(name) for name in ("query", "key", "value"))
    is_sdpa = "attn_mask" in options
    mask = given_mask = options.pop("attn_mask" if is_sdpa else "mask")

    doubt = None
    if mask is not None:
        try:
            means = _masks.meaning(at, mask, at.value(query).shape[-2], at.value(key).shape[-2])
        except _masks.Unproven as stop:
            doubt = f"the mask {mask.name} is not provably causal or all-true: {stop}"
        else:
            if is_sdpa and means == "causal":
                _masks.require_positive(options["scale"])
            mask, options["is_causal"] = None, options["is_causal"] or means == "causal"

    keys, values = _before_repeating(at, key), _before_repeating(at, value)
    if keys and values and _as_many_heads(at, keys, values) and _as_many_heads(at, query, key):
        key, value = keys, values
        options |= {"enable_gqa": True} if is_sdpa else {}
    elif mask is given_mask:
        return refuse(doubt) if doubt else None
    return at.replace(_sdpa if is_sdpa else ops.attention, query, key, value, mask, **options)


@make_pass
def simplify_attention() -> list[Rule]:
    """Turn provably causal masks into is_causal, and repeated key heads into enable_gqa."""
    return [flags_for_mask_and_heads]
