"""Say with flags what an attention call says with a mask or with repeated heads."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir.nodes import shape_of
from fxsurgery.passes import _masks
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, refuse, rule

SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _before_repeating(at: Cursor, repeated: Node) -> Node | None:
    """The heads that ``repeated`` holds several times each, side by side."""
    graph = at.graph
    call, shape = graph.call(graph.source(repeated)), shape_of(at.value(repeated))
    if len(shape) < 3:
        return None
    if call.name == "repeat_interleave":
        whole = isinstance(call.args["repeats"], int) and call.args["dim"] == len(shape) - 3
        return call.args["self"] if whole else None
    # Hugging Face's repeat_kv: x[:, :, None].expand(b, groups, times, s, d).reshape(b, -1, s, d)
    chain = [graph.source(repeated)]
    for name in ("reshape", "expand", "reshape"):
        if graph.call(chain[-1]).name != name:
            return None
        chain.append(graph.source(graph.call(chain[-1]).args["self"]))
    expanded, unsqueezed, heads = (shape_of(at.value(node)) for node in chain[1:])
    fits = (
        len(heads) == len(shape)
        and (*heads[:-3], *heads[-2:]) == (*shape[:-3], *shape[-2:])
        and unsqueezed == (*heads[:-2], 1, *heads[-2:])
        and (*expanded[:-3], 1, *expanded[-2:]) == unsqueezed
    )
    return chain[-1] if fits else None


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


@rule(root=[SDPA, ops.attention.overload])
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
            mask, options["is_causal"] = None, options["is_causal"] or means == "causal"

    keys, values = _before_repeating(at, key), _before_repeating(at, value)
    grouped = (
        keys is not None
        and values is not None
        and shape_of(at.value(keys))[-3] == shape_of(at.value(values))[-3]
        and shape_of(at.value(query))[-3:-2] == shape_of(at.value(key))[-3:-2]
    )
    if grouped:
        key, value = keys, values
        options |= {"enable_gqa": True} if is_sdpa else {}
    elif mask is given_mask:
        return refuse(doubt) if doubt else None
    return at.replace(_sdpa if is_sdpa else ops.attention, query, key, value, mask, **options)


@make_pass
def simplify_attention() -> list[Rule]:
    """Turn provably causal masks into is_causal, and repeated key heads into enable_gqa."""
    return [flags_for_mask_and_heads]
