"""Values for a site that the example does not reach."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.canonical import canonical
from fxsurgery.runtime.running import laid_out_like, unexpanded
from fxsurgery.verify import edge_cases
from fxsurgery.verify.activations import Free, Freedom, is_flags
from fxsurgery.verify.compare import HUGE
from fxsurgery.verify.float64 import WIDER
from fxsurgery.verify.sides import Sides
from fxsurgery.verify.survey import Survey

Draw = Callable[[Sequence[Any]], list[Any]]
Check = Literal[
    "function",
    "function by element",
    "overflow",
    "rounding",
    "rounding by element",
    "budget",
    "NaN",
]

_FUNCTION: tuple[Check, ...] = ("function", "function by element")
_BY_NORM: tuple[Check, ...] = (*_FUNCTION, "overflow", "rounding")
_BY_ELEMENT: tuple[Check, ...] = ("function by element", "rounding by element")
_MOST_DRAWS, _MOST_DRAWS_OF_FEW = 8, 48
_HALF_LIMIT = 6e4  # A number from here on stands for float16's largest, 65504, or for infinity.
_MOST_EXTREME = 2.0**24
_LEAST_FLOOR, _MOST_FLOOR = 1e-30, 0.05
_MOST_INTEGER = 2**61  # The width of a range must fit int64.
_CLAMPS = ("clamp", "hardtanh", "minimum", "maximum", "nan_to_num")


@dataclass(frozen=True)
class Probe:
    """``size`` gives the new RMS of an input from its real one and whether it is float16.

    ``slack`` widens what rounding may cost, since extremes put the whole error in a few elements.
    ``asks`` is what the new side is held to besides its NaN and infinity in float64.
    A ``tentative`` probe is dropped without a note if the old side does not take it.
    """

    name: str
    size: Callable[[float, bool], float] = lambda rms, half: rms
    slack: float = 1.0
    asks: tuple[Check, ...] = (*_BY_NORM, "rounding by element")
    tentative: bool = False


FRESH = Probe("fresh random values")
TINY = Probe(
    "tiny values", lambda rms, half: 2.0**-8 if half else min(1e-4, rms / 16), 8.0, _BY_NORM
)
LARGE = Probe("large values", lambda rms, half: 32.0 if half else max(1e3, 16 * rms), 8.0, _BY_NORM)
ZEROS = Probe("zeros", lambda rms, half: 0.0, asks=("overflow",))
NEGATIVE = Probe("negative values")
# A right spelling may overflow here on its way, unless the site is there to prevent that.
EXTREME = Probe("values up to float16's largest and beyond", asks=_FUNCTION)
SATURATING = replace(EXTREME, asks=(*_FUNCTION, "overflow"))
BEYOND_HALF = Probe(
    "values beyond float16's range", slack=8.0, asks=(*SATURATING.asks, "rounding by element")
)
INFINITE = Probe("infinite values", asks=(*_FUNCTION, "overflow"))
# One rounding can turn a tie, so norms say nothing here.
TIES = Probe("ties and halves", asks=(*_BY_ELEMENT, "overflow"), tentative=True)
THRESHOLDS = Probe("the site's own thresholds", asks=_BY_ELEMENT, tentative=True)
FAR = Probe("far integers", slack=8.0, asks=(*_BY_ELEMENT, "rounding"), tentative=True)
PAST_16_BITS = replace(FAR, asks=(*FAR.asks, "overflow"))
LAST_INDICES = Probe("the last valid indices", tentative=True)
SPREAD = Probe("indices moved apart", tentative=True)
BEHIND_INDICES = Probe("other values behind an index", tentative=True)
NAN = Probe("NaN", asks=("NaN",), tentative=True)
# The model's inputs at another size or position. A site may have few elements there.
MADE_UP = Probe("made-up inputs", slack=2.0, asks=(*FRESH.asks, "budget"), tentative=True)


def by_size(sides: Sides, values: Sequence[Any], free: Free) -> Iterator[tuple[Probe, Draw]]:
    """Random values of each size and sign. The last four come only where they can tell."""
    found = [FRESH, TINY, LARGE, ZEROS]
    if any(free[index] == "unbounded" and _may_turn_negative(values[index]) for index in free):
        found.append(NEGATIVE)
    if any(values[index].is_floating_point() for index in free):
        if any(map(_stops_overflow, sides.old.nodes)):
            found += [SATURATING, INFINITE]
        elif sides.site.accuracy != "lossy" and _narrows_the_range(sides):
            found.append(BEYOND_HALF)
        elif any(map(_has_a_limit, (*sides.old.nodes, *sides.new.nodes))):
            found += [] if _masks_scores(sides.old.nodes) else [EXTREME]
    return ((probe, partial(probed, probe, free=free)) for probe in found)


def under_floors(survey: Survey, free: Free) -> Iterator[tuple[Probe, Draw]]:
    """Values so small that even their norm is under the least threshold, such as an ``eps``."""
    if floors := [abs(x) for x in survey.compared if _LEAST_FLOOR < abs(x) < _MOST_FLOOR]:
        size = min(floors) / 1024
        probe = Probe(
            "values under the site's floor",
            lambda rms, half: max(size, 2.0**-22) if half else size,
            asks=_BY_ELEMENT,
            tentative=True,
        )
        yield probe, partial(probed, probe, free=free)


def on_ties(survey: Survey, values: Sequence[Any], free: Free) -> Iterator[tuple[Probe, Draw]]:
    """Several draws for small inputs, which cannot hold the whole pool at once."""
    smallest = min(values[index].numel() for index in free)
    largest = max(values[index].numel() for index in free)
    pools = {TIES: edge_cases.HALVES}
    finely = all(values[index].itemsize > 2 for index in free)
    if survey.compares and (pool := edge_cases.thresholds(survey, values, finely=finely)):
        pools[THRESHOLDS] = pool
    for probe, pool in pools.items():
        room = min(largest / 4, smallest if smallest > 1 else largest)
        most = _MOST_DRAWS_OF_FEW if largest <= edge_cases.FEW else _MOST_DRAWS
        for seed in range(min(math.ceil(len(pool) / room), most)):
            yield probe, partial(_from_pool, free=free, pool=pool, seed=seed)


def _from_pool(values: Sequence[Any], free: Free, pool: Sequence[float], seed: int) -> list[Any]:
    integers = {index: free[index] for index in free if not values[index].is_floating_point()}
    drawn = edge_cases.from_pool(values, free, pool, seed)
    return probed(FRESH, drawn, {i: how for i, how in integers.items() if drawn[i] is values[i]})


def on_whole_masks(
    values: Sequence[Any], free: Free, masks: Sequence[int]
) -> Iterator[tuple[Probe, Draw]]:
    # Beside a finite fill, what is left of a score is up to each kernel's rounding.
    finite_fill = any(-math.inf < values[index].min() < 0 for index in masks)
    asks = _FUNCTION if finite_fill else FRESH.asks
    rest = {index: how for index, how in free.items() if index not in masks}
    has_rows = any(sum(n > 1 for n in unexpanded(values[index]).shape) > 1 for index in masks)
    for by_row in (False, True)[: bool(masks) + has_rows]:
        for value in (False, True):
            name = f"{'rows of a mask' if by_row else 'masks'} that are all {str(value).lower()}"
            mask = partial(edge_cases.whole_masks, masks=masks, value=value, by_row=by_row)
            yield Probe(name, asks=asks, tentative=True), after_fresh(mask, rest)


def after_fresh(draw: Draw, free: Free) -> Draw:
    return lambda values: draw(probed(FRESH, values, free))


def _may_turn_negative(x: Tensor) -> bool:
    if x.is_floating_point():
        return x.numel() > 1 and bool((x >= 0).all())
    return not x.is_complex() and not is_flags(x)


def _is_half(node: Node) -> bool:
    return getattr(nodes.value_of(node), "dtype", None) == torch.float16


def _narrows_the_range(sides: Sides) -> bool:
    return any(map(_is_half, sides.new.nodes)) and not any(map(_is_half, sides.old.nodes))


def _has_a_limit(node: Node) -> bool:
    return _is_half(node) or canonical(node).name in _CLAMPS


def _stops_overflow(node: Node) -> bool:
    call = canonical(node)
    bounds = [abs(bound) for bound in call.args.values() if isinstance(bound, int | float)]
    saturates = call.name in _CLAMPS and any(_HALF_LIMIT <= bound < 2**16 for bound in bounds)
    return saturates or call.name in ("nan_to_num", "isinf", "isfinite")


def _masks_scores(site: Sequence[Node]) -> bool:
    """Scores of extreme values pass any finite fill in float64. In float16 they overflow first."""
    names = {canonical(node).name for node in site}
    return (
        "softmax" in names and bool(names & {"masked_fill", "where"}) and names.isdisjoint(_CLAMPS)
    )


def probed(probe: Probe, values: Sequence[Any], free: Free) -> list[Any]:
    """``values`` with those at ``free`` drawn anew in the same layout, the same each time."""
    result = list(values)
    floats = [index for index in free if values[index].is_floating_point()]
    # A positive input may be a scale, which would cancel the probe if it grew along.
    scales = {i for i in floats if values[i].numel() == 1 or bool((values[i] > 0).all())}
    for index, freedom in free.items():
        real = unexpanded(values[index])
        generator = torch.Generator(real.device).manual_seed(4 * index + 7919)
        stays = index in scales and len(scales) < len(floats) and probe is not BEYOND_HALF
        if probe is NEGATIVE:
            stays = freedom != "unbounded" or not _may_turn_negative(values[index])
        if real.is_floating_point() or real.is_complex():
            drawn = _numbers(FRESH if stays else probe, real, generator)
        else:
            drawn = _integers(probe, real, freedom, generator)
        result[index] = laid_out_like(values[index], drawn)
    return result


def _integers(probe: Probe, real: Tensor, freedom: Freedom, generator: torch.Generator) -> Tensor:
    if freedom != "index" and is_flags(real):
        chances = torch.rand(real.shape, generator=generator, device=real.device)
        return (chances < 0.75).to(real.dtype)
    low, high = int(real.min()), int(real.max())
    first = low
    if freedom == "unbounded" and probe in (LARGE, ZEROS, NEGATIVE):
        high = min(int(probe.size(max(-low, high), False)), torch.iinfo(real.dtype).max)
        signed = real.dtype.is_signed and (low < 0 or probe is NEGATIVE)
        low, first = (-high, -min(high, 1)) if signed else (0, 0)
    low, high = (max(-_MOST_INTEGER, min(end, _MOST_INTEGER)) for end in (low, high))
    drawn = torch.randint(low, high + 1, real.shape, generator=generator, device=real.device)
    drawn.view(-1)[0], drawn.view(-1)[1:2] = first, high  # Chance would miss these in a few.
    return drawn.to(real.dtype)


def _numbers(probe: Probe, real: Tensor, generator: torch.Generator) -> Tensor:
    wide = torch.promote_types(real.dtype, torch.float32)
    noise = torch.randn(real.shape, generator=generator, device=real.device, dtype=wide)
    ordinary = real.where(real.abs() < HUGE, 0.0)
    masked = None if real.is_complex() else (real < -_HALF_LIMIT)
    if masked is not None:
        ordinary = ordinary.masked_fill(masked, 0.0)
    norm = torch.linalg.vector_norm(ordinary, dtype=WIDER.get(real.dtype, real.dtype)).item()
    size = probe.size(norm / real.numel() ** 0.5 or 1.0, real.dtype == torch.float16)
    if masked is None:
        return (noise * size).to(real.dtype)
    if norm and probe is not NEGATIVE and bool((ordinary >= 0).all()):
        noise = noise.abs() + 0.125  # It may be about to meet a root or a logarithm.
    if probe in (EXTREME, SATURATING, BEYOND_HALF):
        top = min(_MOST_EXTREME, torch.finfo(real.dtype).max)
        powers = 32 * torch.rand(real.shape, generator=generator, device=real.device)
        powers.view(-1)[0] = 32
        drawn = noise.sign() * powers.exp2().clamp(max=top)
    else:
        drawn = noise * size
    if probe is INFINITE:
        for end in (drawn.argmin(), drawn.argmax()):
            drawn.view(-1)[end] *= torch.inf
    return torch.where(masked, real, drawn.to(real.dtype))
