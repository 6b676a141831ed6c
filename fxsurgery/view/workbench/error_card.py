"""What ``verify`` found, as a card and as heat on the picture."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from fxsurgery.display.reports import figure
from fxsurgery.errors import SurgeryError
from fxsurgery.rewrite import Step
from fxsurgery.verify.report import Report
from fxsurgery.verify.verdict import Verdict
from fxsurgery.view.picture.marks import Marks
from fxsurgery.view.workbench import lineage
from fxsurgery.view.workbench.card import Card, sections

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller

_COLDEST, _HOTTEST = -7, -1  # Powers of ten: from float32's rounding to FP8's budget.
_FAILURES_SHOWN = 40


class ErrorCard(Card):
    name, overlay_label = "error", "Error"
    hint = "Verify checks each rewritten site against float64, and the whole model too."

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._overlay = functools.lru_cache(maxsize=1)(ErrorOverlay)

    def on_verify(self) -> None:
        self.controller.measure("Verifying", "s.verify()", self.surgery.verify, self)

    def on_failure(self, index: int) -> None:
        controller, report = self.controller, self.surgery.last_report
        assert report is not None
        verdict = report.verdicts[index]
        controller.show_entry(verdict.entry)
        controller.on_overlay(self.name)
        site = self._overlay(report, self.surgery.steps, verdict.entry).sites.get(verdict)
        if site is None:
            raise SurgeryError("That site is not in the current program. Verify again.")
        controller.select(site[-1:], around=site)

    @property
    def has_overlay(self) -> bool:
        return self.surgery.last_report is not None

    def overlay(self) -> ErrorOverlay | None:
        if (report := self.surgery.last_report) is None:
            return None
        overlay = self._overlay(report, self.surgery.steps, self.controller.entry)
        return overlay if overlay.sites else None

    def content(self) -> dict[str, Any] | None:
        if (report := self.surgery.last_report) is None:
            return None
        doubts = [*report.failures, *report.unchecked]
        notes = [*report.notes, *([str(report.first_nonfinite)] if report.first_nonfinite else [])]
        if (rest := len(doubts) - _FAILURES_SHOWN) > 0:
            notes.insert(0, f"And {rest} more, in s.last_report.failures and .unchecked.")
        is_stale = report.steps != self.surgery.steps
        return {
            "headline": report.summary,
            "tone": "bad" if not report.ok else "plain" if report.unchecked else "good",
            "stale": "The history has changed since. Run Verify again." if is_stale else "",
            "failures": [self._failure(report, verdict) for verdict in doubts[:_FAILURES_SHOWN]],
            "sections": self._sections(report),
            "notes": notes,
        }

    def _failure(self, report: Report, verdict: Verdict) -> dict[str, Any]:
        index = report.verdicts.index(verdict)
        located = verdict.site is not None and _is_applied(report, verdict, self.surgery.steps)
        entry = f"{verdict.entry}: " if self.controller.in_entry else ""
        return {
            "index": index,
            "title": f"{verdict.step_name} {verdict.status}",
            "text": verdict.reason,
            "place": entry + (verdict.module or str(verdict.site or "the step as a whole")),
            "located": located,
            "message": {"do": "failure", "index": index} if located else None,
        }

    def _sections(self, report: Report) -> list[dict[str, Any]]:
        steps = []
        for index, step in enumerate(report.steps):
            own = [verdict for verdict in report.verdicts if verdict.step == index]
            passed = sum(verdict.ok is True for verdict in own)
            worst = max((each.error for each in own if each.error is not None), default=None)
            steps.append([step.name, f"{passed} of {len(own)}, {figure(worst)}"])
        prefix = f"{self.controller.entry}: "
        outputs = [each for each in report.outputs if each.name.startswith(prefix)]
        outputs, facts = outputs or list(report.outputs), {}
        for output in outputs[:1]:
            facts = {
                "Of": output.name + (f", the first of {len(outputs)}" if outputs[1:] else ""),
                "Relative L2": figure(output.relative_l2),
                "Noise floor": figure(output.noise_floor),
                "Max": figure(output.max_abs),
                "SQNR": f"{output.sqnr_db:.1f} dB",
                "Top-1": figure(output.top1, ".1%"),
            }
        ran = report.implementations.items()
        return sections(
            {
                "Passed, worst error": steps,
                "End to end": [[name, text] for name, text in facts.items() if text != "-"],
                "What ran": [[name.removeprefix("fxsurgery::"), which] for name, which in ran],
            }
        )


class ErrorOverlay:
    """A box shows the worst error among its sites, or how many of them failed."""

    def __init__(self, report: Report, steps: Sequence[Step], entry: str) -> None:
        self.sites = dict(_located(report, steps, entry))
        self.scale = {"low": "1e-7", "high": "0.1", "label": "worst relative error in each box"}

    def mark(self, marks: Marks) -> None:
        inside: dict[str, list[Verdict]] = {}
        for verdict, site in self.sites.items():
            for key in marks.keys_of(site):
                inside.setdefault(key, []).append(verdict)
        marks.add("cold", marks.scene.boxes.keys() - inside.keys())
        marks.add("heated", inside)
        ends = {key for site in self.sites.values() for key in marks.keys_of(site[-1:])}
        for key, verdicts in inside.items():
            errors = [verdict.error for verdict in verdicts if verdict.error is not None]
            worst, failed = max(errors, default=0.0), sum(v.ok is False for v in verdicts)
            share = (math.log10(worst or 1e-30) - _COLDEST) / (_HOTTEST - _COLDEST)
            marks.at(key)["heat"] = round(min(share, 1.0), 2) if share > 0 else 0.0
            marks.add("failed", [key] if failed else [])
            if key in ends:
                error = (f"{worst:.1e}" if worst else "0") if errors else "no figure"
                marks.at(key)["badge"] = f"{failed} failed" if failed else error


def _located(
    report: Report, steps: Sequence[Step], entry: str
) -> Iterator[tuple[Verdict, list[Node]]]:
    """An entry's verdicts on ``steps``, with the nodes that each site has become by their end."""
    parts = lineage.parts_of(steps, entry)
    made_by = {site: index for index, part in enumerate(parts) for site in part.sites}
    successors = [lineage.successors(part) for part in parts]
    for verdict in report.verdicts:
        if verdict.site not in made_by or not _is_applied(report, verdict, steps):
            continue
        index = made_by[verdict.site]
        site, names = verdict.site.after, parts[index].after.names
        now = [names[node] for node in site.nodes or site.outputs if node in names]
        for later in successors[index + 1 :]:
            now = list(dict.fromkeys(new for name in now for new in later.get(name, [name])))
        current = parts[-1].after.nodes
        if found := [current[name] for name in now if name in current]:
            yield verdict, found


def _is_applied(report: Report, verdict: Verdict, steps: Sequence[Step]) -> bool:
    return 0 <= verdict.step < len(steps) and steps[verdict.step] is report.steps[verdict.step]
