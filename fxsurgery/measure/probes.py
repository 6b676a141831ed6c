"""Inputs that the example does not reach: other values for a site, other sizes for a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.canonical import canonical
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.measure.activations import Freedom
from fxsurgery.measure.compare import HUGE
from fxsurgery.measure.float64 import WIDER
from fxsurgery.measure.running import laid_out_like, unexpanded
from fxsurgery.measure.sides import Sides

Free = Mapping[int, Freedom]
Check = Literal["function", "overflow", "rounding"]

_HALF_LIMIT = 6e4  # A number from here on stands for float16's largest, 65504, or for infinity.
_MOST_EXTREME = 2.0**24
_MOST_INTEGER = 2**61  # The width of a range must fit int64.
_CLAMPS = ("clamp", "hardtanh", "minimum", "maximum", "nan_to_num")


@dataclass(frozen=True)
class Probe:
    """``size`` gives the new RMS of an input from its real one and whether it is float16.

    ``slack`` widens what rounding may cost, since extremes put the whole error in a few elements.
    ``asks`` is what the new side is held to besides its NaN and infinity in float64.
    """

    name: str
    size: Callable[[float, bool], float] = lambda rms, half: rms
    slack: float = 1.0
    asks: tuple[Check, ...] = ("function", "overflow", "rounding")


FRESH = Probe("fresh random values")
TINY = Probe("tiny values", lambda rms, half: 2.0**-8 if half else min(1e-4, rms / 16), 8.0)
LARGE = Probe("large values", lambda rms, half: 32.0 if half else max(1e3, 16 * rms), 8.0)
ZEROS = Probe("zeros", lambda rms, half: 0.0, asks=("overflow",))
NEGATIVE = Probe("negative values")
# A right spelling may overflow here on its way, unless the site is there to prevent that.
EXTREME = Probe("values up to float16's largest and beyond", asks=("function",))
SATURATING = replace(EXTREME, asks=("function", "overflow"))
INFINITE = Probe("infinite values", asks=("function", "overflow"))


def chosen(sides: Sides, values: Sequence[Any], free: Free) -> list[Probe]:
    """The probes for one site. The last four come only where they can show something."""
    found = [FRESH, TINY, LARGE, ZEROS]
    if any(free[index] == "unbounded" and _may_turn_negative(values[index]) for index in free):
        found.append(NEGATIVE)
    if any(values[index].is_floating_point() for index in free):
        if any(map(_stops_overflow, sides.old.nodes)):
            found += [SATURATING, INFINITE]
        elif any(map(_has_a_limit, (*sides.old.nodes, *sides.new.nodes))):
            found.append(EXTREME)
    return found


def _may_turn_negative(x: Tensor) -> bool:
    if x.is_floating_point():
        return x.numel() > 1 and bool((x >= 0).all())
    return not x.is_complex() and not _is_flags(x)


def _is_flags(x: Tensor) -> bool:
    """Hugging Face's attention masks are integers."""
    return x.dtype == torch.bool or bool(((x == 0) | (x == 1)).all())


def _has_a_limit(node: Node) -> bool:
    is_half = getattr(nodes.value_of(node), "dtype", None) == torch.float16
    return is_half or canonical(node).name in _CLAMPS


def _stops_overflow(node: Node) -> bool:
    call = canonical(node)
    bounds = [abs(bound) for bound in call.args.values() if isinstance(bound, int | float)]
    saturates = call.name in _CLAMPS and any(_HALF_LIMIT <= bound < 2**16 for bound in bounds)
    return saturates or call.name in ("nan_to_num", "isinf", "isfinite")


def probed(probe: Probe, values: Sequence[Any], free: Free) -> list[Any]:
    """``values`` with those at ``free`` drawn anew in the same layout, the same each time."""
    result = list(values)
    floats = [index for index in free if values[index].is_floating_point()]
    # A positive input may be a scale, which would cancel the probe if it grew along.
    scales = {i for i in floats if values[i].numel() == 1 or bool((values[i] > 0).all())}
    for index, freedom in free.items():
        real = unexpanded(values[index])
        generator = torch.Generator(real.device).manual_seed(4 * index + 7919)
        stays = index in scales and len(scales) < len(floats)
        if probe is NEGATIVE:
            stays = freedom != "unbounded" or not _may_turn_negative(values[index])
        if real.is_floating_point() or real.is_complex():
            drawn = _numbers(FRESH if stays else probe, real, generator)
        else:
            drawn = _integers(probe, real, freedom, generator)
        result[index] = laid_out_like(values[index], drawn)
    return result


def _integers(probe: Probe, real: Tensor, freedom: Freedom, generator: torch.Generator) -> Tensor:
    if freedom != "index" and _is_flags(real):
        chances = torch.rand(real.shape, generator=generator, device=real.device)
        return (chances < 0.75).to(real.dtype)
    low, high = int(real.min()), int(real.max())
    first = low
    if freedom == "unbounded" and probe in (LARGE, ZEROS, NEGATIVE):
        high = min(int(probe.size(max(-low, high), False)), torch.iinfo(real.dtype).max)
        low, first = (-high, -min(high, 1)) if low < 0 or probe is NEGATIVE else (0, 0)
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
    if probe in (EXTREME, SATURATING):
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
    moves: list[Callable[[int, int], int]] = [
        lambda size, order: size + 1 + 2 * order,
        lambda size, order: size + 1,
        lambda size, order: 2 * size,
        lambda size, order: size // 2,
    ]
    current = _dynamic_sizes(program, inputs)
    for move in moves:
        chosen = {
            symbol: _within(program.range_constraints.get(symbol), size, move(size, order))
            for order, (symbol, size) in enumerate(current.items())
        }
        if chosen != current:
            label, resized = _with_sizes(program, inputs, chosen)
            yield f"a second size, {label}", resized


def at_size_one(program: Program, inputs: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Each dynamic size in turn as 1, which tracing never considers. Some may not run."""
    current = _dynamic_sizes(program, inputs)
    for symbol in (symbol for symbol, size in current.items() if size != 1):
        label, resized = _with_sizes(program, inputs, {**current, symbol: 1})
        yield f"a size of 1, {label}", resized


def _dynamic_sizes(program: Program, inputs: Inputs) -> dict[Any, int]:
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
    return current


def _with_sizes(program: Program, inputs: Inputs, chosen: Mapping[Any, int]) -> tuple[str, Inputs]:
    given, leaves = program.calling.flatten(*inputs), []
    for node, value in zip(program.user_inputs, given, strict=True):
        shape = _sizes(nodes.value_of(node))
        sizes = [size if isinstance(size, int) else int(size.subs(chosen)) for size in shape]
        leaves.append(_resized(value, sizes))
    changed = [new for new, old in zip(leaves, given, strict=True) if new is not old]
    label = ", ".join(dict.fromkeys(str(list(_sizes(leaf))) for leaf in changed))
    return label, pytree.tree_unflatten(leaves, program.calling.in_spec)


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
                axis, torch.arange(max(size, 0), device=value.device) % value.shape[axis]
            )
    return value
