"""Recognise a linear layer, however it is spelled."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.epilogue.fx_matmuls import Matmul, read_matmul
from fxsurgery.ops.packing import Packed
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.rewrite import Cursor

aten = torch.ops.aten
LINEARS = tuple(op.default for op in (aten.linear, aten.addmm, aten.mm, aten.matmul, aten.bmm))


class Linear(NamedTuple):
    """``transposed``: the weight is [in, out]. ``flattened``: the result is a matrix of rows."""

    x: Node
    weight: Any  # A node, or where that was asked for, the two of a `Packed`.
    bias: Node | None
    transposed: bool
    flattened: bool


def weight_of(matmul: Matmul) -> Node | Packed:
    scales = matmul.packed_scales
    return matmul.weight if scales is None else Packed(matmul.weight, scales)


def form_of(weight: Node | Packed) -> Hashable:
    """Weights of one form can lie one under another."""
    if not isinstance(weight, Packed):
        return Cursor.value(weight).dtype
    return tuple((part.dtype, part.shape[1:]) for part in map(Cursor.value, weight))


def read_linear(at: Cursor, node: Node, packed: bool = False) -> Linear | None:
    """None for a product of two activations, or of two constants."""
    matmul = read_matmul(at.graph, node)
    if matmul is None or matmul.x_scale is not None or at.graph.is_constant(matmul.x):
        return None
    if matmul.packed_scales is not None and not packed:
        return None
    is_weight = at.graph.weights is None or at.graph.is_constant(matmul.weight)
    if not is_weight and at.graph.call(node).name != "linear":
        return None
    flattened = at.value(matmul.x).dim() != at.value(node).dim()
    return Linear(matmul.x, weight_of(matmul), matmul.bias, matmul.transposed, flattened)


def check_linear(at: Cursor, node: Node, linear: Linear) -> str | None:
    """Why the node is not ``x @ weight + bias`` with a fixed weight and a bias vector."""
    args = at.graph.call(node).args
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return "addmm scales its terms with alpha or beta"
    if at.graph.weights is None:
        return f"it makes new weights, but {at.graph.no_weights}"
    for part in linear.weight if isinstance(linear.weight, Packed) else [linear.weight]:
        if not at.graph.is_constant(part):
            return f"the weight {part.name} is an input or changes as the model runs"
    bias = at.value(linear.bias)
    if bias is not None and not same_shape(bias.shape, at.value(node).shape[-1:]):
        return f"the bias has shape {list(bias.shape)}, not one value for each output"
    return None


def as_given(result: Tensor, flattened: bool) -> Tensor:
    return result.reshape(-1, result.shape[-1]) if flattened else result
