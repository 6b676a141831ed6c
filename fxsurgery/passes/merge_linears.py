"""Projections of one input become one product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.recognize.linears import LINEARS, as_given, check_linear, form_of, read_linear
from fxsurgery.passes.recognize.packed import stays_quantised
from fxsurgery.passes.recognize.reading import call_if_fit, family_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, require, rule


def merged_bias(biases: Sequence[Tensor | None], widths: Sequence[int]) -> Tensor | None:
    given = next((bias for bias in biases if bias is not None), None)
    if given is None:
        return None
    # Whisper's key projection has no bias, where its siblings do.
    parts = [given.new_zeros(w) if b is None else b for b, w in zip(biases, widths, strict=True)]
    return precomputed(torch.cat(parts), "merged_bias")


def parts_of(merged: Tensor, widths: Sequence[int], copied: Sequence[bool]) -> list[Tensor]:
    return [
        part.clone(memory_format=torch.contiguous_format) if copy else part
        for part, copy in zip(merged.split(list(widths), -1), copied, strict=True)
    ]


def channels_of(weight: Tensor | Packed) -> int:
    return int((weight.codes if isinstance(weight, Packed) else weight).shape[0])


def one_linear(x: Tensor, linears: Sequence[Any], copied: Sequence[bool]) -> list[Tensor]:
    weights = [weight.t() if transposed else weight for weight, _, transposed, _ in linears]
    widths = list(map(channels_of, weights))
    bias = merged_bias([bias for _, bias, _, _ in linears], widths)
    if isinstance(weights[0], Packed):
        codes, scales = map(torch.cat, zip(*weights, strict=True))
        stored = precomputed(codes, "merged_weight_codes"), precomputed(scales, "merged_scales")
        merged = call_if_fit(ops.packed_linear, x, *stored, bias)
    else:
        merged = F.linear(x, precomputed(torch.cat(weights), "merged_weight"), bias)
    parts = zip(parts_of(merged, widths, copied), linears, strict=True)
    return [as_given(part, flattened) for part, (*_, flattened) in parts]


def one_scaled_linear(
    shared: Sequence[Any], linears: Sequence[Any], copied: Sequence[bool]
) -> list[Tensor]:
    codes, scale, out_dtype, fast_accum = shared
    weights, scales, biases = zip(*linears, strict=True)
    widths = [weight.shape[0] for weight in weights]
    per_channel = [s.flatten().expand(width) for s, width in zip(scales, widths, strict=True)]
    merged = call_if_fit(
        ops.scaled_linear,
        codes,
        scale,
        precomputed(torch.cat(weights), "merged_weight_codes"),
        precomputed(torch.cat(per_channel), "merged_weight_scale"),
        merged_bias(biases, widths),
        out_dtype,
        fast_accum,
    )
    return parts_of(merged, widths, copied)


def _reading(at: Cursor, node: Node) -> tuple[Any, tuple[Any, ...], str | None] | None:
    """What a product shares with its siblings, what is its own, and why it cannot merge."""
    call = at.graph.call(node)
    if call.name == family_of(ops.scaled_linear):
        shared: Any = tuple(map(call.args.get, ("codes", "scale", "out_dtype", "fast_accum")))
        own = tuple(map(call.args.get, ("weight_codes", "weight_scale", "bias")))
        reason = None
    elif linear := read_linear(at, node, packed=True):
        shared, own, reason = linear.x, linear[1:], check_linear(at, node, linear)
        if not isinstance(linear.weight, Packed):
            reason = reason or stays_quantised(at, linear.weight)
    else:
        return None
    varying = [n.name for n in own if isinstance(n, Node) and not at.graph.is_constant(n)]
    return shared, own, reason or (f"{varying[0]} is not a constant" if varying else None)


def _siblings(at: Cursor) -> dict[Node, dict[Node, Any]]:
    """For each product, those of its input. They keep to one parent module, as a step may."""
    if _siblings not in at.memo:
        groups: dict[Hashable, dict[Node, Any]] = defaultdict(dict)
        for node in at.graph.graph.nodes:
            if reading := _reading(at, node):
                parent = at.graph.module(node).rpartition(".")[0]
                groups[reading[0], form_of(reading[1][0]), parent][node] = reading
        at.memo[_siblings] = {node: group for group in groups.values() for node in group}
    return at.memo[_siblings]


@rule(root=[*LINEARS, ops.scaled_linear, ops.packed_linear])
def merge_siblings(at: Cursor) -> Proposal | None:
    """Query, key and value; gate and up."""
    group = _siblings(at).get(at.node, {})
    if len(group) < 2:
        return None
    shared, _, reason = group[at.node]
    require(reason is None, reason)
    fit = {node: own for node, (_, own, reason) in group.items() if reason is None}
    if len(fit) < 2 or at.node is not next(iter(fit)):
        return None
    merged = one_linear if isinstance(shared, Node) else one_scaled_linear
    # A program's outputs must not come to share memory.
    copied = [at.graph.is_returned(node) for node in fit]
    return at.replace(merged, shared, list(fit.values()), copied, outputs=list(fit))


@make_pass
def merge_linears() -> list[Rule]:
    """Merge the projections of one input into one product; the old weights leave the program."""
    return [merge_siblings]
