"""Recognise RMSNorm, and the residual add before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.ops.preconditions import check_rows, same_shape
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_reshapes,
    before_widening,
    call_if_fit,
    call_of,
    dtype_of,
    factors,
    is_tensor,
    match_or_refuse,
    number,
    results,
)
from fxsurgery.rewrite import Cursor, Proposal, either, require
from fxsurgery.rewrite.refusal import Refused

# A norm without its gain matches too, and gives way to the larger match where there is one.
NORM_ENDINGS = ("mul", "div", "cast", "rms_norm")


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


class LayerNorm(NamedTuple):
    """The arguments of ``ops.layer_norm``."""

    x: Node
    weight: Node | None
    bias: Node | None
    eps: float


def read_layer_norm(at: Cursor, node: Node) -> LayerNorm | None:
    """The LayerNorm over the last axis that computes ``node``: ours or PyTorch's, also lowered."""
    if args := call_of(at, node, ops.layer_norm):
        return LayerNorm(**args)
    first = call_of(at, node, "getitem")
    lowered = first and first["arg1"] == 0 and call_of(at, first["arg0"], "native_layer_norm")
    args = lowered or call_of(at, node, "layer_norm")
    if not args or len(args["normalized_shape"]) != 1:
        return None
    return LayerNorm(args["input"], args["weight"], args["bias"], args["eps"])


def mean_square(h: Tensor, eps: float) -> Tensor:
    return either(h.pow(2), h * h).mean(-1, keepdim=True) + eps


def read_norm(at: Cursor, node: Node) -> Norm | None:
    """The RMSNorm that computes ``node``: ours, PyTorch's, or one spelled out."""
    if args := call_of(at, node, ops.rms_norm):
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
    if result and (args := call_of(at, result["arg0"], ops.add_rms_norm)):
        sums = tuple(results(result["arg0"], 1))
        return AddNorm(**args, sums=sums) if result["arg1"] == 0 else None
    norm = read_norm(at, node)
    added = norm and read_sum(at, norm.x)
    if not (norm and added and added[2] is at.graph.source(norm.x)):
        return None
    return AddNorm(*added[:2], norm.weight, norm.eps, norm.gain, (added[2],))


def read_norm_of_heads(at: Cursor, node: Node) -> tuple[Norm | None, bool]:
    """An RMSNorm that our kernels can take, and whether the heads are brought forward after it."""
    args = call_of(at, node, "permute")
    is_before = bool(args and list(args["dims"]) == [0, 2, 1, 3])
    try:
        norm = read_norm(at, at.graph.source(args["self"] if args and is_before else node))
    except Refused:
        return None, False  # It stays outside, and fuse_rms_norm says why.
    fits = norm and ops.rms_norm.unfit(*map(at.value, norm)) is None
    return norm if norm and fits and dtype_of(norm.x) == dtype_of(node) else None, is_before


def read_sum(at: Cursor, node: Node) -> tuple[Node, Node, Node] | None:
    """Two like tensors, and their sum, of which ``node`` may be a reshape."""
    total = before_reshapes(at, node, same_rows=True)
    add = call_of(at, total, "add")
    if not (add and add["alpha"] == 1 and is_tensor(add["other"])):
        return None
    x, residual = at.graph.source(add["self"]), at.graph.source(add["other"])
    if check_rows(x=at.value(x), residual=at.value(residual)):
        return None  # A broadcast bias or position table is no residual.
    return x, residual, total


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
        if not (root and (found := match_or_refuse(at, root["self"], mean_square))):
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


def _added_then_normed(
    op: CustomOp, shape: Any, x: Tensor, residual: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """In a replacement: the norm in the shape that it had, and the sum."""
    normed, total = call_if_fit(op, x, residual, *options)
    return normed if shape is None else normed.reshape(shape), total


def with_its_sum(at: Cursor, op: CustomOp, x: Node, *options: Any) -> Proposal | None:
    """For a norm at the cursor whose input ``x`` is a sum, or a reshape of one."""
    if (added := read_sum(at, x)) is None:
        return None
    sizes = [size if isinstance(size, int) else -1 for size in at.value(x).shape]
    same = same_shape(at.value(x).shape, at.value(added[2]).shape)
    if sizes.count(-1) > 1 and not same:
        return None
    operands = None if same else sizes, *added[:2], *options
    return at.replace(_added_then_normed, op, *operands, outputs=[at.node, added[2]])
