"""Attention of one query takes in the cache write before it, RoPE, and the norms of the heads."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.preconditions import broadcasts_to, known, same_shape
from fxsurgery.passes.fuse_rope import rotated
from fxsurgery.passes.recognize.heads import ATTENTIONS, as_decode_attention
from fxsurgery.passes.recognize.norms import read_norm_of_heads
from fxsurgery.passes.recognize.reading import call_if_fit, call_of, dtype_of
from fxsurgery.rewrite import Binding, Cursor, Proposal, rule


class _Write(NamedTuple):
    cache: Node
    position: Node
    new: Node


@rule(root=ATTENTIONS)
def one_query(at: Cursor) -> Proposal | None:
    """Its keys are split among programs."""
    return as_decode_attention(at, only_bounded=False)


@rule(root=ops.decode_attention)
def append_and_attend(at: Cursor) -> Proposal | None:
    """Over a cache in which one slot has just been written."""
    args = dict(at.args)
    query, written = args.pop("query"), [at.graph.source(args.pop(n)) for n in ("keys", "values")]
    keys, values = (_write(at, node) for node in written)
    if not (
        keys and values and keys.position is values.position and keys.cache is not values.cache
    ):
        return None
    key, shapes = keys.new, [at.value(each).shape for each in (query, keys.new)]
    turns = [_rope(at, each) for each in (query, key)]
    if turns[0] and turns[1] and turns[0][1:] == turns[1][1:]:
        (query, args["cos"], args["sin"]), key = turns[0], turns[1][0]
    norms = [read_norm_of_heads(at, each)[0] for each in (query, key)]
    if norms[0] and norms[1] and norms[0][2:] == norms[1][2:]:
        query, args["query_gain"], args["eps"], args["norm"] = norms[0]
        key, args["key_gain"] = norms[1][:2]
    caches = keys.cache, values.cache
    operands = query, key, values.new, *caches, keys.position
    proposal = at.replace(_appended, shapes, *operands, outputs=[at.node, *written], **args)
    return dataclasses.replace(proposal, writable=caches)


def _appended(shapes: Any, query: Tensor, key: Tensor, *others: Tensor, **options: Any) -> Any:
    heads = [each.reshape(shape) for each, shape in zip((query, key), shapes, strict=True)]
    return call_if_fit(ops.append_and_attend, *heads, *others, **options), *others[1:3]


def _write(at: Cursor, node: Node) -> _Write | None:
    if (args := call_of(at, node, "index_copy")) and args["dim"] in (2, -2):
        parts = args["self"], args["index"], args["source"]
    elif (args := call_of(at, node, "index_put")) and not args["accumulate"]:
        if [index is None for index in args["indices"]] != [True, True, False]:
            return None
        parts = args["self"], args["indices"][2], args["values"]
    else:
        return None
    write = _Write(*map(at.graph.source, parts))
    cache, position, new = (at.value(each).shape for each in write)
    is_one_slot = same_shape(position, [1]) and same_shape(new, (*cache[:2], 1, cache[3]))
    return write if is_one_slot else None


def _rope(at: Cursor, node: Node) -> tuple[Node, Node, Node] | None:
    if joined := call_of(at, node, "cat"):  # Phi-3 puts back the part that is not rotated: none.
        parts = [each for each in joined["tensors"] if not known(at.value(each).numel() == 0)]
        node = parts[0] if len(parts) == 1 and dtype_of(parts[0]) == dtype_of(node) else node
    found = call_of(at, node, ops.rope)
    if found is None and call_of(at, node, "add"):
        binding = at.match(rotated, node)
        found = dict(binding.values) if isinstance(binding, Binding) else None
    if found is None:
        return None
    x, cos, sin = (at.graph.source(found[name]) for name in ("x", "cos", "sin"))
    batch, _, _, size = at.value(node).shape
    for_all_heads = broadcasts_to(at.value(cos).shape, (batch, 1, 1, size))
    fits = ops.rope.unfit(*map(at.value, (x, cos, sin))) is None
    return (
        (x, cos, sin) if fits and for_all_heads and known(at.value(cos).shape[-1] == size) else None
    )
