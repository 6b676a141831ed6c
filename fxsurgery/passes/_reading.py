"""Small steps backwards through a graph, which the passes share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ops.custom_op import CustomOp
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.rewrite import Binding, Cursor, refuse

OUTLINE_MATCHED = 0.9  # a refusal this close differs from its pattern only in a detail


def is_tensor(argument: Any) -> TypeGuard[Node]:
    return isinstance(argument, Node) and isinstance(Cursor.value(argument), Tensor)


def dtype_of(node: Node) -> torch.dtype:
    return Cursor.value(node).dtype


def same_sizes(a: Node, b: Node) -> bool:
    return same_shape(Cursor.value(a).shape, Cursor.value(b).shape)


def call_of(at: Cursor, node: Any, *names: str) -> dict[str, Any] | None:
    """The arguments of the call that computes ``node``, if it is one of the operators named."""
    if not isinstance(node, Node):
        return None
    call = at.graph.call(at.graph.source(node))
    return call.args if call.name in names else None


def number(at: Cursor, argument: Any) -> float | None:
    literal = at.graph.literal(argument)
    return literal if isinstance(literal, int | float) else None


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
    widens = dtype_of(node) == torch.float32 and dtype_of(source) in (torch.bfloat16, torch.float16)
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


def first_match(at: Cursor, node: Node, patterns: Iterable[Callable[..., Any]]) -> Binding | None:
    """The first pattern that ends at ``node``. Refuses if one missed only by a detail."""
    near = None
    for pattern in patterns:
        found = at.match(pattern, node)
        if isinstance(found, Binding):
            return found
        if near is None and found.closeness > OUTLINE_MATCHED:
            near = found
    return None if near is None else refuse(near.reason)


def call_if_fit(op: CustomOp, *args: Any) -> Any:
    """In a replacement: call one of our operators, or refuse the site with its kernel's reason."""
    if reason := op.unfit(*args):
        refuse(reason)
    return op(*args)
