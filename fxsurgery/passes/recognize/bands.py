"""Prove that a mask is a band: it depends only on how far a key lies behind its query."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxsurgery.ir import shims
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.masks import HIDING, LONGEST, Prover, Unproven
from fxsurgery.rewrite import Cursor


class Band(NamedTuple):
    """A query sees its own key, and so many on each side. None stands for all."""

    behind: int | None = None
    ahead: int | None = None

    def __and__(self, other: Band) -> Band:
        limits = ([n for n in pair if n is not None] for pair in zip(self, other, strict=True))
        return Band(*(min(each, default=None) for each in limits))


def read_band(at: Cursor, mask: Node, rows: Any, columns: Any) -> Band | None:
    """For a bool or an additive mask over ``rows`` queries and ``columns`` keys."""
    sizes = shims.expression(rows), shims.expression(columns)
    if (key := (read_band, at.graph.source(mask), *sizes)) not in at.memo:
        try:
            if at.graph.is_constant(mask) and not (held := at.graph.constant(mask)).is_meta:
                with shims.outside_any_trace():
                    at.memo[key] = _of_values(held, rows, columns)
            else:
                at.memo[key] = Band(_reach(at, mask, *sizes, 0), _reach(at, mask, *sizes, 1))
        except (Unproven, RecursionError):
            at.memo[key] = None  # The mask then stays as it is.
    return at.memo[key]


def _of_values(held: torch.Tensor, rows: Any, columns: Any) -> Band | None:
    seen = held if held.dtype == torch.bool else held == 0
    if held.dtype != torch.bool and not (seen | (held <= HIDING)).all():
        return None
    if seen.all():
        return Band()
    if not same_shape(held.shape[-2:], (rows, columns)):
        return None
    first = seen[(0,) * (seen.dim() - 2)]
    behind, ahead = int(first[:, 0].sum()) - 1, int(first[0].sum()) - 1
    if (
        min(behind, ahead) < 0
        or not (seen == torch.ones_like(first).tril(ahead).triu(-behind)).all()
    ):
        return None
    return Band(behind if behind < rows - 1 else None, ahead if ahead < columns - 1 else None)


def _reach(at: Cursor, mask: Node, rows: Any, columns: Any, later: int) -> int | None:
    """How far the query (0) or the key (1) may lie past the other. Found first, and then proved."""
    far, near = (columns, rows) if later else (rows, columns)
    farthest = min(Prover(at).greatest(far), LONGEST) - 1

    def sees(least: int, count: int) -> bool:
        """At each of so many distances, wherever they lie. Raises if they differ."""
        prover = Prover(at)
        start = prover.position(near)
        moved = start + least + (prover.position(count) if count > 1 else 0)
        leading = [prover.position(shims.expression(n)) for n in at.value(mask).shape[:-2]]
        value = prover.broadcast(mask, (*leading, *((start, moved) if later else (moved, start))))
        if at.value(mask).dtype == torch.bool:
            return prover.truth(value)
        if not isinstance(value, int | float) or not (value == 0 or value <= HIDING):
            raise Unproven(f"it adds {value} to some scores")
        return value == 0

    seen = bisect.bisect_left(range(farthest + 1), True, key=lambda distance: not sees(distance, 1))
    if not seen or not sees(0, seen) or (seen <= farthest and sees(seen, farthest + 1 - seen)):
        raise Unproven("it is no band around the diagonal")
    return seen - 1 if seen <= farthest else None
