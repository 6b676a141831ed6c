"""GPTQ: round a weight term by term, and let the later terms make up for each error."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from fxsurgery.ops.packing import Packed
from fxsurgery.passes.weights import grids
from fxsurgery.passes.weights.grids import Format
from fxsurgery.progress import checkpoint

_TERMS_AT_ONCE = 128
_ELEMENTS_AT_ONCE = 1 << 26
_CLIPPINGS = (0.96, 0.92, 0.88, 0.83, 0.77, 0.7)
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.25
# How much of the earlier layers' error a layer makes up for.
_CORRECTION = 0.5
# In medians. A text's first token can be a thousand, and all others would pay for its digits.
_LARGEST_ROW = 4.0
# How far a weight may move. To make up for an outlier, ordinary terms would otherwise be ruined.
_MOST_STEPS = {"int4": 3, "int8": 6, "fp8": 96}


class Statistics:
    """Of the rows that meet a weight, and of how far earlier layers' errors have moved them."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.gram = torch.zeros(width, width, device=device)
        self.drift = torch.zeros_like(self.gram)
        self.count = 0

    def add(self, rows: Tensor, original: Tensor | None = None) -> None:
        rows = rows.reshape(-1, rows.shape[-1]).float()
        sizes = rows.norm(dim=1, keepdim=True)
        most = _LARGEST_ROW * sizes.where(sizes > 0, torch.nan).nanmedian()
        weighted = rows * torch.where(sizes > most, most / sizes, 1.0).square()
        self.gram.addmm_(rows.t(), weighted)
        if original is not None:
            self.drift.addmm_((original.reshape(rows.shape).float() - rows).t(), weighted)
        self.count += len(rows)

    @cached_property
    def factored(self) -> tuple[Tensor, Tensor]:
        """The terms, strongest first, and the upper R with ``R @ R.T`` their damped Gram matrix."""
        energy = self.gram.diagonal()
        order = energy.argsort(descending=True, stable=True)
        # Each term is damped on its own scale, or one outlier would drown all others. A term that
        # was silent here may speak later, so it counts a little. Few rows earn less trust.
        damping = _DAMPING + _DAMPING_FOR_FEW_ROWS * len(energy) / self.count
        added = damping * (energy + energy[energy > 0].median()) / 2
        last_first = order.flip(0)
        damped = (self.gram + added.diag())[last_first][:, last_first]
        return order, torch.linalg.cholesky(damped).flip(0, 1)


def gptq(weight: Tensor, statistics: Statistics, format: Format) -> Packed:
    """``statistics`` are of the rows as they meet the codes. With no signal, it only rounds."""
    if not statistics.gram.any():
        return grids.nearest(weight, format)
    pieces = weight.split(max(1, _ELEMENTS_AT_ONCE // weight.shape[1]))
    fitted = (_channels(each, statistics, format) for each in pieces)
    return Packed(*map(torch.cat, zip(*fitted, strict=True)))


def _channels(weight: Tensor, statistics: Statistics, format: Format) -> Packed:
    order, factor = statistics.factored
    target = grids.rotated(weight, format)
    if statistics.drift.any():
        # Aim at the weight that gives the original model's outputs from the moved inputs.
        moved = (target @ statistics.drift)[:, order.flip(0)].t()
        correction = torch.cholesky_solve(moved, factor.flip(0, 1)).t()
        target = target.index_add(1, order.flip(0), correction, alpha=_CORRECTION)
    groups = grids.grouped(target, format)
    importance = torch.empty_like(factor[0]).index_copy_(0, order, factor.diagonal().square())
    scales = _clipped_grid(groups, grids.grouped(importance, format), format.to, weight.dtype)
    steps = torch.zeros_like(groups)
    of_terms = scales.transpose(0, 1).contiguous()
    which = (order // groups.shape[-1]).tolist()
    found = _in_turn(target.t()[order], [of_terms[i] for i in which], factor, format.to)
    steps.flatten(1)[:, order] = found.t()
    return grids.packed(steps, scales, format.to, weight.dtype)


def _clipped_grid(groups: Tensor, importance: Tensor, to: str, dtype: torch.dtype) -> Tensor:
    """Each end of a group's range moves in while the weighted error falls."""
    widest = grids.extremes(groups)
    if to != "int4":  # With 8 bits a finer step does not pay for a clipped weight.
        return grids.grid(*widest, to, dtype)

    def error(low: Tensor, high: Tensor) -> Tensor:
        scales = grids.grid(low, high, to, dtype)
        misses = grids.rounded(groups, scales, to).mul_(scales[..., :1]).sub_(groups)
        return misses.square_().mul_(importance).sum(-1, keepdim=True)

    best, least = list(widest), error(*widest)
    for share in _CLIPPINGS:
        for end in (0, 1):
            tried = [widest[end] * share if i == end else best[i] for i in (0, 1)]
            now = error(*tried)
            best[end], least = tried[end].where(now < least, best[end]), now.minimum(least)
    return grids.grid(best[0], best[1], to, dtype)


def _in_turn(terms: Tensor, scales: list[Tensor], factor: Tensor, to: str) -> Tensor:
    """The steps of [terms, channels]. The loss is ``|errors.T @ factor|``, one column a term."""
    feedback = (factor / factor.diagonal()).t().contiguous()
    steps, errors = torch.empty_like(terms), torch.empty_like(terms)
    for start in range(0, len(terms), _TERMS_AT_ONCE):
        checkpoint()
        block = slice(start, start + _TERMS_AT_ONCE)
        shifts = feedback[block, :start] @ errors[:start]
        reach = torch.stack(scales[block])[..., 0] * _MOST_STEPS[to]
        for term, (shift, least, most) in enumerate(zip(shifts, -reach, reach, strict=True), start):
            shift = shift.addmv(errors[start:term].t(), feedback[term, start:term])
            aim = shift.clamp_(least, most).add_(terms[term])
            steps[term] = step = grids.rounded(aim[:, None], scales[term], to)[:, 0]
            torch.addcmul(terms[term], step, scales[term][:, 0], value=-1, out=errors[term])
    return steps
