"""What each site of a lossy pass would cost, as a card and as heat. A click leaves sites out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fxsurgery.display.table import shortened
from fxsurgery.errors import SurgeryError
from fxsurgery.inspection.summary import short_figure
from fxsurgery.ir import nodes
from fxsurgery.optimize.sensitivity import Row, Sensitivity
from fxsurgery.passes.weights.choices import globs_in
from fxsurgery.recipes import script
from fxsurgery.rewrite.match import counted
from fxsurgery.view.picture.marks import Marks
from fxsurgery.view.workbench.card import Card

if TYPE_CHECKING:
    from fxsurgery.view.workbench.controller import Controller

_BARS, _DECADES = 10, 2


class SensitivityCard(Card):
    name, overlay_label = "sensitivity", "Loss"

    def __init__(self, controller: Controller) -> None:
        super().__init__(controller)
        self._left_out: set[Row] = set()

    @property
    def _rows(self) -> Sensitivity:
        if not self.has_overlay or self.surgery.last_sensitivity is None:
            raise SurgeryError("The program has changed since the sites were ranked. Rank again.")
        return self.surgery.last_sensitivity

    def on_sensitivity(self) -> None:
        catalogue, name = self.controller.catalogue, str(self.controller.chosen)
        action, code = catalogue.action(name), script.call("sensitivity", catalogue.spelled(name))
        self.controller.measure("Ranking", code, lambda: self.surgery.sensitivity(action), self)

    def on_leave_out(self, index: int | None = None, key: str | None = None) -> None:
        """Leave out a row, or all in a box of the picture; or take them in again."""
        stage = self.controller.stage
        if index is None:
            rows = set(self._in_boxes(Marks(stage.explorer.picture(stage.program).scene))[str(key)])
        else:
            rows = {self._rows[index]}
        self._left_out ^= rows if rows <= self._left_out else rows - self._left_out
        self.controller.latest = self.name

    def on_apply_the_rest(self) -> None:
        action, at = self._rows.step.action, None
        left_out = [row for row in self._rows if row in self._left_out]
        kept = [row for row in self._rows if row not in self._left_out]
        modules = sorted({row.module for row in left_out})
        by_name = not any(nodes.is_within(r.module, m) for r in kept for m in modules)
        if left_out and by_name and script.is_built_in(action) and "skip" in action.options:
            action = action(skip=[*globs_in(action.options["skip"]), *modules])
        elif left_out:
            at = [row.match for row in kept]
        self.controller.make_step(f"Applying {action.name}", lambda s: s.apply(action, at=at))

    @property
    def has_overlay(self) -> bool:
        rows, entries = self.surgery.last_sensitivity, self.surgery.entries
        return rows is not None and all(entries[e] is p for e, p in rows.step.ends[0].items())

    def overlay(self) -> SensitivityCard | None:
        return self if self.has_overlay else None

    @property
    def scale(self) -> dict[str, str]:
        label = f"{self._rows.metric} of the sites in each box. Click one to leave it out"
        return {"low": "least", "high": "most", "label": label}

    def _in_boxes(self, marks: Marks) -> dict[str, list[Row]]:
        inside = defaultdict(list)
        for row in self._rows:
            for key in marks.keys_of([row.site.root]):
                inside[key].append(row)
        return inside

    def mark(self, marks: Marks) -> None:
        inside = self._in_boxes(marks)
        losses = {key: _loss(set(rows) - self._left_out) for key, rows in inside.items()}
        most = max(filter(math.isfinite, map(_loss, inside.values())), default=0.0) or 1.0
        marks.add("cold", marks.scene.boxes.keys() - inside.keys())
        for key, rows in inside.items():
            if self._left_out.issuperset(rows):
                marks.add("cold", [key])
                marks.add("refused", [key])
                marks.at(key)["badge"] = "left out"
                continue
            share = 1 + math.log10(losses[key] / most or 1e-30) / _DECADES
            marks.add("heated", [key])
            marks.at(key).update(heat=round(min(max(share, 0), 1), 2), badge=f"{losses[key]:.1e}")

    def content(self) -> dict[str, Any] | None:
        if (rows := self.surgery.last_sensitivity) is None:
            return None
        kept, is_current = [row for row in rows if row not in self._left_out], self.has_overlay
        saved = short_figure(sum(row.bytes_saved for row in kept))
        sites = counted(len(kept), "site", "sites")
        apply = {"label": f"Apply to {sites}", "message": {"do": "apply_the_rest"}}
        more = [f"And {len(rows) - _BARS} more, in s.last_sensitivity."] * (len(rows) > _BARS)
        return {
            "headline": f"{rows.step.name} at {sites} of {len(rows)} saves {saved}B. Their "
            f"{rows.metric} adds up to {_loss(kept):.2g}",
            "stale": "" if is_current else "The program has changed since. Rank again.",
            "bars": [self._bar(rows, index, is_current) for index in range(len(rows))[:_BARS]],
            "notes": [*more, "Click a row, or a box under Colour by Loss, to leave it out."],
            "buttons": [apply] * (is_current and bool(kept)),
        }

    def _bar(self, rows: Sensitivity, index: int, is_current: bool) -> dict[str, Any]:
        row, is_left_out = rows[index], rows[index] in self._left_out
        return {
            "label": shortened(rows.label(row), 28, "…"),
            "tooltip": f"{rows.label(row)} saves {short_figure(row.bytes_saved)}B",
            "text": "left out" if is_left_out else f"{row.loss:.1e}",
            "to": row.loss / rows[0].loss if 0 < rows[0].loss < math.inf else 0.0,
            "kind": "dropped" if is_left_out else "",
            "message": {"do": "leave_out", "index": index} if is_current else None,
        }


def _loss(rows: Iterable[Row]) -> float:
    return sum(row.loss for row in rows)
