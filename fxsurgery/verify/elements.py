"""Judge each element on its own scale, since a norm sees only the largest.

Small alone proves nothing: a sum that cancels keeps the error of its terms. So an element that
stands out is a fault only if noise in the place of rounding does not move it as far.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.runtime.running import NodeError, Runner
from fxsurgery.verify.compare import HUGE, Truth, as_real
from fxsurgery.verify.noise import ROUNDINGS, Flipped, Noisy
from fxsurgery.verify.sides import Side, Sides

_PAIRS_OF_RUNS = 6
_MARGIN = 2.0
_FLOAT64_NOISE, _ORDINARY = 1e-13, 1e3
_MOST_AMPLITUDE = 0.25
_SAMPLE = 1 << 14


@dataclass(frozen=True)
class Stray:
    """An element, by its flat index, that lies further off than ``allowed``."""

    flat: int
    allowed: float


@dataclass(frozen=True)
class Elements:
    """One output of a site. ``run`` gives it for a side; ``on_ties`` keeps exact values exact."""

    sides: Sides
    truth: Truth
    device: torch.device
    run: Callable[[Runner, Side], Any]
    on_ties: bool

    def other_function(
        self, unfolded: Any, limit: float, *, opaque: bool, seen: Tensor | None = None
    ) -> Stray | None:
        """Where the sides differ in float64. With ``seen``, only where that is half as large."""
        errors = self.truth.differences(unfolded).abs()
        if seen is not None:
            errors = errors.where(2 * seen >= errors, 0.0)
        allowed = ROUNDINGS * limit * self.truth.values.abs() + self.float64_noise(self.truth)
        spreads = self._spreads(_MARGIN * limit, torch.float32, unfolded, hidden=opaque)
        return _unexplained(errors, allowed, spreads)

    @staticmethod
    def float64_noise(truth: Truth) -> float:
        return _FLOAT64_NOISE * min(truth.max_abs, _ORDINARY)

    def badly_computed(
        self, new: Any, old: Any, unfolded: Any, unit: float, least: float, *others: Any
    ) -> Stray | None:
        """Where ``new`` is far from the truth, from ``old`` and from ``others``.

        ``unit`` is a usual relative error, and no error up to ``least`` counts.
        """
        truth = self.truth
        errors = truth.differences(new).abs()
        for accepted in (old, *others):
            errors = errors.fmin((as_real(new) - as_real(accepted)).abs())
        amplitude = min(ROUNDINGS * unit, _MOST_AMPLITUDE)
        allowed = torch.full_like(errors, least)
        if isinstance(new, Tensor) and (new.is_floating_point() or new.is_complex()):
            sizes = truth.values.abs()
            sizes = sizes if truth.all_ordinary else sizes.where(sizes < HUGE, 0.0)
            allowed += _MARGIN * amplitude * (sizes + _neighbours(sizes, _usual_size(truth)))
        spreads = self._spreads(amplitude, coarsest(self.sides.old), unfolded, hidden=True)
        return _unexplained(errors, allowed, spreads)

    def _spreads(
        self, amplitude: float, dtype: torch.dtype, unfolded: Any, *, hidden: bool
    ) -> Iterator[Tensor]:
        """What each element may be off by, from one more run each.

        ``hidden``: a kernel may cancel terms in a way that no graph shows, as in ``1 + erf(x)``.
        """
        old, new, keep = self.sides.old, self.sides.unfolded, dtype if self.on_ties else None
        stored = new.stored()
        for pair in range(_PAIRS_OF_RUNS):
            for run in (2 * pair, 2 * pair + 1):
                if hidden and pair < 2 and self.sides.site.match:
                    reach = self._moved(Flipped(self.device, run), old, self.truth.values, 0.0)
                    yield _MARGIN * amplitude * reach.fmax(_typical_nearby(reach))
                runner = Noisy(self.device, run, amplitude, keep)
                yield _MARGIN * self._moved(runner, old, self.truth.values, math.inf)
                runner = Noisy(self.device, run + 2 * _PAIRS_OF_RUNS, amplitude, keep, stored)
                yield _MARGIN * self._moved(runner, new, as_real(unfolded), math.inf)

    def _moved(self, runner: Runner, side: Side, plain: Tensor, undefined: float) -> Tensor:
        """How far a run moves each element; ``undefined`` where it gives no number."""
        try:
            result = self.run(runner, side)
        except NodeError:  # Such as a matrix that is positive definite no more.
            return torch.full_like(plain, undefined)
        if isinstance(runner, Noisy):
            result = runner.with_stored_moved(result)
        if not self.truth.has_shape_of(result):
            return torch.full_like(plain, undefined)
        return (as_real(result) - plain).abs().nan_to_num(undefined, undefined)


def coarsest(side: Side) -> torch.dtype:
    """The least precise of the 16- and 32-bit dtypes that the side rounds to."""
    dtypes = {getattr(nodes.value_of(node), "dtype", None) for node in side.nodes}
    return next((each for each in (torch.bfloat16, torch.float16) if each in dtypes), torch.float32)


def _unexplained(errors: Tensor, allowed: Tensor, spreads: Iterable[Tensor]) -> Stray | None:
    at = (errors > allowed).flatten().nonzero().flatten()
    if not len(at):
        return None
    errors, allowed = errors.flatten()[at], allowed.flatten()[at]
    widest = torch.zeros_like(allowed)
    for spread in spreads:
        widest = widest.maximum(spread.flatten()[at])
        if not (errors > allowed + widest).any():
            return None
    worst = (errors / (allowed + widest)).nan_to_num(0.0).argmax()
    return Stray(int(at[worst]), (allowed + widest)[worst].item())


def _usual_size(truth: Truth) -> Tensor:
    """About the RMS of the ordinary values, without fills, zeros and outliers."""
    rest = truth.without_fills()
    sizes = rest.values.flatten()[:: (rest.values.numel() // _SAMPLE) | 1].abs()
    ordinary = (sizes > 0) & (sizes < rest.max_abs)
    return 1.5 * sizes.where(ordinary, math.nan).nanmedian().nan_to_num(0.0)


def _neighbours(sizes: Tensor, most: Tensor) -> Tensor:
    """For each element the RMS of its row, or of its column, or ``most``: the least of them."""
    for axes in _rows_and_columns(sizes):
        norms = torch.linalg.vector_norm(sizes, dim=axes, keepdim=True)
        most = most.minimum(norms * math.sqrt(norms.numel() / sizes.numel()))
    return most


def _typical_nearby(sizes: Tensor) -> Tensor:
    """The same by twice the geometric mean, in which outliers weigh little, and zeros nothing."""
    logarithms = sizes.log().nan_to_num(math.nan, math.nan, math.nan)
    means = [logarithms.nanmean(axes, keepdim=True) for axes in _rows_and_columns(sizes)]
    return 2 * means[0].fmin(means[-1]).exp() if means else sizes


def _rows_and_columns(x: Tensor) -> list[list[int]]:
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    return [group for group in (axes[-1:], axes[:-1]) if group]
