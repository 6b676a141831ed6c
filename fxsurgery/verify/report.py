"""The result of verification."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Node

from fxsurgery.display import reports
from fxsurgery.display.charts import Chart
from fxsurgery.display.reports import figure, table
from fxsurgery.display.table import Table
from fxsurgery.errors import SurgeryError, suggestion
from fxsurgery.rewrite.match import counted
from fxsurgery.rewrite.step import Site, Step
from fxsurgery.verify import plots
from fxsurgery.verify.nonfinite import NonFinite
from fxsurgery.verify.outputs import OutputComparison
from fxsurgery.verify.verdict import Verdict

_SHOWN = 5


class VerificationError(SurgeryError, AssertionError):
    """Verification failed. Test runners report it as a failed assertion."""


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """A verdict for each site, and the ``outputs`` compared end to end.

    ``implementations`` says for each custom op whether its ``"kernel"`` or ``"reference"`` ran.
    ``first_nonfinite`` is given when the current program's outputs hold NaN or infinity.
    """

    device: str
    steps: tuple[Step, ...]
    verdicts: tuple[Verdict, ...]
    outputs: tuple[OutputComparison, ...]
    implementations: Mapping[str, str]
    first_nonfinite: NonFinite | None = None
    notes: tuple[str, ...] = ()
    seconds: float = 0.0
    _loss: str = ""

    @property
    def ok(self) -> bool:
        """Whether nothing failed. Sites without evidence are in ``unchecked``."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status == "failed"]

    @property
    def unchecked(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status == "unchecked"]

    def raise_if_failed(self, *, strict: bool = False) -> None:
        """Raise ``VerificationError`` for a failure; with ``strict``, for an unchecked site too."""
        if self.failures or (strict and self.unchecked):
            raise VerificationError("\n".join([self.summary, *self._findings()]))

    @property
    def summary(self) -> str:
        """The outcome in one line."""
        passed = len(self.verdicts) - len(self.failures) - len(self.unchecked)
        counts = {"failed": len(self.failures), "unchecked": len(self.unchecked), "passed": passed}
        told = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        head = "FAILED" if self.failures else "OK, but not all checked" if self.unchecked else "OK"
        steps = counted(len(self.steps), "step", "steps")
        line = f"{head}: {told or 'no site to check'} in {steps}, on {self.device}"
        return f"{line}; {self._loss}" if self._loss else line

    def plot(self) -> Chart:
        """Each site's error against its depth in the model."""
        return plots.error_against_depth(self.steps, self.verdicts)

    def histogram(self, site: Verdict | Site | Node | str) -> Chart:
        """The old and the new side's errors at a site: its verdict, its node, or its module."""
        named: dict[object, Verdict] = {}
        for verdict in (*self.verdicts, *reversed(self.failures)):
            if verdict.site:
                root = verdict.site.root
                named.update(
                    dict.fromkeys((verdict.site, root, root.name, verdict.module), verdict)
                )
        chosen = site if isinstance(site, Verdict) else named.get(site)
        if chosen is None:
            known = suggestion(str(site), (key for key in named if isinstance(key, str)))
            raise SurgeryError(f"No site is called {site!r}.{known or ' See report.verdicts.'}")
        if not chosen._histograms:
            raise SurgeryError(f"There are no errors to show for {chosen}")
        return plots.error_histogram(str(chosen.site or chosen.step_name), *chosen._histograms)

    def _findings(self) -> list[str]:
        lines = []
        for verdicts, name in ((self.failures, "failures"), (self.unchecked, "unchecked")):
            prefix = "Unchecked: " if name == "unchecked" else "Failed: "
            lines += [f"{prefix}{verdict}" for verdict in verdicts[:_SHOWN]]
            if len(verdicts) > _SHOWN:
                lines.append(f"and {len(verdicts) - _SHOWN} more in .{name}")
        return lines + ([str(self.first_nonfinite)] if self.first_nonfinite else [])

    def _remarks(self) -> list[str]:
        ran = [f"{name}: its {which} ran" for name, which in self.implementations.items()]
        notes = (note for verdict in self.verdicts for note in verdict.notes)
        return [*ran, *dict.fromkeys(notes), *self.notes]

    def _tables(self) -> list[Table]:
        steps = []
        for index, step in enumerate(self.steps):
            own = [verdict for verdict in self.verdicts if verdict.step == index]
            worst = max(own, key=lambda verdict: verdict.error or 0.0, default=None)
            differences = [v.function_error for v in own if v.function_error is not None]
            steps.append(
                [
                    f"{index} {step.name}",
                    f"{sum(verdict.status == 'passed' for verdict in own)} of {len(own)}",
                    figure(max(differences, default=None)),
                    figure(worst.error if worst else None),
                    figure(worst.baseline if worst else None),
                ]
            )
        outputs = [
            [
                output.name
                + ("" if output.inputs == "real activations" else f" ({output.inputs})"),
                figure(output.max_abs),
                figure(output.relative_l2),
                figure(output.noise_floor),
                f"{output.cosine:.6f}",
                f"{output.sqnr_db:.1f} dB",
                figure(output.top1, ".1%"),
                figure(output.kl),
            ]
            for output in self.outputs
        ]
        by_step = ("step", "passed", "float64 difference", "worst error", "before the step")
        by_output = ("output", "max", "rel. L2", "noise floor", "cosine", "SQNR", "top-1", "KL")
        return [table("Sites", by_step, steps), table("End to end", by_output, outputs)]

    def __repr__(self) -> str:
        return reports.as_text(self.summary, self._findings(), self._tables(), self._remarks())

    def _repr_html_(self) -> str:
        plotted = any(verdict.error is not None for verdict in self.verdicts)
        return reports.as_html(
            self.summary,
            self._findings(),
            self._tables(),
            self._remarks(),
            [self.plot()] if plotted else [],
            alarm=not self.ok,
        )
