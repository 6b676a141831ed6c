"""Read the mask of one query as a range of keys, whose bounds are known only as the model runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ops.preconditions import broadcasts_to, known, same_shape
from fxsurgery.passes.recognize import masks
from fxsurgery.passes.recognize.reading import before_reshapes, call_of, dtype_of, is_tensor
from fxsurgery.rewrite import Cursor

# With the key's index on its left: which bound a comparison gives, and by how much to lower it.
_BOUNDS = {"le": ("last", 0), "lt": ("last", 1), "gt": ("after", 0), "ge": ("after", 1)}
_MIRRORED = {"le": "ge", "lt": "gt", "gt": "lt", "ge": "le"}


class KeyRange(NamedTuple):
    """The mask is true where all ``others`` are, for keys after one bound and up to the other.

    Each of the others says whether it is [batch, keys], and each bound by how much to lower it.
    With a ``fill``, the one other is an additive mask, which has that outside the bounds.
    """

    others: tuple[tuple[Any, bool], ...] = ()
    after: tuple[Any, int] | None = None
    last: tuple[Any, int] | None = None
    fill: float | None = None


def read_key_range(at: Cursor, mask: Node | None, batch: Any, keys: Any) -> KeyRange:
    if mask is None:
        return KeyRange()
    if dtype_of(mask) != torch.bool:
        return _of_additive(at, mask, batch, keys)._replace(others=((mask, False),))
    if (key := (read_key_range, mask)) not in at.memo:
        others, bounds = [], dict[str, Any]()
        for term in dict.fromkeys(terms_of(at, mask)):
            side, bound = _bound(at, term, batch, keys)
            if bound and side not in bounds:
                bounds[side] = bound
            elif not masks.is_all_true(at, term):
                others.append(_rows_of_mask(at, term) or (term, False))
        at.memo[key] = KeyRange(tuple(others), **bounds) if bounds else KeyRange(((mask, False),))
    return at.memo[key]


def _of_additive(at: Cursor, mask: Node, batch: Any, keys: Any) -> KeyRange:
    """The bounds of ``where(visible, bias, fill)``."""
    while (args := call_of(at, mask, "expand", "reshape")) and _only_broadcasts(at, mask, args):
        mask = args["self"]
    args = call_of(at, mask, "where") or {}
    fill = masks.held_number(at, args.get("other"))
    if fill is None or not torch.finfo(dtype_of(mask)).min < masks.HIDING >= fill:
        return KeyRange()
    within = read_key_range(at, args["condition"], batch, keys)
    return within._replace(fill=fill) if within.after or within.last else KeyRange()


def as_operands(within: KeyRange, keys: Any) -> tuple[Tensor | None, ...]:
    """In a replacement: the mask and the two bounds that the operators take."""
    terms = [term[:, None, None] if is_matrix else term for term, is_matrix in within.others]
    mask = functools.reduce(operator.and_, terms) if terms else None
    sees = None
    if mask is not None and within.fill is not None and math.isfinite(within.fill):
        # A query that sees nothing gets the mean of all the values, so its bounds are lifted.
        sees = (mask > within.fill / 2).any(-1, keepdim=True)
        sees = sees.all(-3, keepdim=True) if sees.dim() > 2 and sees.shape[-3] != 1 else sees

    def placed(bound: Tensor, by: int, lifted: Any) -> Tensor:
        bound = bound.clamp(min=0) - by if by else bound
        return bound if sees is None else bound.where(sees, lifted)

    ends = (within.after, -1), (within.last, keys)
    return mask, *(bound and placed(*bound, lifted) for bound, lifted in ends)


def terms_of(at: Cursor, mask: Node) -> Iterator[Node]:
    """The bool tensors of which the mask is the conjunction."""
    pending, seen = [mask], set()
    while pending:
        if (node := at.graph.source(pending.pop())) in seen:
            continue
        seen.add(node)
        both = call_of(at, node, "bitwise_and", "logical_and", "mul") or {}
        if both and all(is_tensor(each) and dtype_of(each) == torch.bool for each in both.values()):
            pending += both.values()
        elif (args := call_of(at, node, "expand", "reshape")) and _only_broadcasts(at, node, args):
            pending.append(args["self"])
        else:
            yield node


def _only_broadcasts(at: Cursor, node: Node, args: dict[str, Any]) -> bool:
    old, new = at.value(args["self"]).shape, at.value(node).shape
    return bool(call_of(at, node, "expand")) or same_shape(
        (*[1] * (len(new) - len(old)), *old), new
    )


def _bound(at: Cursor, term: Node, batch: Any, keys: Any) -> tuple[str, tuple[Node, int] | None]:
    call = at.graph.call(term)
    if call.name in _BOUNDS and all(
        is_tensor(a) and dtype_of(a) == torch.int64 for a in call.args.values()
    ):
        left, right = call.args["self"], call.args["other"]
        for index, bound, name in ((left, right, call.name), (right, left, _MIRRORED[call.name])):
            shape, value = at.value(index).shape, at.value(bound)
            fits = (
                broadcasts_to(value.shape, (batch, 1, 1, 1))
                and value.device == at.value(index).device
            )
            if fits and shape and known(shape[-1] == keys) and masks.counts_along(at, index, -1):
                return _BOUNDS[name][0], (_less_zeros(at, bound), _BOUNDS[name][1])
    return "", None


def _rows_of_mask(at: Cursor, term: Node) -> tuple[Node, bool] | None:
    """Hugging Face gathers a padding mask element by element, where a view would do."""
    args = call_of(at, term, "index")
    if not args or len(args["indices"]) != 2 or not all(map(is_tensor, args["indices"])):
        return None
    shape = at.value(args["self"]).shape
    if len(shape) != 2 or not same_shape(at.value(term).shape, (shape[0], 1, 1, shape[1])):
        return None
    wanted = (((shape[0], 1, 1, 1), 0), ((1, 1, 1, shape[1]), 3))
    in_order = all(
        same_shape(at.value(index).shape, sizes)
        and dtype_of(index) == torch.int64
        and masks.counts_along(at, index, axis)
        for index, (sizes, axis) in zip(args["indices"], wanted, strict=True)
    )
    return (at.graph.source(args["self"]), True) if in_order else None


def _less_zeros(at: Cursor, bound: Node) -> Node:
    """A single position is spelled ``arange(1) + position``, and then reshaped."""
    added = call_of(at, before_reshapes(at, bound), "add")
    if added and added["alpha"] == 1 and known(at.value(bound).numel() == 1):
        zeros, position = added["self"], added["other"]
        fits = is_tensor(position) and dtype_of(position) == torch.int64
        if (
            fits
            and at.value(position).device == at.value(bound).device
            and at.value(position).dim() <= 4
            and masks.is_all_zero(at, zeros)
        ):
            return at.graph.source(position)
    return at.graph.source(bound)
