"""Attention that SDPA cannot express: with capped scores, or with a sink beside the keys."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ops.preconditions import broadcasts_to, known
from fxsurgery.passes.recognize.bands import read_band
from fxsurgery.passes.recognize.masks import HIDING, is_finite
from fxsurgery.passes.recognize.reading import call_if_fit, call_of, dtype_of, same_sizes
from fxsurgery.passes.recognize.scores import Mask, readings, steps
from fxsurgery.rewrite import Cursor, Proposal, refuse, require


def capped_attention(at: Cursor) -> Proposal | None:
    """At a softmax. None unless a cap or a sink lies between it and a matmul."""
    node, sinks = _before_sinks(at, at.graph.source(at.graph.call(at.node).args["self"]))
    read = _scores(at, node)
    if read is None or at.value(at.node).dim() != 4 or (read[2] is None and sinks is None):
        return None
    first, scale, cap, mask = read
    require(at.graph.call(at.node).args["dim"] == 3, "the softmax does not run over the keys")
    last = _second_matmul(at, sinks is not None)
    (query, keys), value = at.graph.call(first).args.values(), at.graph.call(last).args["other"]
    turned = call_of(at, keys, "permute")
    require(turned and list(turned["dims"]) == [0, 1, 3, 2], "the keys are not given transposed")
    assert turned is not None
    if mask is not None:
        rows, columns = at.value(first).shape[-2:]
        always_sees = (
            known(rows <= columns) and not mask.when and read_band(at, mask.tensor, rows, columns)
        )
        hides = (
            mask.is_bias
            or mask.fill == -math.inf
            or (mask.fill <= HIDING and (always_sees or sinks))
        )
        require(hides and mask.factor == 1, f"{mask.place.name} leaves masked scores a weight")
        require(
            sinks or always_sees or (mask.is_bias and is_finite(at, mask.tensor)),
            "a query may see no key, which gives NaN here and zeros in the kernel",
        )
    masking = mask and (mask.tensor, bool(mask.when))
    operands = query, turned["self"], value, masking, scale, cap, sinks
    return at.replace(_attend, *operands, outputs=[last], exclusive=True)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, masking: Any, scale: float, cap: Any, sinks: Any
) -> Tensor:
    mask = masking and (masking[0].logical_not() if masking[1] else masking[0])
    options = None, None, scale, cap, None if sinks is None else sinks.reshape(-1, 1, 1)
    return call_if_fit(ops.structured_attention, query, key, value, mask, *options)


def _before_sinks(at: Cursor, node: Node) -> tuple[Node, Node | None]:
    """The scores, and one more logit for each head if that stands after them."""
    start = node
    for step in readings(at, node, variants=True):
        node = at.graph.source(step.source) if step.subtracts_maximum else node
    joined = call_of(at, node, "cat")
    if not joined or joined["dim"] != 3 or len(joined["tensors"]) != 2:
        return start, None
    scores, sinks = joined["tensors"]
    sinks = (call_of(at, sinks, "expand") or {"self": sinks})["self"]
    fits = broadcasts_to(at.value(sinks).shape, (1, at.value(scores).shape[1], 1, 1))
    is_one_key = known(at.value(joined["tensors"][1]).shape[-1] == 1)
    return (at.graph.source(scores), sinks) if fits and is_one_key else (start, None)


def _scores(at: Cursor, node: Node) -> tuple[Node, float, float | None, Mask | None] | None:
    """The first matmul, the scale, the cap and the mask."""
    factor, cap, mask = 1.0, None, None
    while (name := at.graph.call(node).name) != "matmul":
        if name == "tanh" and cap is None and factor > 0:
            node, cap = at.graph.source(at.graph.call(node).args["self"]), factor
            continue
        if cap is None:
            step = next(readings(at, node, variants=True), None)
        else:
            step = steps(at, variants=True).get(node)
        if not step or step.multiplier or step.reshapes or step.subtracts_maximum:
            return None
        narrows = name == "cast" and dtype_of(node).itemsize < dtype_of(step.source).itemsize
        if narrows or not same_sizes(step.source, node):
            return None
        if step.mask and (mask or cap is not None or factor != 1):
            return None
        node, factor, mask = at.graph.source(step.source), factor * step.factor, step.mask or mask
    return node, factor, cap, mask


def _second_matmul(at: Cursor, has_sinks: bool) -> Node:
    node, keys = at.node, at.value(at.node).shape[-1] - int(has_sinks)
    while len(users := at.graph.users(node)) == 1:
        call, width = at.graph.call(users[0]), at.value(node).shape[-1]
        if call.name == "matmul" and at.graph.source(call.args["self"]) is node:
            require(known(width == keys), "the sink's weight is not dropped")
            return users[0]
        cuts = call.name == "slice" and (
            call.args["dim"],
            call.args["start"],
            call.args["step"],
        ) == (3, 0, 1)
        widens = call.name == "cast" and dtype_of(users[0]) in (
            torch.bfloat16,
            torch.float16,
            torch.float32,
        )
        require(cuts or widens, f"{users[0].name} changes the weights after the softmax")
        node = users[0]
    return refuse(f"{node.name} is read by several nodes, and fused attention would not keep it")
