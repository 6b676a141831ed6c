"""Hand-written attention back into ``scaled_dot_product_attention``."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize import masks, sdpa_call
from fxsurgery.passes.recognize.bands import read_band
from fxsurgery.passes.recognize.capped_attention import capped_attention
from fxsurgery.passes.recognize.layouts import Layouts, shape_of
from fxsurgery.passes.recognize.matmuls import MATMULS, Operand, factors
from fxsurgery.passes.recognize.reading import call_of, can_use_triton, dtype_of, scaling
from fxsurgery.passes.recognize.scores import (
    Mask,
    Scores,
    obstacle,
    read_scores,
    read_weights,
    steps,
)
from fxsurgery.rewrite import Cursor, Proposal, Refusal, Rule, make_pass, require, rule
from fxsurgery.rewrite.reader import is_idle
from fxsurgery.rewrite.refusal import Refused

# A fill this low stands for minus infinity, except in a row that has nothing else.
_LOWEST_SCORE = -1e9
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


@rule(root="softmax")
def attention_to_sdpa(at: Cursor) -> Proposal | None:
    """The plain spellings. Stored recipes replay it, so it must match no more than it does."""
    try:
        return _propose(at, variants=False) if _logits(at) in steps(at, variants=False) else None
    except Refused:
        return None  # The next rule fuses the site, or has the reason.


@rule(root=("softmax", "_safe_softmax"))
def attention_variant_to_sdpa(at: Cursor) -> Proposal | Refusal | None:
    """Also lowered graphs, folded heads, scales that are tensors, and more kinds of mask."""
    if _logits(at) in steps(at, variants=True):
        return _propose_variant(at)
    if (node := obstacle(at)) is None:
        return None
    reason = f"the scores come from {node.name} ({nodes.op_name(node)}), which SDPA cannot express"
    # The softmax of a router or a classifier lies between two matmuls as well.
    is_near = at.value(at.node).dim() > 2 and nodes.op_name(node) not in ("linear", "addmm")
    return Refusal("", reason, (node, at.node), closeness=1.0 if is_near else 0.4)


@rule(root=("softmax", "_safe_softmax"))
def attention_with_unused_weights_to_sdpa(at: Cursor) -> Proposal | None:
    """``nn.MultiheadAttention`` averages its weights, also for a caller who drops them."""
    dead, found = _dead_code(at), [at.node]
    if not dead or _logits(at) not in steps(at, variants=True):
        return None
    for node in found:  # The weights as they pass to the matmul, and the dead code after them.
        passes_on = node in dead or at.graph.call(node).name not in MATMULS
        found += [user for user in node.users if passes_on and user not in found]
    unused = [n for n in found if n in dead and not is_idle(n) and all(map(is_idle, n.users))]
    return dataclasses.replace(_propose_variant(at, dead), unused=tuple(unused)) if unused else None


def _dead_code(at: Cursor) -> set[Node]:
    if _dead_code not in at.memo:
        dead = at.memo[_dead_code] = set()
        for node in reversed(at.graph.graph.nodes):
            needed = nodes.has_effect(node) or nodes.is_random(node)
            if is_idle(node) or (not needed and dead.issuperset(node.users)):
                dead.add(node)
    return at.memo[_dead_code]


def _propose_variant(at: Cursor, dead: Container[Node] = ()) -> Proposal:
    proposal, dialect = _propose(at, variants=True, dead=dead), at.graph.dialect
    require(
        dialect.name != "edge" or _SDPA in dialect.preserved,
        "the edge dialect would spell SDPA out again. Name it in the config's preserve_ops",
    )
    return proposal


def _logits(at: Cursor) -> Node:
    return at.graph.source(at.graph.call(at.node).args["self"])


def _propose(at: Cursor, variants: bool, dead: Container[Node] = ()) -> Proposal:
    axis = at.graph.call(at.node).args["dim"]
    over_keys = axis == at.value(at.node).dim() - 1
    require(over_keys, f"the softmax runs over axis {axis}, not over the keys")
    weights = read_weights(at, _logits(at), variants, dead)
    scores = read_scores(at, _logits(at), weights, variants)
    queries, keys, _ = factors(at, scores.chain[0])
    _, values, order = factors(at, weights.matmul, first=weights.chain[-1])
    first, last = (at.value(node).shape for node in (scores.chain[0], weights.chain[-1]))
    require(
        same_shape(first[-2:], last[-2:]) and known(first[-1] == at.value(at.node).shape[-1]),
        "a reshape between the two matmuls moves scores to other rows",
    )
    shape = _widest_shape(at, [*scores.chain, *weights.chain], scores.masks)
    batch = shape[:-2]
    output, folded = _unfolded(at, weights.matmul, order, last[:-2], batch)
    users = at.graph.users(output)
    if len(users) == 1 and at.graph.call(users[0]).name == "cast":
        narrow = dtype_of(users[0])
        earliest = _unfolded_operand(at, values, last[:-2], batch)[0]
        if dtype_of(_simplest(at, earliest, narrow)[0].node) == narrow:
            output = users[0]
    dtype = dtype_of(output)
    for node in (*scores.chain, *weights.chain):
        held = dtype_of(node)
        require(held in (dtype, torch.float32, torch.float64), f"{node.name} rounds to {held}")

    operands, scale = [], scores.scale
    for given, own in ((queries, first), (keys.transposed, first), (values, last)):
        operand, own_batch = _unfolded_operand(at, given, own[:-2], batch)
        if given is values:
            operand = Operand(_unwidened(at, operand.node, dtype), operand.order)
        else:
            operand, factor = _simplest(at, operand, dtype)
            operand, own_batch = _unfolded_operand(at, operand, own_batch, batch)
            scale *= factor
        operands.append((operand, own_batch))
    scores.masks = [
        each._replace(tensor=_unwidened(at, each.tensor, dtype)) if each.is_bias else each
        for each in scores.masks
    ]
    tensors = [operand.node for operand, _ in operands]
    dtypes = set(map(dtype_of, [*tensors, *(m.tensor for m in scores.masks if m.is_bias)]))
    require(variants or dtypes == {dtype}, f"not every operand is {dtype}, as the result is")
    working = _working_dtype(scores, tensors, dtype)
    remaining, is_causal, blind = _settled_masks(at, scores, working, weights.zeroed, variants)
    if is_causal:
        masks.require_positive(scale)
    may_absorb = working in (torch.bfloat16, torch.float32) and _may_absorb(
        at, remaining, *shape[-2:]
    )

    tensors += [each.tensor for each in remaining] + [each.tensor for each in scores.multipliers]
    layouts = Layouts(shape, tensors)
    for node in layouts.tensors if variants else ():
        require(
            not at.graph.depends_on(node, scores.chain[:1]),
            f"{node.name} is made from the scores, which fused attention would not keep",
        )
    return at.replace(
        sdpa_call.attention,
        layouts.tensors,
        [layouts.of_operand(*each) for each in operands],
        sdpa_call.factors_of(layouts, scores.multipliers),
        [sdpa_call.term_of(layouts, each, working) for each in remaining],
        sdpa_call.Result(
            blind, may_absorb, layouts.spelled(folded) if folded else None, tuple(order), dtype
        ),
        working,
        scale=scale,
        dropout_p=weights.dropout,
        is_causal=is_causal,
        outputs=[output],
    )


def _widest_shape(at: Cursor, chain: list[Node], applied: list[Mask]) -> Sequence[Any]:
    """Of the scores' shapes, the one that a mask fits; and with four axes, as the kernels take."""
    masked, matrix = {each.place for each in applied}, at.value(chain[0]).shape[-2:]
    fitting = (node for node in chain if same_shape(at.value(node).shape[-2:], matrix))
    return at.value(max(fitting, key=lambda n: (n in masked, at.value(n).dim() == 4))).shape


def _unfolded(
    at: Cursor, matmul: Node, order: list[int], own: Sequence[Any], batch: Sequence[Any]
) -> tuple[Node, list[Any] | None]:
    """The node that the result replaces, and the shape to give the result if it needs another."""
    if same_shape(own, batch):
        return matmul, None
    shape = [at.value(matmul).shape[order.index(axis)] for axis in range(len(order))]
    require(same_shape(shape[:-2], own), "the values have more heads than the scores")
    users = at.graph.users(matmul)
    reshaped = len(users) == 1 and at.graph.call(users[0]).name == "reshape"
    unfolds = reshaped and same_shape(at.value(users[0]).shape, [*batch, *shape[-2:]])
    return (users[0], None) if unfolds and order == sorted(order) else (matmul, shape)


def _unfolded_operand(
    at: Cursor, operand: Operand, own: Sequence[Any], batch: Sequence[Any]
) -> tuple[Operand, Sequence[Any]]:
    """The operand from before its heads were folded, and the batch that it then stands for."""
    if same_shape(own, batch):
        return operand, own
    args, rank = call_of(at, operand.node, "reshape"), len(operand.order)
    whole = same_shape(shape_of(operand)[:-2], own) and operand.order[:-2] == [*range(rank - 2)]
    unfolded = [*batch, *at.value(operand.node).shape[-2:]]
    if not (args and whole and same_shape(at.value(args["self"]).shape, unfolded)):
        return operand, own
    matrix = [axis - rank + len(unfolded) for axis in operand.order[-2:]]
    return Operand(at.graph.source(args["self"]), [*range(len(batch)), *matrix]), batch


def _unwidened(at: Cursor, node: Node, dtype: torch.dtype) -> Node:
    if dtype_of(node) != dtype and (args := call_of(at, node, "cast")):
        source = args["self"]
        exact = torch.promote_types(dtype_of(source), dtype_of(node)) == dtype_of(node)
        if exact and at.value(source).device == at.value(node).device:
            return source
    return node


def _simplest(at: Cursor, operand: Operand, dtype: torch.dtype) -> tuple[Operand, float]:
    """The operand from before its transposes, widening and scaling; and that scale."""
    node, order, scale = at.graph.source(operand.node), operand.order, 1.0
    while True:
        call = at.graph.call(node)
        if call.name == "permute" and order != sorted(order):
            node, order = call.args["self"], [call.args["dims"][axis] for axis in order]
        elif (scaled := scaling(at, node)) and dtype_of(scaled[0]) == dtype_of(node):
            node, scale = scaled[0], scale * scaled[1]
        elif (narrow := _unwidened(at, node, dtype)) is not node:
            node = narrow
        else:
            return Operand(node, order), scale
        node = at.graph.source(node)


def _working_dtype(scores: Scores, operands: list[Node], dtype: torch.dtype) -> torch.dtype:
    """SDPA takes one dtype. That is a wider one where the result's would round more than eager."""
    working = functools.reduce(torch.promote_types, map(dtype_of, operands), dtype)
    rounded = dtype_of(scores.chain[0]) == dtype
    if scores.multipliers and not rounded:
        working = torch.promote_types(working, dtype_of(scores.chain[0]))
    narrowed = max((node for node in scores.chain if dtype_of(node) == dtype), default=None)
    for bias in (each for each in scores.masks if each.is_bias):
        if bias.is_scaled or not (rounded and narrowed and bias.place <= narrowed):
            held = dtype_of(bias.tensor)
            wider = held if held.is_floating_point else dtype_of(bias.place)
            working = torch.promote_types(working, wider)
    return working


def _settled_masks(
    at: Cursor, scores: Scores, dtype: torch.dtype, zeroed: bool, variants: bool
) -> tuple[list[Mask], bool, str]:
    """The masks that remain, whether the rest are causal, and what a blind query gets."""
    hidden = [each for each in scores.masks if not each.is_bias]
    biases = [each for each in scores.masks if each.is_bias]
    for each in hidden:
        # No finite score in float16 lies below its minimum, or within 32 of it.
        in_half = variants and dtype_of(each.place) == torch.float16 and each.factor >= 1
        lowest = torch.finfo(torch.float16).min * each.factor if in_half else _LOWEST_SCORE
        reason = f"masked scores become {each.fill:g}, which leaves them a weight"
        require(each.fill <= max(lowest, _LOWEST_SCORE), reason)
    meanings = (_meaning(at, each, scores.chain[0]) for each in (*hidden, *biases))
    proofs = list(itertools.takewhile(bool, meanings))
    if len(proofs) == len(scores.masks):
        return [], "causal" in proofs, "zeros"
    fills = {each.fill for each in hidden}
    finite = fills - {-math.inf}
    if finite and (len(fills) > 1 or biases):
        # A score that is added to a fill this low leaves no trace, so the fill can be a bias.
        lowest = torch.finfo(dtype).min * (1 + torch.finfo(torch.float32).eps)
        require(
            variants and all(lowest <= fill <= masks.HIDING for fill in finite),
            "a finite fill is mixed with other masks, so a fully masked row would come out "
            "otherwise",
        )
        return scores.masks, False, "zeros" if zeroed else "nan"
    may_blind = hidden or not all(
        masks.is_finite(at, each.tensor) and dtype_of(each.tensor) == dtype and not each.multipliers
        for each in biases
    )
    blind = "mean" if finite else "nan" if may_blind and not zeroed else "zeros"
    return [*biases, *(each._replace(fill=-math.inf) for each in hidden)], False, blind


def _may_absorb(at: Cursor, applied: list[Mask], queries: Any, keys: Any) -> bool:
    """Whether a query may meet nothing but huge fills, as one that is padding does."""

    def may_be_huge(mask: Mask) -> bool:
        if not mask.is_bias:
            return math.isfinite(mask.fill)
        if not dtype_of(mask.tensor).is_floating_point:
            return False
        if mask.is_scaled or not at.graph.is_constant(mask.tensor):
            return True
        held = at.graph.constant(mask.tensor)
        with shims.outside_any_trace():
            return held.is_meta or bool((held.isfinite() & (held < _LOWEST_SCORE)).any())

    if known(keys == 0) or not any(map(may_be_huge, applied)):
        return False
    first = applied[0]
    is_alone = len(applied) == 1 and not first.is_scaled
    in_place = is_alone and same_shape(at.value(first.place).shape[-2:], (queries, keys))
    return not (in_place and known(queries <= keys) and read_band(at, first.tensor, queries, keys))


def _meaning(at: Cursor, mask: Mask, matmul: Node) -> str | None:
    matrix = at.value(matmul).shape[-2:]
    scaled = mask.is_bias and mask.is_scaled
    if scaled or not same_shape(at.value(mask.place).shape[-2:], matrix):
        return None
    if mask.is_bias and not dtype_of(mask.tensor).is_floating_point:
        return None
    try:
        return masks.meaning(at, mask.tensor, *matrix, hides=bool(mask.when))
    except masks.Unproven:
        return None  # The mask then stays as it is.


@rule(root="softmax")
def attention_with_cap_or_sinks(at: Cursor) -> Proposal | None:
    """These become our own operator, since SDPA has neither."""
    return capped_attention(at) if at.graph.dialect.name != "edge" and can_use_triton(at) else None


@make_pass
def fuse_sdpa() -> list[Rule]:
    """Turn hand-written attention (matmul, bmm or einsum) into scaled_dot_product_attention."""
    return [
        attention_to_sdpa,
        attention_with_cap_or_sinks,
        attention_variant_to_sdpa,
        attention_with_unused_weights_to_sdpa,
    ]
