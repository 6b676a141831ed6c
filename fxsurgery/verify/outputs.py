"""Compare whole programs by their outputs, and by what they write to buffers and inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.paths import leaves_with_path
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import pytree
from fxsurgery.runtime import running
from fxsurgery.verify.compare import (
    HUGE,
    Truth,
    as_real,
    decibels,
    fills_begin_at,
    identical,
    kinds,
)

Outputs = Mapping[str, Any]
_ELEMENTS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class OutputComparison:
    """One output of the current program against the original's, on one set of ``inputs``.

    ``noise_floor`` is the original's own relative L2 error against float64, and ``error`` the
    current program's. ``top1`` (agreement) and ``kl`` (mean, in nats) are given for logits.
    Fills that both hold count for nothing. A number that turned NaN or infinite is an infinite
    error, and an output that was all NaN already has NaN for its figures.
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
    leaves = leaves_with_path(tree[0] if program.exposed else tree)
    named = {f"output{pytree.keystr(path)}": value for path, value in leaves}
    for index in program.written:
        named[f"write to {program.output_specs[index].target}"] = results[index]
    return named


def result_nodes(program: Program) -> dict[str, Node]:
    results = program.graph.output_node().args[0]
    assert isinstance(results, tuple | list)
    named = named_outputs(program, results)
    return {name: result for name, result in named.items() if isinstance(result, Node)}


def of(program: Program, runner: running.Runner, inputs: Inputs) -> Outputs:
    arguments = running.arguments_for(program, inputs, runner.device, lazy=True)
    with running.same_random_state(runner.device):
        results = runner.run(program.graph_module, arguments)
    return named_outputs(program, running.on_device(results, runner.device))


def is_logits(name: str, value: Any) -> bool:
    # A lone tensor has no name to go by, and may well be logits.
    is_table = isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1
    return is_table and ("logits" in name or name == "output")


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
    logits = is_logits(name, was)
    width = was.shape[-1] if was.dim() else 1
    tables = [x.reshape(-1, width) for x in (was, now, was if exact is None else exact)]
    sums = torch.zeros(12, dtype=torch.float64, device=was.device)
    # In pieces: a vocabulary's logits take gigabytes in float64.
    for piece in zip(*(x.split(max(1, _ELEMENTS_AT_ONCE // width)) for x in tables), strict=True):
        a, b, t = map(as_real, piece)
        if logits:
            p, q = a.log_softmax(-1), b.log_softmax(-1)
            sums[7] += (a.argmax(-1) == b.argmax(-1)).sum()
            sums[8] += (p.exp() * (p - q)).where(p > -math.inf, 0.0).sum()
        ordinary = (a.abs() < HUGE) & (b.abs() < HUGE) & (t.abs() < HUGE)
        if not ordinary.all():
            sums[9] += ((kinds(b) != kinds(a)) & (kinds(b) != kinds(t))).sum()
            sums[10] += (a.isnan() & b.isnan()).sum() / (1 + was.is_complex())
        if was.is_floating_point() and (start := fills_begin_at(a)) < math.inf:
            fills = (a.abs() >= start) & (a == b)
            ordinary &= ~fills | ~(ordinary & ~fills & (a != 0)).any()
        a, b, t = (x.where(ordinary, 0.0) for x in (a, b, t))
        sums[:6] += torch.stack([x.square().sum() for x in (a, b, t, b - a, a - t, b - t)])
        sums[6] += (a * b).sum()
        sums[11] = sums[11].maximum((b - a).abs().max())
    aa, bb, tt, change, floor, error, ab, agreeing, kl, spoilt, undefined, worst = sums.tolist()
    rows = len(tables[0])
    if undefined == was.numel():
        worst = change = floor = error = ab = agreeing = kl = aa = bb = math.nan
    elif spoilt:
        worst = change = error = kl = math.inf
        aa, bb, ab = 1.0, 1.0, math.nan
    return OutputComparison(
        name,
        inputs,
        max_abs=worst,
        relative_l2=math.sqrt(change / (aa or 1.0)),
        cosine=ab / math.sqrt(aa * bb) if aa and bb else float(aa == bb),
        noise_floor=None if exact is None else math.sqrt(floor / (tt or 1.0)),
        error=None if exact is None else math.sqrt(error / (tt or 1.0)),
        top1=agreeing / rows if logits else None,
        kl=kl / rows if logits else None,
    )


def all_finite(outputs: Outputs) -> bool:
    return all(_is_finite(value) for value in outputs.values() if isinstance(value, Tensor))
