"""Recognise a linear layer, however it is spelled."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes._reading import before_reshapes, call_of
from fxsurgery.rewrite import Cursor, require

aten = torch.ops.aten
LINEARS = tuple(op.default for op in (aten.linear, aten.addmm, aten.mm, aten.matmul, aten.bmm))


class Linear(NamedTuple):
    """``transposed``: the weight is [in, out]. ``flattened``: the result is a matrix of rows."""

    x: Node
    weight: Node
    bias: Node | None
    transposed: bool
    flattened: bool


def read_linear(at: Cursor, node: Node) -> Linear | None:
    """None for a product of two activations, or of two constants."""
    call = at.graph.call(node)
    args, transposed = call.args, call.name != "linear"
    if call.name == "linear":
        x, weight, bias = args["input"], args["weight"], args["bias"]
    elif call.name == "addmm":  # GPT-2's Conv1D, and a lowered linear
        x, weight, bias = args["mat1"], args["mat2"], args["self"]
    elif call.name in ("mm", "matmul"):
        x, weight, bias = args["self"], args.get("mat2", args.get("other")), None
    elif call.name == "bmm" and (repeated := call_of(at, args["mat2"], "expand")):
        x, weight, bias = args["self"], repeated["self"], None  # lowered, with a strided input
    else:
        return None
    unknowable = at.graph.weights is None
    if at.value(weight).dim() != 2 or at.graph.is_constant(x):
        return None
    if transposed and not (unknowable or at.graph.is_constant(weight)):
        return None
    # A product of matrices flattens the input first. Its siblings and its maker lie behind that.
    rows = before_reshapes(at, x, same_rows=True) if at.value(x).dim() == 2 else at.graph.source(x)
    return Linear(rows, weight, bias, transposed, at.value(rows).dim() != at.value(x).dim())


def linear_unfit(at: Cursor, node: Node, linear: Linear) -> str | None:
    """Why the node is not ``x @ weight + bias`` with a fixed weight and a bias vector."""
    args = at.graph.call(node).args
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return "addmm scales its terms with alpha or beta"
    if at.graph.weights is None:
        return f"it makes new weights, but {at.graph.no_weights}"
    if not at.graph.is_constant(linear.weight):
        return f"the weight {linear.weight.name} is an input or changes as the model runs"
    bias = at.value(linear.bias)
    if bias is not None and not same_shape(bias.shape, at.value(node).shape[-1:]):
        return f"the bias has shape {list(bias.shape)}, not one value for each output"
    return None


def require_fit(at: Cursor, linear: Linear) -> None:
    reason = linear_unfit(at, at.node, linear)
    require(reason is None, str(reason))


def as_given(result: Tensor, flattened: bool) -> Tensor:
    return result.reshape(-1, result.shape[-1]) if flattened else result
