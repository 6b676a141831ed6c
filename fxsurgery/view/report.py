"""One self-contained page: the history, what each step changed, and the numerics."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import jinja2
import torch

from fxsurgery.export.files import write_whole
from fxsurgery.ir.diff import diff
from fxsurgery.ir.program import Program
from fxsurgery.rewrite import Step
from fxsurgery.surgery import Surgery
from fxsurgery.view import listings
from fxsurgery.view.catalogue import reasons
from fxsurgery.view.explorer import Explorer
from fxsurgery.view.kinds import KINDS
from fxsurgery.view.resources import asset
from fxsurgery.view.stage import Comparison, Pane


def save_report(surgery: Surgery, path: str | os.PathLike[str]) -> None:
    """Write the page. Numerics and timings are the latest, if they are of this very history."""
    report, profile = surgery.last_report, surgery.last_profile
    verified = report is not None and report.steps == surgery.steps
    profiled = profile is not None and profile.programs[-1].program is surgery.program
    explorer = Explorer(surgery.program)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(asset("report.html")).render(
        style=asset("theme.css", "graph.css", "report.css"),
        surgery=surgery,
        torch_version=torch.__version__,
        kinds=KINDS.values(),
        picture=explorer.picture(surgery.program),
        steps=[_step(step, explorer) for step in surgery.steps],
        script=listings.script(surgery.steps),
        report=report if verified else None,
        profile=profile if profiled else None,
    )
    write_whole(path, page.encode(errors="replace"))


def _step(step: Step, explorer: Explorer) -> dict[str, Any]:
    compared = diff(step.before, step.after)
    comparison = Comparison((0, 1), ("Before", "After"), compared, explorer.branch())
    panes: Sequence[Pane] = ()
    if compared.changes:
        comparison.explorer.focus = _around(comparison.reveal(0), comparison.programs, explorer)
        panes = comparison.panes()
    return {
        "step": step,
        "diff": compared,
        "module": comparison.explorer.focus.removeprefix("g:"),
        "panes": [(pane.title, pane.picture.problem, pane.painted()) for pane in panes],
        "refusals": [reason for reason in reasons(step.refusals) if reason["places"]],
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
