"""One self-contained page: the history, what each step changed, and the numerics."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import torch

from fxsurgery.export.files import write_whole
from fxsurgery.history import History
from fxsurgery.inspection.diff import diff
from fxsurgery.ir.program import Program
from fxsurgery.recipes.script import Script
from fxsurgery.rewrite import Step
from fxsurgery.view import listings
from fxsurgery.view.picture.explorer import Explorer
from fxsurgery.view.picture.kinds import KINDS
from fxsurgery.view.picture.stage import Comparison
from fxsurgery.view.resources import asset


def save_report(history: History, path: str | os.PathLike[str]) -> None:
    """Write the page. Numerics and timings are the latest, if they are of this very history."""
    report, profile = history.last_report, history.last_profile
    verified = report is not None and report.steps == history.steps
    entries = history.entries
    profiled = profile is not None and all(
        each.programs[-1].program is entries[name] for name, each in profile.entries.items()
    )
    explorers = {name: Explorer(program) for name, program in entries.items()}
    script = Script(vars(sys.modules["__main__"]))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(asset("report.html")).render(
        style=asset("theme.css", "graph.css", "report.css"),
        history=history,
        torch_version=torch.__version__,
        kinds=KINDS.values(),
        sizes=[sum(len(p.nodes) for p in end.values()) for end in (history._bundles[0], entries)],
        pictures={name: explorers[name].picture(program) for name, program in entries.items()},
        steps=[_step(step, explorers) | {"code": script.step(step)} for step in history.steps],
        script=script.text(history.steps),
        report=report if verified else None,
        profile=profile if profiled else None,
    )
    write_whole(path, page.encode(errors="replace"))


def _step(step: Step, explorers: Mapping[str, Explorer]) -> dict[str, Any]:
    before, after = step.ends
    changes = (_first_change(before[name], after[name], explorers[name]) for name in before)
    return {
        "step": step,
        "changes": list(filter(None, changes)),
        "refusals": listings.reasons([refusal for refusal in step.refusals if refusal.nodes]),
    }


def _first_change(before: Program, after: Program, explorer: Explorer) -> dict[str, Any] | None:
    compared = diff(before, after)
    if not compared.changes:
        return None
    comparison = Comparison(None, ("Before", "After"), compared, explorer.branch())
    comparison.explorer.focus = _around(comparison.reveal(0), comparison.programs, explorer)
    return {
        "entry": before.entry,
        "change": compared.changes[0],
        "panes": [(p.title, p.picture.problem, p.painted()) for p in comparison.panes()],
    }


def _around(sides: Sequence[Any], programs: Sequence[Program], explorer: Explorer) -> str:
    """The key of the innermost module that holds a change on both sides."""
    chains = []
    for changed, outline in zip(sides, map(explorer.outline, programs), strict=True):
        shown = (node for node in changed if node in outline.parents)
        chains += [[g.key for g in outline.ancestry(node) if g.module] for node in shown]
        chains.append([key for key, group in outline.groups.items() if group.module])
    common = [key for key in chains[0] if all(key in chain for chain in chains)]
    return common[-1] if len(chains) > 2 and common else ""
