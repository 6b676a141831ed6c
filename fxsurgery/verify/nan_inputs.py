"""Whether both sides do the same with NaN in an input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.ir import nodes
from fxsurgery.runtime.running import NodeError
from fxsurgery.verify.bounds import Guarded
from fxsurgery.verify.compare import Distance, as_real, identical
from fxsurgery.verify.finding import Fault, Finding
from fxsurgery.verify.sides import Side, Sides


def judge(sides: Sides, values: Sequence[Any], device: torch.device, name: str) -> Finding:
    """A difference fails an exact rule, and is a note for any other. ``name`` holds the NaN."""

    def run(side: Side) -> list[Any]:
        return side.run(Guarded(device), side.arguments(values))

    try:
        old = run(sides.old)
    except NodeError:
        return Finding(ran=False)
    is_exact = sides.site.accuracy == "exact"
    try:
        new = run(sides.new)
    except NodeError as error:
        index, problem = 0, f"the new side fails: {error}"
    else:
        if not is_exact and _attends(sides) and _holds_nan(old) and _holds_nan(new):
            return Finding()  # How far NaN spreads in attention differs from kernel to kernel.
        differences = (_difference(*pair, is_exact) for pair in zip(old, new, strict=True))
        index, problem = next((each for each in enumerate(differences) if each[1]), (0, ""))
    if not problem:
        return Finding()
    if not is_exact:
        return Finding(notes=[f"{sides.site.rule} differs where an input holds NaN: {problem}"])
    reason = f"it is declared exact, but with NaN in {name} {problem}. Declare accuracy='rounding'"
    return Finding(Fault("computation", reason, index, Distance()))


def _attends(sides: Sides) -> bool:
    return any("attention" in nodes.op_name(node) for node in (*sides.old.nodes, *sides.new.nodes))


def _holds_nan(results: Sequence[Any]) -> bool:
    return any(as_real(result).isnan().any() for result in results)


def _difference(old: Any, new: Any, is_exact: bool) -> str:
    was, now = as_real(old), as_real(new)
    if was.shape != now.shape:
        return "the shape of its result changes"
    lost, gained = was.isnan() & ~now.isnan(), now.isnan() & ~was.isnan()
    is_discrete = not isinstance(old, Tensor) or not (old.is_floating_point() or old.is_complex())
    loses, gains = torch.stack([lost.any(), gained.any()]).tolist()
    if gains:
        return "it gives NaN where the old side gives a number"
    if loses:
        return "it gives a number where the old side gives NaN"
    if (is_exact or is_discrete) and not identical(old, new):
        return "it gives other numbers than the old side"
    return ""
