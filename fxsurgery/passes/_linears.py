"""Recognise a linear layer, however it is spelled."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.epilogue.fx_products import read_product
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.rewrite import Cursor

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
    product = read_product(at.graph, node)
    if product is None or product.x_scale is not None or at.graph.is_constant(product.x):
        return None
    is_weight = at.graph.weights is None or at.graph.is_constant(product.weight)
    if not is_weight and at.graph.call(node).name != "linear":
        return None
    flattened = at.value(product.x).dim() != at.value(node).dim()
    return Linear(product.x, product.weight, product.bias, product.transposed, flattened)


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


def as_given(result: Tensor, flattened: bool) -> Tensor:
    return result.reshape(-1, result.shape[-1]) if flattened else result
