"""How far one tensor lies from another."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Beyond this a value is a mask's stand-in for infinity, and would drown every error.
HUGE = 1e30
MASKED = 1e4  # The least that models subtract to hide a score.
DECADES = (-16, 4)
BINS = 60
_HISTOGRAM_SAMPLE = 1 << 18
_LEAST_FILL, _GAP = 10, 7  # In octaves.


@dataclass(frozen=True)
class Distance:
    """``l2`` is relative to the truth's norm; ``worst`` is the largest absolute difference."""

    l2: float = 0.0
    worst: float = 0.0

    def __or__(self, other: Distance) -> Distance:
        return Distance(max(self.l2, other.l2), max(self.worst, other.worst))


def decibels(relative_l2: float) -> float:
    """A relative L2 error as a signal-to-noise ratio."""
    return -20 * math.log10(relative_l2) if relative_l2 else math.inf


def rounding_of(dtype: torch.dtype) -> float:
    """The RMS of the relative error that one rounding makes."""
    return 0.21 * torch.finfo(dtype).eps


def as_real(value: Any) -> Tensor:
    """Any tensor or number as float64."""
    if not isinstance(value, Tensor):
        return torch.tensor(math.nan if value is None else value, dtype=torch.float64)
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double()


def largest(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, math.inf).item() if x.numel() else 0.0


def fills_begin_at(x: Tensor) -> float:
    """The size from which values tower over all the rest, as fills do; infinity if none does."""
    if largest(x) < 2.0 ** (_LEAST_FILL - 1):
        return math.inf
    sizes = x.abs().nan_to_num(0.0, 0.0).float().frexp().exponent.clamp(0, 128)
    octaves = sizes.flatten().bincount().nonzero().flatten().tolist()
    gaps = (b for a, b in itertools.pairwise(octaves) if b >= _LEAST_FILL and b - a >= _GAP)
    return 2.0 ** (next(gaps, math.inf) - 1)


def kinds(x: Tensor) -> Tensor:
    """0 for an ordinary number, and a code of its own for NaN, each infinity and each huge sign."""
    size = (x.abs() >= HUGE).to(torch.int8) + x.isinf()
    return torch.where(x < 0, -size, size).masked_fill(x.isnan(), 3)


class Truth:
    """A float64 result, against which others are measured where both hold ordinary numbers."""

    def __init__(self, value: Any) -> None:
        self.values = ordinary = as_real(value)
        self.max_abs = largest(ordinary)
        self.all_ordinary = self.max_abs < HUGE
        if not self.all_ordinary:
            ordinary = ordinary[ordinary.abs() < HUGE]
            self.max_abs = largest(ordinary)
        self.count = ordinary.numel()
        self.norm = torch.linalg.vector_norm(ordinary).item()
        self.rms = self.norm / math.sqrt(self.count or 1)

    def without_fills(self) -> Truth:
        """The truth of the other values, whose errors the norm of the fills would drown."""
        if self.max_abs < 2.0 ** (_LEAST_FILL - 1):
            return self
        start = fills_begin_at(self.values)
        if start > self.max_abs:
            return self
        return Truth(self.values.where(self.values.abs() < start, math.nan))

    def differences(self, value: Any) -> Tensor:
        other = as_real(value)
        if self.all_ordinary and largest(other) < HUGE:
            is_copy = isinstance(value, Tensor) and value.dtype.itemsize < 8
            fits = is_copy and other.shape == self.values.shape and other.is_contiguous()
            return other.sub_(self.values) if fits else other - self.values
        differences = other - self.values
        return differences.where((other.abs() < HUGE) & (self.values.abs() < HUGE), 0.0)

    def distance(self, value: Any) -> Distance:
        differences = self.differences(value)
        norm = torch.linalg.vector_norm(differences).item()
        return Distance(norm / self.norm if self.norm else norm, largest(differences))

    def misplaced(self, value: Any, accepted: Any = None, *, lenient: bool = False) -> str:
        """Where ``value`` has or lacks NaN or infinity, unlike both the truth and ``accepted``.

        With ``lenient``, anything goes where either of those is not finite.
        """
        other = as_real(value)
        if self.all_ordinary and largest(other) < HUGE:
            return ""
        usual = self.values if accepted is None else as_real(accepted)
        found = kinds(other)
        wrong = (found != kinds(self.values)) & (found != kinds(usual))
        if lenient:
            wrong &= self.values.isfinite() & usual.isfinite()
        count = int(wrong.sum())
        if not count:
            return ""
        first = int(wrong.flatten().to(torch.uint8).argmax())
        got, wanted = (x.flatten()[first].item() for x in (other, usual))
        return (
            f"{got:.4g} in place of {wanted:.4g} at {_index(first, other)} "
            f"({count} of {other.numel()} values)"
        )

    def worst_place(self, value: Any) -> str:
        return self.place(value, int(self.differences(value).abs().flatten().argmax()))

    def place(self, value: Any, flat: int) -> str:
        got, wanted = (x.flatten()[flat].item() for x in (as_real(value), self.values))
        return f"{got:.6g} in place of {wanted:.6g} at {_index(flat, self.values)}"

    def has_shape_of(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return self.values.dim() == 0
        return self.values.shape == (*value.shape, *[2] * value.is_complex())

    def histogram(self, value: Any) -> tuple[int, ...]:
        """Counts of errors relative to the truth's RMS, in ``BINS`` steps over ``DECADES``."""
        stride = (self.values.numel() // _HISTOGRAM_SAMPLE) | 1
        errors = self.differences(value).flatten()[::stride].abs()
        decades = (errors / (self.rms or 1.0)).log10().clamp(*DECADES).float().cpu()
        return tuple(map(int, decades.histc(BINS, *DECADES).tolist()))


def identical(a: Any, b: Any) -> bool:
    """Equal element for element, NaN included."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return bool(a == b) or (a != a and b != b)
    if a.dtype.itemsize == 1:
        a, b = a.float(), b.float()
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _index(flat: int, like: Tensor) -> list[int]:
    index = []
    for size in reversed(like.shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return index[::-1]
