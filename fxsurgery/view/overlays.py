"""Error from ``verify`` and time from ``profile``, as heat on a picture."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch.fx import Node

from fxsurgery.ir.program import Program
from fxsurgery.measure.profile import Profile, ProgramProfile
from fxsurgery.measure.report import Report
from fxsurgery.measure.verdict import Verdict
from fxsurgery.rewrite import Step
from fxsurgery.view.marks import Marks

_COLDEST, _HOTTEST = -7, -1  # Powers of ten: from float32's rounding to FP8's budget.


class ErrorOverlay:
    """A box shows the worst error among its sites, or how many of them failed."""

    def __init__(self, report: Report, steps: Sequence[Step]) -> None:
        self.sites = dict(located(report, steps))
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
                figure = (f"{worst:.1e}" if worst else "0") if errors else "no figure"
                marks.at(key)["badge"] = f"{failed} failed" if failed else figure


class TimeOverlay:
    """A box shows the sum of its nodes' times."""

    def __init__(self, profile: ProgramProfile) -> None:
        self._times = {profile.program.nodes[name]: ms for name, ms in profile.node_ms.items()}
        self.scale = {"low": "0", "high": "most", "label": "time in each box, and its share"}

    def mark(self, marks: Marks) -> None:
        scene, sums = marks.scene, dict[str, float]()
        for node, ms in self._times.items():
            shown = scene.outline.flow.shown_as(node) if node.op != "placeholder" else None
            if shown in scene.box_of:
                key = scene.box_of[shown].key
                sums[key] = sums.get(key, 0.0) + ms
        total, most = sum(self._times.values()) or 1.0, max(sums.values(), default=0.0) or 1.0
        marks.add("cold", scene.boxes.keys() - sums.keys())
        marks.add("heated", sums)
        for key, ms in sums.items():
            marks.at(key)["heat"] = round(math.sqrt(ms / most), 2)
            if ms >= most / 200:
                time = f"{ms * 1e3:.0f} µs" if ms < 1 else f"{ms:,.{int(ms < 100)}f} ms"
                share = f" · {ms / total:.0%}" if ms >= total / 100 else ""
                marks.at(key)["badge"] = time + share


def overlay(
    measured: Report | Profile | None, program: Program, steps: Sequence[Step]
) -> ErrorOverlay | TimeOverlay | None:
    """None where the measurement says nothing of ``program``, which ``steps`` led to."""
    if isinstance(measured, Profile):
        timed = measured.of(program)
        return None if timed is None else TimeOverlay(timed)
    errors = None if measured is None else ErrorOverlay(measured, steps)
    return errors if errors is not None and errors.sites else None


def located(report: Report, steps: Sequence[Step]) -> Iterator[tuple[Verdict, list[Node]]]:
    """Each verdict on one of ``steps``, with the nodes that its site has become by their end."""
    successors = [_successors(step) for step in steps]
    for verdict in report.verdicts:
        if verdict.site is None or not is_applied(report, verdict, steps):
            continue
        site, names = verdict.site.after, steps[verdict.step].after.names
        now = [names[node] for node in site.nodes or site.outputs if node in names]
        for later in successors[verdict.step + 1 :]:
            now = list(dict.fromkeys(new for name in now for new in later.get(name, [name])))
        current = steps[-1].after.nodes
        if found := [current[name] for name in now if name in current]:
            yield verdict, found


def is_applied(report: Report, verdict: Verdict, steps: Sequence[Step]) -> bool:
    return 0 <= verdict.step < len(steps) and steps[verdict.step] is report.steps[verdict.step]


def _successors(step: Step) -> dict[str, list[str]]:
    """For each node that a step removed, the names of those that took over its work."""
    old, new = step.before.names, step.after.names
    taken_over = {}
    for site in step.sites:
        made = [new[node] for node in site.after.nodes or site.after.outputs if node in new]
        gone = (old[node] for node in site.before.nodes if old[node] not in step.after.nodes)
        taken_over.update(dict.fromkeys(gone, made))
    return taken_over
