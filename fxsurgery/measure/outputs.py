"""Compare whole programs by their outputs, and by what they write to buffers and inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind

from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.measure.compare import HUGE, Truth, as_real, decibels, identical

Outputs = Mapping[str, Any]
_ELEMENTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class OutputComparison:
    """One output of the current program against the original's, on one set of ``inputs``.

    ``noise_floor`` is the original's own relative L2 error against float64, and ``error`` the
    current program's. ``top1`` (agreement) and ``kl`` (mean, in nats) are given for logits.
    """

    name: str
    inputs: str
    max_abs: float
    relative_l2: float
    cosine: float
    noise_floor: float | None = None
    error: float | None = None
    top1: float | None = None
    kl: float | None = None

    @property
    def sqnr_db(self) -> float:
        return decibels(self.relative_l2)


def named_outputs(program: Program, results: Sequence[Any]) -> dict[str, Any]:
    """The model's own outputs by their paths, then its writes. Exposed values are left out."""
    specs = zip(program.output_specs, results, strict=True)
    returned = [value for spec, value in specs if spec.kind == OutputKind.USER_OUTPUT]
    tree = pytree.tree_unflatten(returned, program.calling.out_spec)
    leaves = pytree.tree_leaves_with_path(tree[0] if program.exposed else tree)
    named = {f"output{pytree.keystr(path)}": value for path, value in leaves}
    for index in program.written:
        named[f"write to {program.output_specs[index].target}"] = results[index]
    return named


def mismatch(original: Outputs, current: Outputs, truth: Outputs | None = None) -> str:
    """The first difference of structure, shape, dtype, or places of NaN and infinity."""
    if original.keys() != current.keys():
        lost, gained = original.keys() - current.keys(), current.keys() - original.keys()
        changes = [f"{name} is missing" for name in sorted(lost)]
        return ", ".join(changes + [f"{name} is new" for name in sorted(gained)])
    for name, was in original.items():
        now = current[name]
        if not isinstance(was, Tensor) or not isinstance(now, Tensor):
            numbers = isinstance(was, float) and isinstance(now, float)
            differs = type(was) is not type(now) or not (numbers or identical(was, now))
        else:
            differs = (was.shape, was.dtype) != (now.shape, now.dtype)
        if differs:
            return f"{name} is {nodes.describe(now)} in place of {nodes.describe(was)}"
        if isinstance(was, Tensor) and not (_is_finite(was) and _is_finite(now)):
            exact = _counterpart(truth, name, was)
            if misplaced := Truth(was if exact is None else exact).misplaced(now, was):
                return f"{name} has {misplaced}"
    return ""


def _is_finite(x: Tensor) -> bool:
    return bool((x.float() if x.dtype.itemsize == 1 else x).isfinite().all())


def _counterpart(truth: Outputs | None, name: str, like: Tensor) -> Tensor | None:
    return truth[name] if truth and truth[name].shape == like.shape else None


def comparisons(
    original: Outputs, current: Outputs, truth: Outputs | None, inputs: str
) -> list[OutputComparison]:
    return [
        _compared(name, inputs, was, now, _counterpart(truth, name, was))
        for name, was in original.items()
        if isinstance(was, Tensor)
        and isinstance(now := current.get(name), Tensor)
        and was.shape == now.shape
        and was.numel()
    ]


def _compared(
    name: str, inputs: str, was: Tensor, now: Tensor, exact: Tensor | None
) -> OutputComparison:
    # A lone tensor has no name to go by, and may well be logits.
    is_logits = ("logits" in name or name == "output") and was.is_floating_point() and was.dim() > 1
    width = was.shape[-1] if was.dim() else 1
    tables = [x.reshape(-1, width) for x in (was, now, was if exact is None else exact)]
    sums, worst = torch.zeros(9, dtype=torch.float64, device=was.device), 0.0
    # In pieces: a vocabulary's logits take gigabytes in float64.
    for piece in zip(*(x.split(max(1, _ELEMENTS_AT_ONCE // width)) for x in tables), strict=True):
        a, b, t = map(as_real, piece)
        if is_logits:
            p, q = a.log_softmax(-1), b.log_softmax(-1)
            sums[7] += (a.argmax(-1) == b.argmax(-1)).sum()
            sums[8] += (p.exp() * (p - q)).where(p > -math.inf, 0.0).sum()
        ordinary = (a.abs() < HUGE) & (b.abs() < HUGE) & (t.abs() < HUGE)
        a, b, t = (x.where(ordinary, 0.0) for x in (a, b, t))
        sums[:6] += torch.stack([x.square().sum() for x in (a, b, t, b - a, a - t, b - t)])
        sums[6] += (a * b).sum()
        worst = max(worst, (b - a).abs().max().item())
    aa, bb, tt, change, floor, error, ab, agreeing, kl = sums.tolist()
    rows = len(tables[0])
    return OutputComparison(
        name,
        inputs,
        max_abs=worst,
        relative_l2=math.sqrt(change / (aa or 1.0)),
        cosine=ab / math.sqrt(aa * bb) if aa and bb else float(aa == bb),
        noise_floor=None if exact is None else math.sqrt(floor / (tt or 1.0)),
        error=None if exact is None else math.sqrt(error / (tt or 1.0)),
        top1=agreeing / rows if is_logits else None,
        kl=kl / rows if is_logits else None,
    )


def all_finite(outputs: Outputs) -> bool:
    return all(_is_finite(value) for value in outputs.values() if isinstance(value, Tensor))
