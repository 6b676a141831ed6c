"""The kinds of operator that colour tells apart."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import family
from fxsurgery.ir.shims import OpOverload


class Kind(NamedTuple):
    label: str
    colour: str


# Okabe and Ito's palette, whose colours stay apart under the common kinds of colour blindness.
# The violet is not theirs: their eighth colour, a yellow, is too faint for a line.
KINDS = {
    "matmul": Kind("Matmul", "#0072b2"),
    "attention": Kind("Attention", "#d55e00"),
    "reduction": Kind("Norm, reduce", "#009e73"),
    "elementwise": Kind("Elementwise", "#e69f00"),
    "lookup": Kind("Index", "#56b4e9"),
    "layout": Kind("Layout", "#8f99a6"),
    "custom": Kind("Custom", "#cc79a7"),
    "collective": Kind("Collective", "#8c52d9"),
}

_FAMILIES = {
    "matmul": "linear matmul mm bmm addmm baddbmm einsum bilinear tensordot mv dot outer "
    "_scaled_mm _int_mm _grouped_mm convolution conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d lstm gru",
    "layout": "cast copy reshape permute expand slice select narrow split split_with_sizes chunk "
    "unbind cat stack bitcast getitem detach repeat repeat_interleave pad constant_pad_nd flip "
    "roll movedim as_strided sym_size sym_numel sym_stride",
    "reduction": "mean sum prod amax amin max min argmax argmin any all var std var_mean cumsum "
    "logsumexp topk sort",
    "elementwise": "dropout where masked_fill gelu silu bitwise_and bitwise_or floor_divide",
}
_KIND_OF = {name: kind for kind, names in _FAMILIES.items() for name in names.split()}


def kind_of(node: Node) -> str:
    return "collective" if nodes.is_collective(node) else _kind(nodes.operator_of(node))


@functools.cache
def _kind(op: Any) -> str:
    if op is None:
        return "layout"
    name = family(op)
    if name in _KIND_OF:
        return _KIND_OF[name]
    if not isinstance(op, OpOverload):
        return "layout"
    if op.namespace not in ("aten", "prims"):
        return "custom"
    if "attention" in name:
        return "attention"
    if any(word in name for word in ("norm", "softmax", "pool")):
        return "reduction"
    return "elementwise" if torch.Tag.pointwise in op.tags else "lookup"
