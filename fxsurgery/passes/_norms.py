"""Recognise RMSNorm, and the residual add before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ops.preconditions import rows_unfit, same_shape
from fxsurgery.passes._reading import (
    before_cast,
    before_widening,
    call_of,
    dtype_of,
    factors,
    first_match,
    is_tensor,
    number,
    results,
)
from fxsurgery.rewrite import Cursor, require


class Norm(NamedTuple):
    """The arguments of ``ops.rms_norm``."""

    x: Node
    weight: Node | None
    eps: float
    gain: str


class AddNorm(NamedTuple):
    """The arguments of ``ops.add_rms_norm``, and the nodes that hold the sum."""

    x: Node
    residual: Node
    weight: Node | None
    eps: float
    gain: str
    sums: tuple[Node, ...]


def mean_of_powers(h: Tensor, eps: float) -> Tensor:
    return h.pow(2).mean(-1, keepdim=True) + eps


def mean_of_squares(h: Tensor, eps: float) -> Tensor:
    return h.square().mean(-1, keepdim=True) + eps


def mean_of_products(h: Tensor, eps: float) -> Tensor:
    return (h * h).mean(-1, keepdim=True) + eps


def read_norm(at: Cursor, node: Node) -> Norm | None:
    """The RMSNorm that computes ``node``: ours, PyTorch's, or one spelled out."""
    if args := call_of(at, node, "fxsurgery.rms_norm"):
        return Norm(**args)
    if args := call_of(at, node, "rms_norm"):
        require_last_axis(args)
        # PyTorch's default is the epsilon of the dtype that it computes in.
        eps = torch.finfo(torch.float32).eps if args["eps"] is None else args["eps"]
        return Norm(args["input"], args["weight"], eps, "before_cast")
    return _spelled_out(at, at.graph.source(node))


def read_add_norm(at: Cursor, node: Node) -> AddNorm | None:
    """The RMSNorm of a sum of two like tensors that computes ``node``."""
    result = call_of(at, node, "getitem")
    if result and (args := call_of(at, result["arg0"], "fxsurgery.add_rms_norm")):
        sums = tuple(results(result["arg0"], 1))
        return AddNorm(**args, sums=sums) if result["arg1"] == 0 else None
    norm = read_norm(at, node)
    add = norm and call_of(at, norm.x, "add")
    if not (norm and add and add["alpha"] == 1 and is_tensor(add["other"])):
        return None
    x, residual = at.graph.source(add["self"]), at.graph.source(add["other"])
    if rows_unfit(x=at.value(x), residual=at.value(residual)):
        return None  # A broadcast bias or position table is no residual.
    return AddNorm(x, residual, norm.weight, norm.eps, norm.gain, (at.graph.source(norm.x),))


def require_last_axis(args: dict[str, Any]) -> None:
    axes = len(args["normalized_shape"])
    require(axes == 1, f"the norm spans {axes} axes, and the kernel works along the last one")


def _spelled_out(at: Cursor, node: Node) -> Norm | None:
    dtype, product = dtype_of(node), before_cast(at, node)
    if unit := _normalised(at, product, dtype):
        return Norm(unit[0], None, unit[1], "before_cast")
    for values, weight in factors(at, product):
        wide = before_cast(at, values)
        if not (is_tensor(weight) and (unit := _normalised(at, wide, dtype))):
            continue
        x, eps = unit
        if not same_shape(at.value(weight).shape, at.value(x).shape[-1:]):
            continue  # No gain but some other factor: the norm ends before it.
        if wide is not values:  # Llama, T5: weight * normed.to(dtype)
            if product is node and dtype_of(values) == dtype_of(weight) == dtype:
                return Norm(x, at.graph.source(weight), eps, "after_cast")
        elif dtype_of(product) == torch.float32:
            plus = call_of(at, weight, "add")
            one = plus and plus["alpha"] == 1 and number(at, plus["other"]) == 1
            if plus and one and dtype_of(weight) == torch.float32:  # Gemma
                return Norm(x, before_widening(at, plus["self"]), eps, "one_plus")
            return Norm(x, before_widening(at, weight), eps, "before_cast")  # OLMo 2
    return None


def _normalised(at: Cursor, node: Node, dtype: torch.dtype) -> tuple[Node, float] | None:
    """``(x, eps)`` if the node is ``x / rms(x)``, for an ``x`` that exists in ``dtype``."""
    ways = [(values, call_of(at, other, "rsqrt")) for values, other in factors(at, node)]
    if quotient := call_of(at, node, "div"):
        exact = quotient.get("rounding_mode") is None
        ways.append((quotient["self"], call_of(at, quotient["other"], "sqrt") if exact else None))
    for values, root in ways:
        spellings = (mean_of_powers, mean_of_squares, mean_of_products)
        if not (root and (found := first_match(at, root["self"], spellings))):
            continue
        # T5 widens only the copy that it squares; Llama multiplies the wide copy too.
        x = before_widening(at, values)
        if x is not before_widening(at, found["h"]):
            continue
        require(
            dtype_of(found["h"]) == torch.float32,
            f"the mean of squares is taken in {dtype_of(found['h'])}, and the kernel's in float32",
        )
        for candidate in (x, at.graph.source(values)):
            if dtype_of(candidate) == dtype:
                return candidate, found["eps"]
    return None
