"""LayerNorm with the residual add before it or the modulation after it; GroupNorm with its SiLU."""

from __future__ import annotations

from torch.fx import Node

from fxsurgery import ops
from fxsurgery.passes.recognize.norms import read_layer_norm, with_its_sum
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_widening,
    call_if_fit,
    call_of,
    dtype_of,
    factors,
    is_tensor,
    number,
)
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, rule


@rule(root=("layer_norm", "getitem", ops.layer_norm))
def add_layer_norm(at: Cursor) -> Proposal | None:
    """LayerNorm of a sum, which stays available as the residual stream."""
    norm = read_layer_norm(at, at.node)
    return norm and with_its_sum(at, ops.add_layer_norm, *norm)


@rule(root="add")
def modulated_layer_norm(at: Cursor) -> Proposal | None:
    """``norm(x) * (1 + scale) + shift``, as diffusion transformers have it."""
    args = at.graph.call(at.node).args
    if args["alpha"] != 1 or not is_tensor(args["other"]):
        return None
    for product, shift in ((args["self"], args["other"]), (args["other"], args["self"])):
        for normed, factor in factors(at, product):
            norm, plus = read_layer_norm(at, normed), call_of(at, factor, "add")
            is_plain = norm and norm.weight is None and norm.bias is None
            if norm and is_plain and plus and plus["alpha"] == 1 and number(at, plus["other"]) == 1:
                operands = norm.x, plus["self"], shift, norm.eps
                return at.replace(call_if_fit, ops.modulated_layer_norm, *operands)
    return None


def _before_silu(at: Cursor, node: Node) -> Node | None:
    """Lowered, it is a product with a sigmoid, which half precision takes in float32."""
    if args := call_of(at, node, "silu"):
        return at.graph.source(args["self"])
    for x, gate in factors(at, before_cast(at, node)):
        if (args := call_of(at, gate, "sigmoid")) and at.graph.source(args["self"]) is x:
            return x if dtype_of(x) == dtype_of(node) else before_widening(at, x)
    return None


@rule(root=("silu", "mul", "cast"))
def group_norm_silu(at: Cursor) -> Proposal | None:
    """``silu(group_norm(x))``, as the convolutional blocks of diffusion models have it."""
    normed = _before_silu(at, at.node)
    first = call_of(at, normed, "getitem")
    lowered = first and first["arg1"] == 0 and call_of(at, first["arg0"], "native_group_norm")
    args = lowered or call_of(at, normed, "group_norm")
    if not args or dtype_of(args["input"]) != dtype_of(at.node):
        return None
    groups = args["group" if lowered else "num_groups"]
    operands = args["input"], args["weight"], args["bias"], groups, args["eps"]
    return at.replace(call_if_fit, ops.group_norm_silu, *operands, exclusive=True)


@make_pass
def fuse_layer_norm() -> list[Rule]:
    """Fuse LayerNorm with the add before it or the modulation after it, and GroupNorm with SiLU."""
    return [modulated_layer_norm, add_layer_norm, group_norm_silu]
