"""What verification found at one site."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fxsurgery.errors import SurgeryError
from fxsurgery.ir.nodes import SourceLine
from fxsurgery.ir.program import FORWARD
from fxsurgery.rewrite.step import Site
from fxsurgery.verify.compare import decibels
from fxsurgery.verify.finding import Finding
from fxsurgery.verify.reproduce import Origin, write_script

Status = Literal["passed", "failed", "unchecked"]
_QUESTIONS = {"function": "not the same function", "computation": "computed wrongly"}


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """``step`` is an index into the steps. ``site`` is None for a step as a whole.

    ``error`` and ``baseline`` are the new and the old side's relative L2 errors against float64
    on real activations; ``function_error`` is the largest difference with both in float64.
    ``tried`` names the values that the site was run on, and ``notes`` what limits the verdict.
    """

    step: int
    step_name: str
    site: Site | None
    status: Status
    reason: str = ""
    error: float | None = None
    baseline: float | None = None
    function_error: float | None = None
    tried: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    entry: str = FORWARD
    _histograms: tuple[tuple[int, ...], ...] = ()
    _origin: Origin | None = None

    @property
    def ok(self) -> bool | None:
        """None where there is no evidence either way."""
        return None if self.status == "unchecked" else self.status == "passed"

    @property
    def module(self) -> str:
        return self.site.module if self.site else ""

    @property
    def source(self) -> SourceLine | None:
        return self.site.source if self.site else None

    @property
    def sqnr_db(self) -> float | None:
        return None if self.error is None else decibels(self.error)

    def __repr__(self) -> str:
        place = f"step {self.step} ({self.step_name}), {self.site or 'as a whole'}"
        place += "" if self.site or self.entry == FORWARD else f", entry {self.entry}"
        lines = [f"{place}: {self.reason or self.status}"]
        if self.source and self.status != "passed":
            lines.append(f"    {self.source}")
        return "\n".join(lines)

    def write_script(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that shows this failure without the model, and its data beside it."""
        if self._origin is None or self._origin.fault is None:
            raise SurgeryError(f"Only a failed comparison of two sides has a script, not {self}")
        return write_script(self._origin, self._origin.site or self.site, repr(self), Path(path))


def updated(verdict: Verdict, finding: Finding, label: str, origin: Origin) -> Verdict:
    """The verdict after one more trial."""
    is_real = origin.probe is None
    if origin.probe and origin.probe.tentative and not finding.ran:
        return verdict
    new = dataclasses.replace(
        verdict,
        tried=tuple(dict.fromkeys((*verdict.tried, label))),
        notes=tuple(dict.fromkeys((*verdict.notes, *finding.notes))),
    )
    if is_real and finding.error is not None and finding.error >= (verdict.error or 0.0):
        new = dataclasses.replace(
            new, error=finding.error, baseline=finding.baseline, _histograms=finding.histograms
        )
    if finding.function_error is not None:
        worst = max(finding.function_error, verdict.function_error or 0.0)
        new = dataclasses.replace(new, function_error=worst)
    if fault := finding.fault:
        reason = f"{_QUESTIONS[fault.question]}, on {label}: {fault.reason}"
        origin = dataclasses.replace(origin, fault=fault)
        return dataclasses.replace(new, status="failed", reason=reason, _origin=origin)
    if finding.evidence:
        return dataclasses.replace(new, status="passed", reason="")
    if verdict.status == "unchecked" and is_real:
        empty = "its results are empty or hold no finite number, which is no evidence"
        return dataclasses.replace(new, reason=next(iter(finding.notes), empty))
    return new
