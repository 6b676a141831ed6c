"""The call of ``scaled_dot_product_attention`` that stands for hand-written attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery.passes.recognize.layouts import Layout, Layouts, Sizes, permuted, sizes_in
from fxsurgery.passes.recognize.masks import HIDING
from fxsurgery.passes.recognize.reading import call_of, dtype_of, same_sizes
from fxsurgery.passes.recognize.scores import Mask, Multiplier
from fxsurgery.rewrite import Binding, Cursor, require


class Term(NamedTuple):
    """A ``Mask`` in the terms of the replacement."""

    layout: Layout
    when: bool | None
    fill: float
    factor: float
    factors: list[tuple[Layout, bool]]


class Result(NamedTuple):
    """``blind`` is what a query that sees no key gets: "zeros", "nan" or the values' "mean".

    With ``may_absorb``, a row of the mask may hold nothing above ``HIDING``.
    """

    blind: str
    may_absorb: bool
    shape: Sizes | None
    order: tuple[int, ...]
    dtype: torch.dtype


def factors_of(layouts: Layouts, multipliers: Sequence[Multiplier]) -> list[tuple[Layout, bool]]:
    found = [(layouts.of_mask(each.tensor, each.place), each.divides) for each in multipliers]
    for each in multipliers:
        require(
            not Cursor.value(each.tensor).dim() or layouts.has_keys(each.place),
            f"{each.tensor.name} scales the keys of one query differently",
        )
    return found


def term_of(layouts: Layouts, mask: Mask, dtype: torch.dtype) -> Term:
    fill = max(mask.fill, torch.finfo(dtype).min) if math.isfinite(mask.fill) else mask.fill
    layout = layouts.of_mask(mask.tensor, mask.place)
    return Term(layout, mask.when, fill, mask.factor, factors_of(layouts, mask.multipliers))


def attention(
    tensors: list[Tensor],
    operands: list[Layout],
    factors: list[tuple[Layout, bool]],
    terms: list[Term],
    form: Result,
    dtype: torch.dtype,
    **options: Any,
) -> Tensor:
    query, key, value = (_cast(layout.of(tensors), dtype) for layout in operands)
    query = _cast(_multiplied(query, factors, tensors), dtype)
    mask = functools.reduce(functools.partial(_with_term, tensors, dtype), terms, None)
    while mask is not None and mask.dim() < 2:
        mask = mask.unsqueeze(0)
    highest = None
    if mask is not None and form.may_absorb:
        query, mask, highest = _guarded(query, mask)

    if query.dim() == key.dim() == value.dim() == 3:  # The fused kernels take four axes only.
        result = F.scaled_dot_product_attention(
            query[None], key[None], value[None], _lifted(mask), **options
        )[0]
    else:
        result = F.scaled_dot_product_attention(query, key, value, mask, **options)
    if mask is not None and form.blind != "zeros":
        # For a query that sees no key SDPA gives zeros; the hand-written code did not.
        if highest is not None:
            sees = highest != -torch.inf
        else:
            sees = (mask if mask.dtype == torch.bool else mask != -torch.inf).any(-1, keepdim=True)
        result = torch.where(
            sees, result, value.mean(-2, keepdim=True) if form.blind == "mean" else torch.nan
        )
    if form.shape is not None:
        result = result.reshape(sizes_in(tensors, form.shape))
    return _cast(permuted(result, form.order), form.dtype)


def _guarded(query: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's CUDA kernels overflow on a row of huge fills. Its scores count for nothing."""
    highest = mask.amax(-1, keepdim=True)
    absorbs = (highest <= HIDING) & (highest != -torch.inf)
    return query * absorbs.logical_not(), mask - torch.where(absorbs, highest, 0.0), highest


def _guarded_query(query: Tensor, mask: Tensor) -> Tensor:
    return _guarded(query, mask)[0]


def _guarded_mask(mask: Tensor) -> Tensor:
    return _guarded(mask, mask)[1]


def unguarded(at: Cursor, query: Node, mask: Node | None) -> tuple[Node, Node | None]:
    """Both from before that guard, for an operator that does not overflow."""
    if call_of(at, mask, "sub") and call_of(at, query, "mul"):
        zeroed, raised = at.match(_guarded_query, query), at.match(_guarded_mask, mask)
        if isinstance(zeroed, Binding) and isinstance(raised, Binding):
            given, bias = (at.graph.source(zeroed.values[name]) for name in ("query", "mask"))
            is_alike = same_sizes(given, query) and dtype_of(given) == dtype_of(query)
            if is_alike and bias is at.graph.source(raised.values["mask"]):
                return given, bias
    return query, mask


def _with_term(
    tensors: list[Tensor], dtype: torch.dtype, mask: Tensor | None, term: Term
) -> Tensor:
    given = term.layout.of(tensors)
    if term.when is None:
        bias = _cast(given, dtype)
        bias = bias if term.factor == 1 else bias * term.factor
        bias = _cast(_multiplied(bias, term.factors, tensors), dtype)
        return bias if mask is None else _additive(mask, dtype) + bias
    if term.fill == -math.inf and (mask is None or mask.dtype == torch.bool):
        visible = given.logical_not() if term.when else given
        return visible if mask is None else mask & visible
    mask = given.new_zeros(given.shape, dtype=dtype) if mask is None else _additive(mask, dtype)
    return torch.where(given, term.fill, mask) if term.when else torch.where(given, mask, term.fill)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return _cast(torch.where(mask, 0.0, -torch.inf), dtype) if mask.dtype == torch.bool else mask


def _multiplied(x: Tensor, factors: list[tuple[Layout, bool]], tensors: list[Tensor]) -> Tensor:
    for layout, divides in factors:
        x = x / layout.of(tensors) if divides else x * layout.of(tensors)
    return x


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _lifted(mask: Tensor | None) -> Tensor | None:
    return mask[None] if mask is not None and mask.dim() == 3 else mask
