"""Inputs that the example does not reach: other values for a site, other sizes for a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.measure.compare import HUGE
from fxsurgery.measure.float64 import WIDER
from fxsurgery.measure.running import laid_out_like, unexpanded

_MASKED_BELOW = -6e4  # float16's lowest value, and anything beyond it


@dataclass(frozen=True)
class Probe:
    """``size`` gives the new RMS of an input from its real one and whether it is float16.

    ``slack`` widens what rounding may cost, since extremes put the whole error in a few elements.
    """

    name: str
    size: Callable[[float, bool], float]
    slack: float = 1.0


FRESH = Probe("fresh random values", lambda rms, half: rms)
ZEROS = Probe("zeros", lambda rms, half: 0.0)
PROBES = (
    FRESH,
    Probe("tiny values", lambda rms, half: 2.0**-8 if half else min(1e-4, rms / 16), slack=8.0),
    Probe("large values", lambda rms, half: 32.0 if half else max(1e3, 16 * rms), slack=8.0),
    ZEROS,
)


def can_vary(value: Any) -> bool:
    """Integers may be indices, and 8-bit codes mean nothing without their scales."""
    kinds = (*WIDER, *WIDER.values(), torch.bool)
    return isinstance(value, Tensor) and value.numel() > 0 and value.dtype in kinds


def probed(probe: Probe, values: Sequence[Any], free: Sequence[int]) -> list[Any]:
    """``values`` with those at ``free`` drawn anew in the same layout, the same each time."""
    result = list(values)
    floats = [index for index in free if values[index].is_floating_point()]
    # A positive input may be a scale, which would cancel the probe if it grew along.
    scales = {i for i in floats if values[i].numel() == 1 or bool((values[i] > 0).all())}
    for index in free:
        real = values[index]
        generator = torch.Generator(real.device).manual_seed(len(PROBES) * index + 7919)
        stays = index in scales and len(scales) < len(floats)
        drawn = _drawn(FRESH if stays else probe, unexpanded(real), generator)
        result[index] = laid_out_like(real, drawn)
    return result


def _drawn(probe: Probe, real: Tensor, generator: torch.Generator) -> Tensor:
    if real.dtype == torch.bool:
        return torch.rand(real.shape, generator=generator, device=real.device) < 0.75
    wide = torch.promote_types(real.dtype, torch.float32)
    noise = torch.randn(real.shape, generator=generator, device=real.device, dtype=wide)
    ordinary = real.where(real.abs() < HUGE, 0.0)
    masked = None if real.is_complex() else (real < _MASKED_BELOW)
    if masked is not None:
        ordinary = ordinary.masked_fill(masked, 0.0)
    norm = torch.linalg.vector_norm(ordinary, dtype=WIDER.get(real.dtype, real.dtype)).item()
    size = probe.size(norm / real.numel() ** 0.5 or 1.0, real.dtype == torch.float16)
    if masked is None:
        return (noise * size).to(real.dtype)
    if norm and bool((ordinary >= 0).all()):
        noise = noise.abs() + 0.125  # It may be about to meet a root or a logarithm.
    return torch.where(masked, real, (noise * size).to(real.dtype))


def shaken(value: Any, seed: int, *, slack: float = 1.0, like: torch.dtype | None = None) -> Any:
    """A tensor in float64, moved about as far as rounding to its dtype, or ``like``, moves one."""
    if not isinstance(value, Tensor) or value.dtype not in WIDER:
        return value
    generator = torch.Generator(value.device).manual_seed(seed)
    noise = torch.randn(value.shape, generator=generator, device=value.device).double()
    return value * noise.mul_(slack * rounding_of(like or value.dtype)).add_(1.0)


def rounding_of(dtype: torch.dtype) -> float:
    """The RMS of the relative error that one rounding makes."""
    return 0.21 * torch.finfo(dtype).eps


def at_other_sizes(program: Program, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """The inputs repeated or cut to other dynamic sizes, with a label. Some may not run."""
    given = program.calling.flatten(*inputs)
    shapes = [_sizes(nodes.value_of(node)) for node in program.user_inputs]
    current: dict[Any, int] = {}
    for shape, value in zip(shapes, given, strict=True):
        for size, actual in zip(shape, _sizes(value), strict=True):
            for symbol in getattr(size, "free_symbols", ()):  # Export allows a * symbol + b.
                offset = size.subs(symbol, 0)
                current.setdefault(
                    symbol, int((actual - offset) // (size.subs(symbol, 1) - offset))
                )
    moves: list[Callable[[int, int], int]] = [
        lambda size, order: size + 1 + 2 * order,
        lambda size, order: size + 1,
        lambda size, order: 2 * size,
        lambda size, order: size // 2,
    ]
    for move in moves:
        chosen = {
            symbol: _within(program.range_constraints.get(symbol), size, move(size, order))
            for order, (symbol, size) in enumerate(current.items())
        }
        if chosen != current:
            leaves = [
                _resized(value, [s if isinstance(s, int) else int(s.subs(chosen)) for s in shape])
                for shape, value in zip(shapes, given, strict=True)
            ]
            changed = [new for new, old in zip(leaves, given, strict=True) if new is not old]
            label = ", ".join(dict.fromkeys(str(list(_sizes(leaf))) for leaf in changed))
            yield f"a second size, {label}", pytree.tree_unflatten(leaves, program.calling.in_spec)


def _sizes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return nodes.shape_of(value)
    return (shims.expression(value),) if isinstance(value, torch.SymInt | int) else ()


def _within(bounds: Any, size: int, wanted: int) -> int:
    """``wanted``, or else a step the other way, or else no change."""
    for candidate in (wanted, 2 * size - wanted, size - 1):
        if candidate >= 2 and (bounds is None or bounds.lower <= candidate <= bounds.upper):
            return candidate
    return size


def _resized(value: Any, shape: Sequence[int]) -> Any:
    if tuple(shape) == _sizes(value):
        return value
    if not isinstance(value, Tensor):
        return shape[0]
    if not value.numel():
        return value.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            value = value.index_select(
                axis, torch.arange(size, device=value.device) % value.shape[axis]
            )
    return value
