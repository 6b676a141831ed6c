"""What ``optimize`` decided, and the module that came of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fxsurgery.capture.parts import Parts
from fxsurgery.display.table import Table, Tabular
from fxsurgery.ir import nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.public import public
from fxsurgery.optimize.plans import Plans
from fxsurgery.rewrite import Step
from fxsurgery.runtime import running
from fxsurgery.runtime.parts import with_parts
from fxsurgery.timing import stopwatch
from fxsurgery.timing.stopwatch import Form, Timing


@public("name kept reason before after")
@dataclass(frozen=True)
class Decision:
    """What became of some steps, and the time of a call without and with them, if it could run."""

    steps: tuple[Step, ...]
    kept: bool
    reason: str
    before: Timing | None = None
    after: Timing | None = None
    entry: str | None = None  # Where it concerns one entry of several.

    @property
    def name(self) -> str:
        passes = " + ".join(repr(step.action) for step in self.steps) or "compile"
        return passes if self.entry is None else f"{self.entry}: {passes}"


@public("summary speedup steps decisions plans module")
@dataclass(frozen=True, repr=False)
class Optimization(Tabular):
    """The decisions of ``optimize``, in order. Passes that matched nothing are left out."""

    decisions: tuple[Decision, ...]
    _times: Mapping[str, tuple[Timing, Timing]]  # Of each entry, as captured and as it is now.
    _eager: Timing | None
    _bundle: Bundle
    _form: Form
    _device: torch.device
    _paths: frozenset[str]
    _no_triton: str
    _loss: str
    plans: Plans | None = None  # Of a search within a budget.
    _parts: Parts | None = None

    @property
    def speedup(self) -> float:
        """Over the program that it started from, for one call of each entry."""
        first, last = (sum(pair[end].median for pair in self._times.values()) for end in (0, 1))
        return first / last

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(step for each in self.decisions if each.kept for step in each.steps)

    @property
    def summary(self) -> str:
        kept = sum(decision.kept for decision in self.decisions)
        where = f"{running.device_name(self._device)}{self._form}"
        if self._device.type != "cuda":
            where += " (no GPU: references ran in place of the kernels)"
        if any(any(map(nodes.is_collective, each.names)) for each in self._bundle.values()):
            where += " (for one rank, without its communication)"
        if self._no_triton:
            where += f" ({self._no_triton}, so what needs it was skipped)"
        changes = f"{kept} of {len(self.decisions)} changes"
        each = (
            f"{name} {old.median / new.median:.2f}x" for name, (old, new) in self._times.items()
        )
        by_entry = f" ({', '.join(each)})" if len(self._times) > 1 else ""
        line = f"Kept {changes}, {self.speedup:.2f}x as fast{by_entry}, judged on {where}"
        if self._eager is not None:
            ((_, ours),) = self._times.values()
            line += f"; a call takes {ours.median:.4g} ms, and the model's {self._eager.median:.4g}"
        return f"{line}; {self._loss}" if self._loss else line

    def module(self) -> nn.Module:
        """The optimised module, on the device and in the form in which it was timed."""
        if self._parts is not None:
            return with_parts(self._parts, self._bundle, **self._form._asdict()).to(self._device)
        return stopwatch.module_on(self._bundle, self._form, self._device, {}, paths=self._paths)

    def _table(self) -> Table:
        rows = [
            (
                each.name,
                str(sum(len(step.matches) for step in each.steps) or ""),
                *(f"{time.median:.4g}" if time else "" for time in (each.before, each.after)),
                ("kept: " if each.kept else "dropped: ") + each.reason,
            )
            for each in self.decisions
        ]
        numeric = ("sites", "ms before", "ms after")
        return Table(self.summary, ("passes", *numeric, "outcome"), rows, numeric)
