"""From a rank's positions in a result to those in the operand: repeated, reshaped or packed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy
from torch import Tensor

from fxsurgery.ir.placement import Indices, Placement, stacked
from fxsurgery.ops.packing import BLOCK_BYTES, terms_in
from fxsurgery.parallel.needs import Indivisible


def sources_of_repeats(positions: Indices, size: int, sources: int) -> Indices:
    """The key heads that these query heads share. A rank must repeat each equally often."""
    of_each = positions // (size // sources)
    own = stacked([numpy.unique(row) for row in of_each])
    if own is None or not numpy.array_equal(
        own.repeat(of_each.shape[1] // own.shape[1], 1), of_each
    ):
        raise Indivisible(_uneven([sources, size // sources], len(positions)))
    return own


def _uneven(sizes: Sequence[int], ranks: int) -> str:
    first, *rest = [size for size in sizes if size != 1]
    groups = f"{first} heads or groups of {' × '.join(map(str, rest))}"
    return f"{groups} do not divide among {ranks} ranks"


def common_bounds(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[int, int]]:
    """The places between axes that both shapes have, as an axis of each."""
    bounds = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        if i > bounds[-1][0] and j > bounds[-1][1]:
            sides = ((old[:i], new[:j]), (old[i:], new[j:]))
            if any(math.prod(a) == math.prod(b) != 0 for a, b in sides):
                bounds.append((i, j))
    return [*bounds, (len(old), len(new))]


def traced_back(
    wanted: Placement, first: int, new: Sequence[int], old: Sequence[int]
) -> dict[int, Indices]:
    """The positions along the ``old`` axes that become the wanted ones along the ``new``."""
    ranks = len(next(iter(wanted.values())))
    flat = numpy.zeros((ranks, 1), numpy.int64)
    for axis, size in enumerate(new, first):
        along = wanted.get(axis, numpy.arange(size)[None])
        flat = (flat[:, :, None] * size + along[:, None, :]).reshape(ranks, -1)
    axes, count = {}, 1
    for axis, positions in enumerate(numpy.unravel_index(flat, old)):
        own = stacked([numpy.unique(row) for row in positions])
        count *= 0 if own is None else own.shape[1]
        if own is not None and own.shape[1] < old[axis]:
            axes[axis] = own
    if count != flat.shape[1]:
        raise Indivisible(_uneven(old, ranks))
    return axes


def in_packed(wanted: Placement, codes: Tensor, scales: Tensor) -> tuple[Placement, Placement]:
    """Of the codes and the scales, for part of a quantised weight. Groups must stay whole."""
    last = codes.dim() - 1
    if last not in wanted:
        return wanted, wanted
    terms, groups = wanted[last], scales.shape[last]
    in_a_byte, in_a_group = terms_in(codes) // codes.shape[last], terms_in(codes) // groups
    unit = max(BLOCK_BYTES * in_a_byte, in_a_group if groups > 1 else 1)
    whole = (terms[:, ::unit, None] // unit * unit + numpy.arange(unit)).reshape(len(terms), -1)
    if not numpy.array_equal(whole, terms):
        raise Indivisible(
            f"a rank's {terms.shape[1]} input features are no whole groups of {unit} quantised "
            "weights. Quantise with a smaller group, or after tensor_parallel"
        )
    others = {axis: each for axis, each in wanted.items() if axis != last}
    of_scales = {last: terms[:, ::in_a_group] // in_a_group} if groups > 1 else {}
    return Placement({**others, last: terms[:, ::in_a_byte] // in_a_byte}), Placement(
        others | of_scales
    )
