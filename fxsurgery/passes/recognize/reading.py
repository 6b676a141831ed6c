"""Small steps backwards through a graph, which the passes share."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir.canonical import family
from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.rewrite import Binding, Cursor, refuse

OUTLINE_MATCHED = 0.9  # a refusal this close differs from its pattern only in a detail
_HALF = (torch.bfloat16, torch.float16)


def is_tensor(argument: Any) -> TypeGuard[Node]:
    return isinstance(argument, Node) and isinstance(Cursor.value(argument), Tensor)


def dtype_of(node: Node) -> torch.dtype:
    return Cursor.value(node).dtype


def same_sizes(a: Node, b: Node) -> bool:
    return same_shape(Cursor.value(a).shape, Cursor.value(b).shape)


def family_of(op: str | CustomOp) -> str:
    return op if isinstance(op, str) else family(op.overload)


def call_of(at: Cursor, node: Any, *names: str | CustomOp) -> dict[str, Any] | None:
    """The arguments of the call that computes ``node``, if it is one of the operators named."""
    if not isinstance(node, Node):
        return None
    call = at.graph.call(at.graph.source(node))
    return call.args if call.name in map(family_of, names) else None


def number(at: Cursor, argument: Any) -> float | None:
    literal = at.graph.literal(argument)
    return literal if isinstance(literal, int | float) else None


def scaling(at: Cursor, node: Node) -> tuple[Node, float] | None:
    """The tensor and the factor, if the node multiplies or divides by a finite number but 0.

    A number that was stored in half precision counts as it was written, as it does in float64.
    """
    call = at.graph.call(node)
    if call.name not in ("mul", "div") or call.args.get("rounding_mode"):
        return None
    for tensor, other in (("self", "other"), ("other", "self"))[: 1 + call.commutes]:
        factor = number(at, call.args[other])
        if factor and math.isfinite(factor) and is_tensor(call.args[tensor]):
            filled = call_of(at, call.args[other], "full", "scalar_tensor")
            if filled and dtype_of(node) == dtype_of(call.args[other]) and dtype_of(node) in _HALF:
                factor = next(filled[key] for key in ("fill_value", "s") if key in filled)
            return call.args[tensor], factor if call.name == "mul" else 1 / factor
    return None


def factors(at: Cursor, node: Node) -> Iterator[tuple[Node, Any]]:
    """Both orders of a product's operands, as long as the first is a tensor."""
    if args := call_of(at, node, "mul"):
        for first, second in ((args["self"], args["other"]), (args["other"], args["self"])):
            if is_tensor(first):
                yield at.graph.source(first), second


def before_cast(at: Cursor, node: Node) -> Node:
    args = call_of(at, node, "cast")
    return at.graph.source(args["self"] if args else node)


def before_widening(at: Cursor, node: Node) -> Node:
    """The half-precision tensor of which ``node`` is the float32 copy; otherwise ``node``."""
    source = before_cast(at, node)
    widens = dtype_of(node) == torch.float32 and dtype_of(source) in _HALF
    return source if widens else at.graph.source(node)


def before_reshapes(at: Cursor, node: Node, *, same_rows: bool = False) -> Node:
    """The tensor that ``node`` is a reshape of; with ``same_rows``, of equal last size."""
    while args := call_of(at, node, "reshape"):
        if same_rows and not same_shape(*(at.value(n).shape[-1:] for n in (node, args["self"]))):
            break
        node = args["self"]
    return at.graph.source(node)


def results(node: Node, index: int) -> list[Node]:
    """The nodes that take one result of a call that has several."""
    return [user for user in node.users if user.args[1:] == (index,)]


def match_or_refuse(at: Cursor, node: Node, pattern: Callable[..., Any]) -> Binding | None:
    """The pattern, if it ends at ``node``. Refuses the site if it missed only by a detail."""
    found = at.match(pattern, node)
    if isinstance(found, Binding):
        return found
    return refuse(found.reason) if found.closeness > OUTLINE_MATCHED else None


def can_use_triton(at: Cursor) -> bool:
    """For a pass that otherwise gives only PyTorch's operators, and must work without Triton."""
    on_gpu = getattr(at.value(at.node), "is_cuda", False)
    return not on_gpu or importlib.util.find_spec("triton") is not None


def call_if_fit(op: CustomOp, *args: Any, **kwargs: Any) -> Any:
    """In a replacement: call one of our operators, or refuse the site with its kernel's reason."""
    if reason := op.unfit(*args, **kwargs):
        refuse(reason)
    return op(*args, **kwargs)
