"""Judge what a compiler or another runtime makes of a program, by its outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsurgery.verify.compare import Truth, identical
from fxsurgery.verify.outputs import Outputs, mismatch

# Other kernels sum in another order. They may err this many times as much as the program does,
# plus the larger of one rounding of the output and what a long, plain float32 sum loses.
TIMES_OWN_ERROR = 4.0
_LEAST_SLACK, _MOST_SLACK = 1e-5, 2.0**-7


def deviation(
    actual: Outputs,
    expected: Outputs,
    in_float64: Callable[[], Outputs],
    times: float = TIMES_OWN_ERROR,
) -> str:
    """How ``actual`` errs more than rounding explains; empty if it does not."""
    problem = mismatch(expected, actual)
    if problem or all(identical(expected[name], actual[name]) for name in expected):
        return problem
    truth = in_float64()
    problems = (_excess(name, actual[name], expected[name], truth[name], times) for name in actual)
    return next(filter(None, problems), "")


def _excess(name: str, actual: Any, expected: Any, exact: Any, times: float) -> str:
    if identical(actual, expected):
        return ""
    same_shape = getattr(exact, "shape", None) == getattr(expected, "shape", None)
    truth = Truth(exact if same_shape else expected)
    floating = isinstance(expected, Tensor) and expected.is_floating_point()
    rounding = torch.finfo(expected.dtype).eps if floating else 0.0
    slack = min(max(rounding, _LEAST_SLACK), _MOST_SLACK)
    for part in (truth, truth.without_fills()):
        error, own = part.distance(actual).l2, part.distance(expected).l2
        if error > times * own + slack and (part is truth or part.norm):
            return (
                f"{name} has a relative error of {error:.1e} against float64, where the program's "
                f"is {own:.1e}; it has {part.worst_place(actual)}"
            )
    return ""
