"""A low-rank branch beside a linear becomes part of its weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.linears import Linear, check_linear, read_linear
from fxsurgery.passes.recognize.packed import is_dequantised
from fxsurgery.passes.recognize.reading import (
    before_reshapes,
    before_widening,
    call_of,
    dtype_of,
    is_tensor,
    same_sizes,
    scaling,
)
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, require, rule


class _Branch(NamedTuple):
    """``scale`` times some linears in turn, each with the node that computes it."""

    x: Node
    scale: float
    linears: list[tuple[Node, Linear]]


def _rows(at: Cursor, node: Node) -> Node:
    """The same rows, from before any reshape or widening."""
    while (earlier := before_widening(at, before_reshapes(at, node, same_rows=True))) is not node:
        node = earlier
    return node


def _branch(at: Cursor, node: Node, depth: int) -> _Branch | None:
    scale, linears = 1.0, list[tuple[Node, Linear]]()
    while len(linears) < depth:
        node = _rows(at, node)
        if scaled := scaling(at, node):
            node, scale = scaled[0], scale * scaled[1]
            if any(linear.bias is not None for _, linear in linears):
                return None  # The factor would not reach that bias.
        elif linear := read_linear(at, node):
            linears.insert(0, (node, linear))
            node = linear.x
        else:
            return None
    return _Branch(_rows(at, node), scale, linears)


def _read_sum(at: Cursor, node: Node) -> list[_Branch] | None:
    """A linear, and then the branches of two linears that are added to it."""
    args = call_of(at, node, "add")
    if not args or args.get("alpha", 1) != 1:
        return None
    terms = args["self"], args["other"]
    if not all(is_tensor(term) and same_sizes(term, node) for term in terms):
        return None
    for first, second in (terms, terms[::-1]):
        if branch := _branch(at, second, depth=2):
            base = _branch(at, first, depth=1)
            earlier = [base] if base else _read_sum(at, _rows(at, first))
            if earlier and earlier[0].x is branch.x:
                return [*earlier, branch]
    return None


def _folded(branches: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    wide = torch.promote_types(dtype, torch.float32)
    weights, biases = [], []
    for scale, linears in branches:
        product: Any = None
        offset: Any = None
        for weight, bias, transposed in linears:
            matrix = (weight.t() if transposed else weight).to(wide)
            product = matrix if product is None else matrix @ product
            offset = None if offset is None else matrix @ offset
            if bias is not None:
                offset = bias.to(wide) if offset is None else offset + bias.to(wide)
        weights.append(product * scale)
        biases += [] if offset is None else [offset * scale]
    bias = sum(biases[1:], biases[0]).to(dtype) if biases else None
    return sum(weights[1:], weights[0]).to(dtype), bias


def _one_linear(x: Tensor, branches: Sequence[Any], flattened: bool, dtype: torch.dtype) -> Tensor:
    weight, bias = _folded(branches, x.dtype)
    bias = None if bias is None else precomputed(bias, "merged_bias")
    result = F.linear(x, precomputed(weight, "merged_weight"), bias)
    result = result.flatten(0, -2) if flattened else result
    return result if result.dtype == dtype else result.to(dtype)


@rule(root="add")
def low_rank_branch(at: Cursor) -> Proposal | None:
    """``linear(x) + scale * up(down(x))``, with any number of such branches."""
    branches, users = _read_sum(at, at.node), at.graph.users(at.node)
    if branches is None:
        return None
    if len(users) == 1 and len(_read_sum(at, users[0]) or ()) > len(branches):
        return None  # The last sum takes all the branches.
    for node, linear in (each for branch in branches for each in branch.linears):
        require(not (reason := check_linear(at, node, linear)), str(reason))
        constant = linear.bias is None or at.graph.is_constant(linear.bias)
        require(constant, f"the bias of {node.name} is not a constant")
        require(not is_dequantised(at, linear.weight), f"the weight of {node.name} is quantised")
    base, output = branches[0].linears[0][1], at.node
    # Adapters are often float32 beside a narrower model, and the sum is then cast back.
    if len(users) == 1 and call_of(at, users[0], "cast") and dtype_of(users[0]) == dtype_of(base.x):
        output = users[0]
    rows = at.value(output).shape[:-1]
    inputs = [x for x in (base.x, branches[0].x) if dtype_of(x) == dtype_of(base.x)]
    x = next((x for x in inputs if same_shape(at.value(x).shape[:-1], rows)), None)
    require(x is not None or len(rows) == 1, "the sum has other leading axes than the input")
    operands = [(b.scale, [linear[1:4] for _, linear in b.linears]) for b in branches]
    given = x or base.x, operands, x is None, dtype_of(output)
    return at.replace(_one_linear, *given, outputs=[output], exclusive=True)


@make_pass
def merge_lora() -> list[Rule]:
    """Fold low-rank adapters into the weights of their linears. Each site gets a new weight."""
    return [low_rank_branch]
