"""What one trial of a site shows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from fxsurgery.verify.compare import Distance
from fxsurgery.verify.elements import Stray

Question = Literal["function", "computation"]


@dataclass(frozen=True)
class Fault:
    """``limit`` is how far the new side's ``output`` was allowed to lie from the truth.

    ``stray`` is the element at fault, if that was judged on its own scale.
    """

    question: Question
    reason: str
    output: int = 0
    limit: Distance | None = None
    error: float = math.inf
    stray: Stray | None = None


@dataclass
class Finding:
    """Errors are relative L2 against the old side in float64, for the worst output."""

    fault: Fault | None = None
    ran: bool = True  # Whether the old side took the values.
    evidence: bool = False
    error: float | None = None
    baseline: float | None = None
    function_error: float | None = None
    sizes: tuple[float, ...] = ()  # The RMS of each output.
    histograms: tuple[tuple[int, ...], ...] = ()
    notes: list[str] = field(default_factory=list)
