"""What a node's value looks like on the example input."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.ir.program import Program
from fxsurgery.progress import progress

_BINS = 32
_CHUNK = 2**22  # Elements widened at a time, so that logits are never held in float64.


class _Reached(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


class _Until(Interpreter):
    def __init__(self, node: Node, advance: Callable[[], object]) -> None:
        super().__init__()
        self._node, self._advance = node, advance

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        self._advance()
        if node is self._node:
            raise _Reached(values[node])


def statistics(program: Program, node: Node) -> dict[str, Any]:
    """Run the program as far as ``node``, leaving the random state as it was."""
    if program.device.type == "meta":
        raise SurgeryError("The model is on the meta device, where tensors have no values.")
    devices = [program.device] if program.device.type == "cuda" else []
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices),
        progress(f"Computing {node.name}", len(program.nodes)) as advance,
    ):
        try:
            _Until(node, advance).run(program.graph_module, program.flat_inputs())
        except _Reached as reached:
            return _summary(reached.value)
    raise SurgeryError("The example input does not take this branch.")


def _summary(tensor: torch.Tensor) -> dict[str, Any]:
    def widened() -> Any:
        for chunk in tensor.detach().flatten().split(_CHUNK):
            yield (chunk.abs() if chunk.is_complex() else chunk).cpu().double()

    count = zeros = nans = 0
    low, high, total = math.inf, -math.inf, 0.0
    for chunk in widened():
        finite = chunk[chunk.isfinite()]
        nans, zeros = nans + int(chunk.isnan().sum()), zeros + int((chunk == 0).sum())
        if finite.numel():
            count, total = count + finite.numel(), total + float(finite.sum())
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    facts = [["NaN", f"{nans:,}"], ["Infinite", f"{tensor.numel() - count - nans:,}"]]
    if not count:
        return {"facts": [["Finite", "0"], *facts], "histogram": []}
    mean, squares, bins = total / count, 0.0, torch.zeros(_BINS, dtype=torch.float64)
    for chunk in widened():
        finite = chunk[chunk.isfinite()]
        squares += float((finite - mean).square().sum())
        if low < high:
            bins += torch.histc(finite, _BINS, low, high)
    figures = {"Min": low, "Max": high, "Mean": mean, "Std": math.sqrt(squares / count)}
    return {
        "facts": [
            *([name, f"{figure:.4g}"] for name, figure in figures.items()),
            ["Zeros", f"{zeros / tensor.numel():.1%}"],
            *facts,
        ],
        "histogram": bins.tolist() if low < high else [],
    }
