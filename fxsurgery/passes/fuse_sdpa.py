"""Hand-written attention back into ``scaled_dot_product_attention``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery.passes import _masks
from fxsurgery.passes._products import PRODUCTS, Operand, factors
from fxsurgery.passes._reading import call_of, dtype_of, is_tensor, number, same_sizes
from fxsurgery.rewrite import Binding, Cursor, Proposal, Rule, make_pass, refuse, require, rule

# A fill this low stands for minus infinity, except in a row that has nothing else.
_LOWEST_SCORE = -1e9


class Hidden(NamedTuple):
    """Scores become ``fill`` where ``mask`` equals ``when``."""

    mask: Node
    when: bool
    fill: float


@dataclass
class Scores:
    """What lies between the product of queries and keys, and the softmax."""

    chain: list[Node] = field(default_factory=list)
    scale: float = 1.0
    biases: list[tuple[Node, float]] = field(default_factory=list)
    hidden: list[Hidden] = field(default_factory=list)


def _scaling(at: Cursor, node: Node) -> tuple[Node, float] | None:
    call = at.graph.call(node)
    if call.name not in ("mul", "div") or call.args.get("rounding_mode"):
        return None
    for tensor, other in (("self", "other"), ("other", "self"))[: 1 + call.commutes]:
        factor = number(at, call.args[other])
        if factor and math.isfinite(factor) and is_tensor(call.args[tensor]):
            return call.args[tensor], factor if call.name == "mul" else 1 / factor
    return None


def _read_scores(at: Cursor, node: Node, scale: float = 1.0) -> Scores | None:
    """Walk back to a matrix product. ``scale`` multiplies all that lies behind ``node``."""
    node = at.graph.source(node)
    name, args = at.graph.call(node).name, at.graph.call(node).args
    found: Scores | None = None
    if name in PRODUCTS:
        found = Scores(scale=scale)
    elif name == "cast":
        found = _read_scores(at, args["self"], scale)
    elif scaling := _scaling(at, node):
        found = _read_scores(at, scaling[0], scale * scaling[1])
    elif name == "add" and args["alpha"] == 1:
        for scores, bias in ((args["self"], args["other"]), (args["other"], args["self"])):
            tensors = is_tensor(scores) and is_tensor(bias)
            if tensors and found is None and (found := _read_scores(at, scores, scale)):
                found.biases.append((bias, scale))
    elif name in ("masked_fill", "where") and "self" in args:
        kept_first = name == "where" and number(at, args["self"]) is None
        scores, fill = (args["self"], args.get("value", args.get("other")))
        scores, fill = (fill, scores) if name == "where" and not kept_first else (scores, fill)
        if (filled := number(at, fill)) is not None and is_tensor(scores):
            found = _read_scores(at, scores, scale)
            if found is not None:
                mask = args["condition" if name == "where" else "mask"]
                found.hidden.append(_plain(at, Hidden(mask, not kept_first, filled * scale)))
    if found is not None:
        found.chain.append(node)
    return found


def _plain(at: Cursor, hidden: Hidden) -> Hidden:
    args = call_of(at, hidden.mask, "logical_not", "bitwise_not")
    if args and dtype_of(args["self"]) == torch.bool:
        return _plain(at, Hidden(args["self"], not hidden.when, hidden.fill))
    return hidden


def _zeroed_where_nothing_is_seen(scores: Tensor, weights: Tensor) -> Tensor:
    """How ``decompose_sdpa`` spells it."""
    sees_a_key = (scores != -torch.inf).any(-1, keepdim=True)
    return weights.masked_fill(sees_a_key.logical_not(), 0.0)


def _only_user(at: Cursor, node: Node, besides: int = 0) -> Node:
    users = at.graph.users(node)
    if len(users) != 1 + besides:
        names = ", ".join("the graph's output" if u.op == "output" else u.name for u in users)
        refuse(
            f"{node.name} is read by {names or 'nothing'}, and fused attention would not keep it"
        )
    return users[-1]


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
        elif (scaling := _scaling(at, node)) and dtype_of(scaling[0]) == dtype_of(node):
            node, scale = scaling[0], scale * scaling[1]
        elif (narrow := _unwidened(at, node, dtype)) is not node:
            node = narrow
        else:
            return Operand(node, order), scale
        node = at.graph.source(node)


@rule(root="softmax")
def attention_to_sdpa(at: Cursor) -> Proposal | None:
    graph, softmax = at.graph, at.graph.call(at.node)
    scores = _read_scores(at, softmax.args["self"])
    if scores is None:
        return None
    require(
        softmax.args["dim"] == at.value(at.node).dim() - 1,
        f"the softmax runs over axis {softmax.args['dim']}, not over the keys",
    )

    between, dropout, zeroed = [at.node], 0.0, False
    while graph.call(product := _only_user(at, between[-1])).name not in PRODUCTS:
        call, guard = graph.call(product), at.match(_zeroed_where_nothing_is_seen, product)
        if isinstance(guard, Binding) and graph.source(guard["scores"]) is scores.chain[-1]:
            zeroed = True
        elif call.name == "dropout" and not dropout:
            dropout = call.args["p"]
        else:
            require(call.name == "cast", f"{product.name} changes the weights after the softmax")
        between.append(product)
    for node in scores.chain:
        _only_user(at, node, besides=zeroed and node is scores.chain[-1])
        require(same_sizes(node, at.node), f"{node.name} is broadcast by a larger mask")

    queries, keys, _ = factors(at, scores.chain[0])
    _, values, order = factors(at, product, first=between[-1])
    output, users = product, graph.users(product)
    if len(users) == 1 and graph.call(users[0]).name == "cast":
        narrow = dtype_of(users[0])
        if dtype_of(_simplest(at, values, narrow)[0].node) == narrow:
            output = users[0]
    dtype = dtype_of(output)
    for node in (*scores.chain, *between):
        held = dtype_of(node)
        require(held in (dtype, torch.float32, torch.float64), f"{node.name} rounds to {held}")

    (query, of_query), (key, of_key) = (_simplest(at, o, dtype) for o in (queries, keys.transposed))
    value = Operand(_unwidened(at, values.node, dtype), values.order)
    biases = [(_unwidened(at, bias, dtype), factor) for bias, factor in scores.biases]
    for node in (query.node, key.node, value.node, *(bias for bias, _ in biases)):
        require(dtype_of(node) == dtype, f"{node.name} is not {dtype}, as the result is")
    masks = _settled_masks(at, biases, scores.hidden, zeroed)
    scale = scores.scale * of_query * of_key
    if masks["is_causal"]:
        _masks.require_positive(scale)
    return at.replace(
        _attention,
        [(each.node, each.order) for each in (query, key, value)],
        order,
        scale=scale,
        dropout_p=dropout,
        outputs=[output],
        **masks,
    )


def _settled_masks(
    at: Cursor, biases: list[tuple[Node, float]], hidden: list[Hidden], zeroed: bool
) -> dict[str, Any]:
    """The masks that remain once the causal ones are a flag, and what a blind query gets."""
    fills = {each.fill for each in hidden}
    for fill in fills:
        require(fill <= _LOWEST_SCORE, f"masked scores become {fill:g}, which leaves them a weight")
    proofs = [_meaning(at, each.mask, each.when) for each in hidden]
    proofs += [_meaning(at, bias, False) if factor == 1 else None for bias, factor in biases]
    if all(proofs):
        return {"biases": [], "hidden": [], "is_causal": "causal" in proofs, "blind": "zeros"}
    finite = fills - {-math.inf}
    require(
        not finite or (len(fills) == 1 and not biases),
        "a finite fill is mixed with other masks, so a fully masked row would come out otherwise",
    )
    may_blind = hidden or not all(_is_finite(at, bias) for bias, _ in biases)
    blind = "mean" if finite else "nan" if may_blind and not zeroed else "zeros"
    masks = [(each.mask, each.when) for each in hidden]
    return {"biases": biases, "hidden": masks, "is_causal": False, "blind": blind}


def _meaning(at: Cursor, mask: Node, hides: bool) -> str | None:
    try:
        return _masks.meaning(at, mask, *at.value(at.node).shape[-2:], hides=hides)
    except _masks.Unproven:
        return None  # The mask then stays as it is.


def _is_finite(at: Cursor, bias: Node) -> bool:
    """Hugging Face's eager masks are where(visible, 0, finfo.min)."""
    call = at.graph.call(at.graph.source(bias))
    if call.name in ("slice", "expand", "reshape"):
        return _is_finite(at, call.args["self"])
    numbers = [number(at, call.args.get(name)) for name in ("self", "other")]
    return call.name == "where" and all(n is not None and math.isfinite(n) for n in numbers)


def _attention(
    operands: list[tuple[Tensor, list[int]]],
    order: list[int],
    *,
    biases: list[tuple[Tensor, float]],
    hidden: list[tuple[Tensor, bool]],
    blind: str,
    **options: Any,
) -> Tensor:
    query, key, value = (_permuted(*operand) for operand in operands)
    mask = None
    for bias, factor in biases:
        bias = bias if factor == 1 else bias * factor
        mask = bias if mask is None else mask + bias
    for flags, when in hidden:
        if mask is None or mask.dtype == torch.bool:
            visible = flags.logical_not() if when else flags
            mask = visible if mask is None else mask & visible
        else:
            mask = (
                torch.where(flags, -torch.inf, mask)
                if when
                else torch.where(flags, mask, -torch.inf)
            )
    while mask is not None and mask.dim() < 2:
        mask = mask.unsqueeze(0)

    if query.dim() == key.dim() == value.dim() == 3:  # The fused kernels take four axes only.
        result = F.scaled_dot_product_attention(
            query[None], key[None], value[None], _lifted(mask), **options
        )[0]
    else:
        result = F.scaled_dot_product_attention(query, key, value, mask, **options)
    if mask is not None and blind != "zeros":
        # For a query that sees no key SDPA gives zeros; the hand-written code did not.
        sees = (mask if mask.dtype == torch.bool else mask != -torch.inf).any(-1, keepdim=True)
        result = torch.where(
            sees, result, value.mean(-2, keepdim=True) if blind == "mean" else torch.nan
        )
    return _permuted(result, order)


def _lifted(mask: Tensor | None) -> Tensor | None:
    return mask[None] if mask is not None and mask.dim() == 3 else mask


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(order)


@make_pass
def fuse_sdpa() -> list[Rule]:
    """Turn hand-written attention (matmul, bmm or einsum) into scaled_dot_product_attention."""
    return [attention_to_sdpa]
