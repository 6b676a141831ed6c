"""Values that chance never draws: ties, thresholds, far integers, whole masks, NaN."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fxsurgery.runtime.running import laid_out_like, unexpanded
from fxsurgery.verify.activations import Free, Freedom, is_flags
from fxsurgery.verify.compare import MASKED
from fxsurgery.verify.survey import Survey

HALVES = tuple(step / 2 for step in range(-7, 8))
FEW = 4  # Elements, of which chance would tie none.
Place = Literal["first", "last", "scattered"]

_MOST_THRESHOLD = 2.0**24
_MOST_LITERALS = 8
_HAIR = 1 + 2.0**-13  # float32 tells this from 1, and no 16-bit float does.


def _generator(real: Tensor, index: int, seed: int = 0) -> torch.Generator:
    return torch.Generator(real.device).manual_seed(1009 * seed + index)


def _chances(real: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(real.shape, generator=generator, device=real.device)


def is_mask(x: Tensor) -> bool:
    if x.is_floating_point():
        hides = x <= -MASKED
        return x.numel() > 1 and (is_flags(x) or bool(hides.any() & (hides | (x == 0)).all()))
    return not x.is_complex() and is_flags(x)


def is_number(x: Tensor, freedom: Freedom) -> bool:
    """Whether integers are more than flags. A lone 0 or 1 is where a count starts."""
    is_lone = freedom == "unbounded" and x.shape in ((), (1,)) and x.dtype != torch.bool
    return is_lone or not is_flags(x)


def thresholds(survey: Survey, values: Sequence[Any], *, finely: bool) -> tuple[float, ...]:
    """What the site compares with, what arithmetic turns into that, and their neighbours.

    ``finely`` adds neighbours that only 32 bits hold.
    """
    hair = _HAIR if finely else 1.0
    tensors = [x for x in values if isinstance(x, Tensor) and x.numel() == 1 and not x.is_complex()]
    compared = _some([*survey.compared, *(float(x.item()) for x in tensors)])
    found = {c + step for c in compared for step in (0, -1, 1, -c / 64, c / 64, -2 * c)}
    for c in compared:
        found.update((math.sqrt(abs(c)), c / hair, c * hair))
        for m in _some(survey.factors - {0.0}):
            found.update((c - m, c + m, c / m, c * m, m - c, c / m * hair, c * m * hair))
    return tuple(sorted(x for x in found if abs(x) <= _MOST_THRESHOLD))


def _some(literals: Iterable[float]) -> list[float]:
    return sorted({x for x in literals if abs(x) <= _MOST_THRESHOLD})[-2 * _MOST_LITERALS :]


def from_pool(values: Sequence[Any], free: Free, pool: Sequence[float], seed: int) -> list[Any]:
    """Inputs made of few values, and of each other's, so that ties abound.

    Floats come in float64, where 0.3 meets the literal 0.3 as it does in their own dtype.
    """
    result = list(values)
    for index, freedom in free.items():
        real = unexpanded(values[index])
        is_float = real.is_floating_point()
        if freedom == "index" or real.is_complex() or not (is_float or is_number(real, freedom)):
            continue
        low, high = _reach(real, freedom == "unbounded")
        choices = [x for x in pool if low <= x <= high and (is_float or x == int(x))]
        if not choices:
            continue
        generator, dtype = _generator(real, index, seed), torch.float64 if is_float else real.dtype
        table = torch.tensor(choices, dtype=dtype, device=real.device)
        drawn = table[_dealt(real, len(table), generator, seed)]
        twins = [x for i, x in enumerate(result) if (i < index or i not in free) and _fits(x, real)]
        second_pass = real.numel() <= FEW and seed * real.numel() // len(table) % 2
        for twin in (twin.to(dtype) for twin in twins):
            takes = _chances(real, generator) < (1.0 if second_pass else 0.25) / len(twins)
            drawn = twin.where(takes & (low <= twin) & (twin <= high), drawn)
        if is_float:
            drawn = drawn.where(real > -MASKED, real)
        result[index] = laid_out_like(values[index], drawn)
    return result


def _reach(real: Tensor, unbounded: bool) -> tuple[float, float]:
    """The least and the greatest that an input may be."""
    if not real.is_floating_point():
        limits = torch.iinfo(real.dtype)
        return (limits.min, limits.max) if unbounded else (int(real.min()), int(real.max()))
    top = torch.finfo(real.dtype).max
    least = real.min().item()
    if least < 0 or (unbounded and real.numel() > 1):
        return -top, top
    return (torch.finfo(real.dtype).tiny if least else 0.0), top  # It may meet a logarithm.


def _dealt(real: Tensor, count: int, generator: torch.Generator, seed: int) -> Tensor:
    """Random positions in a pool. A small input takes it in turns, so that none is missed."""
    if real.numel() > 16 * count:
        return torch.randint(count, real.shape, generator=generator, device=real.device)
    order = _chances(real, generator).flatten().argsort().view(real.shape)
    return (order + seed * real.numel()) % count


def _fits(other: Any, real: Tensor) -> bool:
    if not isinstance(other, Tensor) or other.is_complex() or other.itemsize == 1:
        return False
    sizes = zip(reversed(other.shape), reversed(real.shape), strict=False)
    broadcasts = other.dim() <= real.dim() and all(a in (1, b) for a, b in sizes)
    return broadcasts and other.is_floating_point() == real.is_floating_point()


def far_integers(values: Sequence[Any], which: Sequence[int], bits: int) -> list[Any]:
    """Integers of every length up to ``bits``, or up to what their dtype holds."""
    result = list(values)
    for index in which:
        real = unexpanded(values[index])
        generator, limits = _generator(real, index), torch.iinfo(real.dtype)
        top = min(2**bits - 1, limits.max)
        options: dict[str, Any] = {"generator": generator, "device": real.device}
        drawn = torch.randint(top + 1, real.shape, **options)
        drawn >>= torch.randint(top.bit_length(), real.shape, **options)
        drawn = drawn.where((_chances(real, generator) < 0.5) | (limits.min == 0), -drawn)
        drawn.view(-1)[0], drawn.view(-1)[1:2] = top - 2 * index, max(-top, limits.min)
        result[index] = laid_out_like(values[index], drawn.to(real.dtype))
    return result


def shifted(values: Sequence[Any], offsets: dict[int, int]) -> list[Any]:
    """Indices moved all alike, so that those which differed still do."""
    return [
        laid_out_like(x, unexpanded(x) + offsets[index]) if index in offsets else x
        for index, x in enumerate(values)
    ]


def spread(values: Sequence[Any], which: Sequence[int]) -> list[Any]:
    """Indices moved apart, each by its rank: equal ones part, and a run of them gets gaps."""
    result = list(values)
    for index in which:
        real = unexpanded(values[index])
        ranks = real.flatten().argsort(stable=True).argsort().view(real.shape)
        result[index] = laid_out_like(values[index], real + ranks.to(real.dtype))
    return result


def whole_masks(
    values: Sequence[Any], masks: Sequence[int], value: bool, *, by_row: bool
) -> list[Any]:
    """Masks that are ``value`` throughout, or in every other row."""
    result = list(values)
    for index in masks:
        real = unexpanded(values[index])
        drawn = torch.full_like(real, value, dtype=torch.bool).contiguous()
        if by_row and real.numel() > 1:
            drawn ^= _exceptions(real.squeeze(), _generator(real, index)).view(real.shape)
        result[index] = _as_mask(drawn, values[index])
    return result


def _exceptions(real: Tensor, generator: torch.Generator) -> Tensor:
    """None in every other row along each axis. Of the rest, every other has just one."""
    found = _chances(real, generator) < 0.5
    rows, leading = found.view(-1, real.shape[-1]), real.shape[:-1] or (1,)
    places = torch.unravel_index(torch.arange(len(rows), device=real.device), leading)
    is_odd = torch.stack(places).sum(0) % 2 == 1
    rows &= (is_odd & (is_odd.cumsum(0) % 2 == 0))[:, None]
    rows[:, 0], rows[:, -1] = False, is_odd
    return found


def _as_mask(flags: Tensor, like: Tensor) -> Tensor:
    if like.is_floating_point() and (fill := like.min()) < 0:
        return laid_out_like(like, fill.where(~flags, 0.0))
    return laid_out_like(like, flags.to(like.dtype))


def with_nan(values: Sequence[Any], masks: Sequence[int], index: int, place: Place) -> list[Any]:
    """NaN in one input. Masks differ at their two ends, so that it is hidden at one of them."""
    result = list(values)
    for mask in masks:
        real = unexpanded(values[mask])
        drawn = _chances(real, _generator(real, mask)) < 0.5
        rows = drawn.view(-1, next((n for n in reversed(real.shape) if n > 1), 1))
        rows[:, 0], rows[:, -1] = True, False
        result[mask] = _as_mask(drawn, values[mask])
    drawn = unexpanded(values[index]).clone(memory_format=torch.contiguous_format)
    if place == "scattered":
        drawn.masked_fill_(_chances(drawn, _generator(drawn, index, 1)) < 0.25, math.nan)
    drawn.view(-1)[-1 if place == "last" else 0] = math.nan
    result[index] = laid_out_like(values[index], drawn)
    return result
