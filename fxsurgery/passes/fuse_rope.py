"""Rotary position embedding as one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_widening,
    call_if_fit,
    call_of,
    dtype_of,
)
from fxsurgery.passes.rope_pairs import queries_with_keys
from fxsurgery.rewrite import (
    Binding,
    Cursor,
    Proposal,
    Rule,
    either,
    make_pass,
    maybe_cast,
    require,
    rule,
)
from fxsurgery.rewrite.match import close


def _with_other_half(x: Tensor) -> Tensor:
    def swapped(first: Tensor, second: Tensor) -> Tensor:
        return torch.cat((-second, first), -1)

    half = x.shape[-1] // 2
    # Hugging Face's rotate_half slices. ESM, and much hand-written code, chunks.
    return either(swapped(x[..., :half], x[..., half:]), lambda: swapped(*x.chunk(2, -1)))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = _with_other_half(x)
    return x * cos + turned * sin


@rule(pattern=rotated)
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotate-half convention."""
    return call_if_fit(ops.rope, x, cos, sin)


def _with_neighbours(x: Tensor) -> Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def _any_rotation(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """ModernBERT widens ``x`` once for each of its uses."""
    partner = _with_neighbours if interleaved else _with_other_half
    return maybe_cast(x) * cos + partner(maybe_cast(x)) * sin


def _half_by_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


@rule(root=("add", "cast", "cat"))
def rope_variant(at: Cursor) -> Proposal | None:
    """Interleaved pairs, a part of each head, float32 arithmetic, or angles for half a head."""
    if at.graph.source(at.node) is not at.node:
        return None
    parts = (call_of(at, at.node, "cat") or {}).get("tensors", ())
    if len(parts) == 2 and isinstance(halves := at.match(_half_by_half), Binding):
        return at.replace(_with_half_angles, *halves.values.values(), share=True, exclusive=True)
    turned = at.graph.source(parts[0]) if len(parts) == 2 else at.node
    total = before_cast(at, turned)
    found = at.match(_any_rotation, total) if call_of(at, total, "add") else None
    if not isinstance(found, Binding):
        return None
    x, cos, sin, interleaved = found.values.values()
    x = before_widening(at, x) if dtype_of(x) != dtype_of(turned) else x
    wide = dtype_of(total) != dtype_of(x)
    if dtype_of(x) != dtype_of(turned) or (wide and dtype_of(total) != torch.float32):
        return None
    casts = (
        n for n in close([total], [x, cos, sin])[0] if n > x and at.graph.call(n).name == "cast"
    )
    if any(dtype_of(node) != dtype_of(total) for node in casts):
        return None
    if not same_shape(at.value(cos).shape[-1:], at.value(x).shape[-1:]):
        return None
    head = _whole_head(at, x, parts[1]) if parts else x
    # The plain rule takes all that an idle type_as names for a part of its site, and refuses.
    is_typed = any(nodes.op_name(n) == "type_as" and at.graph.source(n) is x for n in x.users)
    if head is None or not (interleaved or wide or parts or is_typed):
        return None
    return at.replace(_rotated, head, cos, sin, interleaved, wide)


def _whole_head(at: Cursor, front: Node, rest: Node) -> Node | None:
    """The tensor of which the two are the first columns and all the others."""
    last, width = at.value(front).dim() - 1, at.value(front).shape[-1]
    if at.graph.call(at.node).args["dim"] != last or not (back := call_of(at, rest, "slice")):
        return None
    head, first = at.graph.source(back["self"]), call_of(at, front, "slice")
    if not same_shape(at.value(head).shape, at.value(at.node).shape):
        return None
    is_front = head is at.graph.source(front) or (
        first and head is at.graph.source(first["self"]) and _cut(first) == (last, 0, 1)
    )
    return head if is_front and _cut(back) == (last, width, 1) else None


def _cut(args: dict[str, Any]) -> tuple[Any, ...]:
    return args["dim"], args["start"], args["step"]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, wide: bool) -> Tensor:
    if not (interleaved or wide) and same_shape(cos.shape[-1:], x.shape[-1:]):
        return call_if_fit(ops.rope, x, cos, sin)
    return call_if_fit(ops.rotary, [x], cos, sin, [], interleaved, wide)[0]


def _with_half_angles(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    require(same_shape([2 * cos.shape[-1]], x.shape[-1:]), "one angle serves several pairs")
    return call_if_fit(ops.rope, x, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1))


@make_pass
def fuse_rope(together: bool = False) -> list[list[Rule]]:
    """Fuse each rotary position embedding into one kernel.

    With ``together``, queries and keys then share a launch, which also takes their norms.
    """
    return [[rope_variant, rope], *[[queries_with_keys]] * together]
