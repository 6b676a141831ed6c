"""Multiply by a large weight some channels at a time: a vocabulary's takes gigabytes in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of

Compute = Callable[[Node, Sequence[Any], Mapping[str, Any]], Any]

_ELEMENTS_AT_ONCE = 1 << 25
# The axis of the result's channels in each operand that has them, the weight first.
_BY_OPERATOR = {
    "linear": {"weight": 0, "bias": -1},
    "mm": {"mat2": -1},
    "addmm": {"mat2": -1, "self": -1},
    "matmul": {"other": -1},
}
_BY_ROLE = {"matrix": 0, "packed_matrix": 0, "matrix_scale": 0, "packed_scales": 0, "bias": -1}


def _is_large(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.numel() > _ELEMENTS_AT_ONCE


def is_viewed(node: Node, args: Sequence[Any]) -> bool:
    return nodes.op_name(node) in ("t", "transpose", "permute", "slice") and _is_large(args[0])


def by_channels(
    compute: Compute, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """``compute``'s result. Any call but a product with a large weight is made whole."""
    axes = _channel_axes(node) if any(map(_is_large, args)) else {}
    op: Any = node.target
    named = nodes.by_schema(op, args, kwargs) if axes else {}
    if not axes or not _is_large(weight := named[next(iter(axes))]):
        return compute(node, args, kwargs)
    channels, result = weight.shape[next(iter(axes.values()))], None
    width = max(1, _ELEMENTS_AT_ONCE * channels // weight.numel())
    for start in range(0, channels, width):
        count = min(width, channels - start)
        parts = {
            name: x.narrow(axis, start, count)
            for name, axis in axes.items()
            if (x := named[name]) is not None and x.dim() and x.shape[axis] == channels
        }
        piece = compute(node, *nodes.as_call(op, named | parts))
        result = piece.new_empty((*piece.shape[:-1], channels)) if result is None else result
        result[..., start : start + count] = piece
    return result


def _channel_axes(node: Node) -> Mapping[str, int]:
    custom = custom_op_of(node)
    if custom is None:
        return _BY_OPERATOR.get(nodes.op_name(node), {})
    roles = custom.roles
    if "epilogue" in roles or roles.keys().isdisjoint(("matrix", "packed_matrix")):
        return {}
    return {roles[role]: axis for role, axis in _BY_ROLE.items() if role in roles}
