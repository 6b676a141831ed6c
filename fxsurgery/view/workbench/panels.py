"""What the page is told, panel by panel, as plain data."""

from __future__ import annotations

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node

from fxsurgery.ir.program import Program
from fxsurgery.recipes import script
from fxsurgery.rewrite import Step
from fxsurgery.view import listings
from fxsurgery.view.listings import reasons
from fxsurgery.view.picture.kinds import KINDS
from fxsurgery.view.picture.marks import Marks
from fxsurgery.view.picture.outline import Group
from fxsurgery.view.workbench.controller import Controller
from fxsurgery.view.workbench.inspection import group_details, node_details

# What each step's rules read of the notebook when a workbench first saw it.
_HELPERS: WeakKeyDictionary[Step, dict[str, Any]] = WeakKeyDictionary()


class Panels:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._python = functools.lru_cache(maxsize=1)(listings.generated_python)
        self._coloured = functools.lru_cache(maxsize=1)(listings.coloured)
        self._script = functools.lru_cache(maxsize=1)(self._scripted)

    def after_cell(self) -> None:
        self._script.cache_clear()

    def all(self) -> dict[str, Any]:
        c = self._controller
        stage = c.stage
        overlay = c.cards[c.overlay].overlay() if c.overlay else None

        def mark(marks: Marks) -> None:
            if overlay is not None:
                return overlay.mark(marks)
            if c.fresh is not None and c.fresh.ends[1].get(c.entry) is stage.program:
                old, new = c.fresh.ends[0][c.entry].nodes, stage.program.nodes
                marks.changes("added", (new[name] for name in new.keys() - old.keys()))
            if c.found is not None:
                marks.matches(c.found)
            if c.match is not None:
                marks.add("current", marks.keys_of(c.match.nodes))

        panes = stage.panes(mark)
        kinds = {k for pane in panes for b in pane.picture.scene.boxes.values() for k in b.kinds}
        selection = stage.selection()
        return {
            "pictures": {"svgs": [pane.picture.svg for pane in panes]},
            "stage": {
                "mode": stage.mode,
                "tab": c.tab,
                "panes": [
                    {"title": p.title, "problem": p.picture.problem, "marks": dict(p.marks)}
                    for p in panes
                ],
                "camera": stage.camera,
                "crumbs": stage.explorer.breadcrumbs(stage.inspected, next(iter(selection), None)),
                "smaller": self._smaller(),
                "noise": stage.explorer.noise,
                "legend": [list(KINDS[kind]) for kind in KINDS if kind in kinds],
                "overlay": c.overlay if overlay else "",
                "overlays": [
                    {"name": name, "label": card.overlay_label, "ready": card.has_overlay}
                    for name, card in c.cards.items()
                    if card.overlay_label
                ],
                "scale": overlay and overlay.scale,
                "comparison": self._comparison(),
            },
            "history": self._history(),
            "passes": {"rows": c.catalogue.rows(), "chosen": self._chosen()},
            "details": self._details(),
            "results": self._results(),
            "listing": self._listing(),
            "hits": c.hits,
        }

    def _results(self) -> dict[str, Any]:
        c = self._controller
        contents = {name: card.content() for name, card in c.cards.items()}
        shown = [name for name in contents if contents[name]]
        return {
            **contents,
            "order": sorted(shown, key=lambda name: name != c.latest),
            "hints": [
                card.hint for card in c.cards.values() if card.name not in shown and card.hint
            ],
            "gpu": torch.cuda.is_available(),
        }

    def _smaller(self) -> dict[str, str] | None:
        """The group to offer on its own, should the view be too large."""
        stage = self._controller.stage
        explorer = stage.explorer
        group = explorer.outline(stage.inspected).groups.get(explorer.last_opened)
        if group is None or group.key in ("", explorer.focus):
            return None
        return {"key": group.key, "title": group.title}

    def _comparison(self) -> dict[str, Any] | None:
        c = self._controller
        if (comparison := c.stage.comparison) is None:
            return None
        return {
            "steps": comparison.steps,
            "change": c.change,
            "caption": comparison.captions[c.change] if comparison.captions else "",
            "changes": len(comparison.diff.changes),
            "removed": len(comparison.diff.removed),
            "added": len(comparison.diff.added),
        }

    def _history(self) -> dict[str, Any]:
        s = self._controller.surgery
        text, calls = self._script(s.steps, s.undone)
        return {
            "name": s.original.name,
            "entries": list(s.entries),
            "entry": self._controller.entry,
            "nodes": len(self._controller.stage.program.nodes),
            "applied": len(s.steps),
            "steps": [
                {"name": step.name, "code": call, "sites": len(step.matches or step.sites)}
                for step, call in zip((*s.steps, *s.undone), calls, strict=True)
            ],
            "script": text,
        }

    def _scripted(self, steps: tuple[Step, ...], undone: tuple[Step, ...]) -> tuple[str, list[str]]:
        """The script of the applied steps, and each step's call, in the notebook's names."""
        namespace, comments = self._controller.namespace, {}
        for step in steps:
            helpers = _HELPERS.setdefault(step, script.helpers_of(step, namespace))
            if changed := ", ".join(script.redefined(helpers, namespace)):
                comments[step] = f"  # May give another graph now. Redefined since: {changed}"
        calls = list(map(script.Script(namespace).step, (*steps, *undone)))
        return script.Script(namespace, exact=True).text(steps, comments), calls

    def _chosen(self) -> dict[str, Any] | None:
        c = self._controller
        if c.chosen is None:
            return None
        found, match = c.found, c.match
        return {
            "name": c.chosen,
            "spelled": c.catalogue.spelled(c.chosen),
            "options": c.catalogue.controls(c.chosen),
            "lossy": any(match.rule.accuracy == "lossy" for match in found or ()),
            "cursor": c.cursor,
            "match": match and {"root": match.root.name, "module": match.module},
            "modules": self._modules(),
            "refused": 0 if found is None else sum(bool(r.nodes) for r in found.refusals),
            "reasons": [] if found is None else reasons(found.refusals),
        }

    def _modules(self) -> list[str]:
        """Modules to apply within: the selected one, then those around the match."""
        c = self._controller
        if not c.found:
            return []
        match = c.match or next((m for m in c.found if m.entry == c.entry), c.found[0])
        outline = c.stage.explorer.outline(c.stage.program)
        shown = outline.flow.shown_as(match.root)
        groups = [item for item in c.stage.selection() if isinstance(item, Group)]
        around = outline.ancestry(shown)[::-1] if shown else []
        groups += sorted(around, key=lambda group: not group.is_layer)
        return list(dict.fromkeys(group.module for group in groups if group.module))

    def _details(self) -> dict[str, Any]:
        c = self._controller
        stage, program, selection = c.stage, c.stage.inspected, c.stage.selection()
        if not selection:
            return {}
        item, common = selection[0], {"selected": len(selection), "skeleton": c.skeleton}
        if len(selection) > 1:
            names = [i.title if isinstance(i, Group) else i.name for i in selection]
            title = f"{len(selection)} selected"
            return {"title": title, "subtitle": ", ".join(names), "facts": [], **common}
        outline = stage.explorer.outline(program)
        if isinstance(item, Group):
            return group_details(outline, stage.selected_stack(item)) | common
        return {
            **node_details(program, outline.flow.weights, item, self._steps_to(program)),
            **common,
            "current": program is stage.program,
            "statistics": c.measured[1] if c.measured[0] is item else None,
        }

    def _steps_to(self, program: Program) -> list[Any]:
        c = self._controller
        steps = [*c.surgery.steps, *c.surgery.undone]
        return steps[: c.programs.index(program)] if program in c.programs else []

    def _listing(self) -> dict[str, str]:
        c = self._controller
        if c.tab == "python":
            title, text = "The current program", self._python(c.stage.program)
        elif c.tab == "kernel":
            selected = next((i for i in c.stage.selection() if isinstance(i, Node)), None)
            title, text = listings.kernel_source(c.stage.program, selected)
        elif c.tab == "script":
            title, text = (
                "The history, for a fresh s",
                self._script(c.surgery.steps, c.surgery.undone)[0],
            )
        else:
            return {}
        return {"title": title, "text": text, "html": self._coloured(text)}
