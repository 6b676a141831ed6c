"""Whether a mutant can change a result. Eager PyTorch decides; nothing of fxsurgery is used.

A mutant is wrong if some input changes its result by more than rounding, and right if it gives the
right rewrite's bits on every input. The rest are undecided: they differ by about a rounding.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.mutations.corpus import Rewrite

Standing = Literal["right", "wrong", "undecided"]

EXAMPLE_SIZE, LEAST_SIZE, MOST_SIZE = 10, 3, 1024
_INDICES = 24
_SCALES = (1e-8, 1e-6, 1e-4, 1e-2, 0.3, 1.0, 4.0, 30.0, 1e3, 1e5)
_SIZES = (3, 4, 31, 32, 33, 34, 127, 128, 129, 130, 300)
_DRAWS = 3
# In float64 two spellings of one function agree far better than this.
_SAME_FUNCTION = 1e-5
# In the model's dtype, an error counts from this many times the right rewrite's, or one ulp's.
_TIMES_USUAL = 16


def compiled(
    rewrite: Rewrite, source: str, dtype: str, wide: bool = False
) -> Callable[..., Tensor]:
    """The function of some source text. With ``wide``, every float dtype in it is float64."""
    floats = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "T": dtype}
    names = {name: getattr(torch, "float64" if wide else each) for name, each in floats.items()}
    names |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
    names |= {"FP8": torch.float8_e4m3fn, "torch": torch, "F": torch.nn.functional, "inf": math.inf}
    *body, result = map(ast.unparse, ast.parse(source).body)
    parameters = ", ".join(name for name, _, _ in operands(rewrite))
    exec("\n    ".join([f"def function({parameters}):", *body, f"return {result}"]), names)
    return names["function"]


def operands(rewrite: Rewrite) -> list[tuple[str, str, list[str]]]:
    words = (word.split(":") for word in rewrite.inputs.split())
    return [(name, kind, shape.split("x")) for name, kind, shape in words]


def example(rewrite: Rewrite, dtype: str) -> list[Tensor]:
    """Plain values, as a user would give: normal floats, full masks, small integers."""
    return _inputs(rewrite, dtype, EXAMPLE_SIZE, 0, lambda noise: noise, 1.0, 3)


def _inputs(
    rewrite: Rewrite,
    dtype: str,
    size: int,
    seed: int,
    shaped: Callable[[Tensor], Tensor],
    density: float,
    bits: int,
) -> list[Tensor]:
    generator, found = torch.Generator().manual_seed(seed), []
    for _, kind, sizes in operands(rewrite):
        shape = [size if each == "N" else int(each) for each in sizes]
        if kind == "w":
            x = torch.randn(shape, generator=torch.Generator().manual_seed(len(found)))
        elif kind in "fp":
            x = shaped(torch.randn(shape, generator=generator))
            x = x.abs() if kind == "p" else x
        elif kind == "m":
            x = torch.rand(shape, generator=generator) < density
        elif kind == "i":
            x = torch.randint(_INDICES if seed else 1, shape, generator=generator)
        else:
            x = torch.randint(-(2**bits) if seed else 0, 2**bits, shape, generator=generator)
        found.append(x.to(getattr(torch, dtype)) if x.is_floating_point() else x)
    return found


def _battery(rewrite: Rewrite, dtype: str) -> Iterator[list[Tensor]]:
    constants = (
        node for node in ast.walk(ast.parse(rewrite.new)) if isinstance(node, ast.Constant)
    )
    literals = [float(node.value) for node in constants if type(node.value) in (int, float)]
    pool = torch.tensor([0.0, *literals, *(-x for x in literals)])
    shapers: list[Callable[[Tensor], Tensor]] = [
        *(lambda x, scale=scale: x * scale for scale in _SCALES),
        *(lambda x, step=step: (x * 3).round() * step for step in (0.125, 0.25, 0.5, 1.0)),
        *(
            lambda x, by=by: pool[(x.abs() * 1e4).long() % len(pool)] * by
            for by in (1, 0.5, 1.0005, 0.50025)
        ),
        lambda x: x * 0,
        lambda x: x + 100,
    ]
    seed = 0
    for _ in range(_DRAWS):
        for shaper in shapers:
            seed += 1
            density, bits = (0.0, 0.1, 0.5, 0.9, 1.0)[seed % 5], (3, 8, 9, 10, 17, 33, 40)[seed % 7]
            yield _inputs(rewrite, dtype, EXAMPLE_SIZE, seed, shaper, density, bits)
    for size in _SIZES if "N" in rewrite.inputs else ():
        yield _inputs(rewrite, dtype, size, size, lambda x: x, 0.5, 8)


def _widened(inputs: list[Tensor]) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in inputs]


@functools.lru_cache(2)
def _known(rewrite: Rewrite, dtype: str) -> list[tuple[Any, ...]]:
    """Inputs, the old result, the right one, the truth, and what a mutant may be off by."""
    old, new = (compiled(rewrite, source, dtype) for source in (rewrite.old, rewrite.new))
    truth_of, wide_new = (compiled(rewrite, s, dtype, True) for s in (rewrite.old, rewrite.new))
    found = []
    for inputs in _battery(rewrite, dtype):
        was, now, truth = old(*inputs), new(*inputs), truth_of(*_widened(inputs)).double()
        if not all(x.double().isfinite().all() for x in (was, now, truth)):
            continue
        assert rewrite.accuracy != "exact" or torch.equal(was, now), f"{rewrite.name} is not exact"
        size = _ordinary_size(truth)
        own = (wide_new(*_widened(inputs)) - truth).abs().max()
        assert own <= _SAME_FUNCTION * (1 + size), f"{rewrite.name} is another function"
        in_float64 = _SAME_FUNCTION * (truth.abs() + size) + _TIMES_USUAL * own
        ulp = torch.finfo(was.dtype).eps if was.is_floating_point() else 0.0
        ulp *= 16 if was.dtype == torch.float32 else 0.5
        errors = torch.maximum((was - truth).abs(), (now - truth).abs())
        usual = errors.where(truth.abs() < 1e4, 0.0).max() + errors + ulp * (truth.abs() + size)
        found.append((inputs, was, now, truth, in_float64, _TIMES_USUAL * usual))
    return found


def _ordinary_size(truth: Tensor) -> Tensor:
    sizes = truth.abs()
    fills = (sizes == 1e4) | (sizes == 1e9)
    return sizes.where(~fills, 0.0).max()


def judge(rewrite: Rewrite, source: str, dtype: str, *, as_kernel: bool) -> tuple[Standing, str]:
    """The mutant's standing, and what shows it. A kernel has no float64 to go by."""
    real, wide = compiled(rewrite, source, dtype), compiled(rewrite, source, dtype, True)
    standing: Standing = "right"
    for inputs, was, right, truth, in_float64, in_own_dtype in _known(rewrite, dtype):
        try:
            now = real(*inputs)
            exact = None if as_kernel else wide(*_widened(inputs))
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return "wrong", "it raises"
        if (now.shape, now.dtype) != (was.shape, was.dtype):
            return "wrong", "another shape or dtype"
        is_other = exact is not None and not ((exact - truth).abs() <= in_float64).all()
        if torch.equal(now, right):
            standing = "undecided" if is_other else standing
            continue
        standing = "undecided"
        if is_other:
            return "wrong", "another function"
        if rewrite.accuracy == "exact":
            return "wrong", "not exact"
        if not ((now - truth).abs() <= in_own_dtype).all():
            return "wrong", "an error beyond rounding"
    # It may be another function only between two neighbouring 16-bit numbers.
    may_hide = standing == "right" and dtype != "float32" and not as_kernel
    if may_hide and judge(rewrite, source, "float32", as_kernel=False)[1] == "another function":
        return "undecided", ""
    return standing, ""
