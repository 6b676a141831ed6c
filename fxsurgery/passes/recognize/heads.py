"""Read an attention call, and the heads that it was given several times over."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize.key_ranges import KeyRange, as_operands, read_key_range
from fxsurgery.passes.recognize.reading import call_if_fit, call_of
from fxsurgery.passes.recognize.sdpa_call import unguarded
from fxsurgery.rewrite import Cursor, Proposal

SDPA = torch.ops.aten.scaled_dot_product_attention.default
ATTENTIONS = (SDPA, ops.attention, ops.structured_attention)


def unrepeated(at: Cursor, query: Node, key: Node, value: Node) -> tuple[Node, Node] | None:
    """The keys and values before each head was repeated for its group of queries."""
    keys, values = _before_repeating(at, key), _before_repeating(at, value)
    if keys and values and _as_many_heads(at, keys, values) and _as_many_heads(at, query, key):
        return keys, values
    return None


def as_decode_attention(at: Cursor, *, only_bounded: bool) -> Proposal | None:
    """For any of ``ATTENTIONS`` with one query in each row."""
    args = at.args
    query, key, value = args["query"], args["key"], args["value"]
    shape = at.value(query).shape
    has_band = args.get("is_causal") or args.get("ahead") is not None
    if len(shape) != 4 or not known(shape[2] == 1) or has_band or args.get("dropout_p"):
        return None
    query, mask = unguarded(at, query, args["attn_mask" if "attn_mask" in args else "mask"])
    within = read_key_range(at, mask, shape[0], at.value(key).shape[-2])
    if only_bounded and not (within.after or within.last):
        return None
    key, value = unrepeated(at, query, key, value) or (key, value)
    scoring = args["scale"], args.get("cap"), args.get("sinks")
    return at.replace(_attend, query, key, value, within, *scoring, share=True)


def _attend(query: Tensor, keys: Tensor, values: Tensor, within: KeyRange, *scoring: Any) -> Tensor:
    bounded = as_operands(within, keys.shape[-2])
    return call_if_fit(ops.decode_attention, query, keys, values, *bounded, *scoring)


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
