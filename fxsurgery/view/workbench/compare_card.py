"""What ``compare`` found, as a card and as the two programs side by side."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import Node

from fxsurgery.comparison.report import Comparison, Row
from fxsurgery.display.reports import figure
from fxsurgery.inspection.diff import Change, Diff
from fxsurgery.ir.graphs import Region
from fxsurgery.view.picture import stage
from fxsurgery.view.picture.explorer import Explorer
from fxsurgery.view.workbench.card import Card, sections

_DIFFERENCES_SHOWN = 40


class CompareCard(Card):
    name = "compare"

    def on_difference(self, index: int = 0) -> None:
        result: Comparison = self.surgery.last_comparison
        controller, rows = self.controller, result.differences
        controller.stage.comparison = stage.Comparison(
            None,
            (f"a: {result.a.title}", f"b: {result.b.title}"),
            _Differences(result.a, result.b, {}, rows),
            Explorer(result.a),
            [f"{row.place}: {row.reason}" for row in rows] or [result.summary],
        )
        controller.stage.previewed, controller.stage.selected = None, []
        controller.tab, controller.latest = "graph", self.name
        controller.on_change(index)

    def content(self) -> dict[str, Any] | None:
        result: Comparison | None = self.surgery.last_comparison
        if result is None:
            return None
        rows, notes = result.differences, list(result.notes)
        if (rest := len(rows) - _DIFFERENCES_SHOWN) > 0:
            notes.insert(0, f"And {rest} more, in s.last_comparison.differences.")
        is_current = any(each in (result.a, result.b) for each in self.surgery.entries.values())
        drift = next((row.drift for row in reversed(result.rows) if row.drift is not None), None)
        facts = [["a", result.a.title], ["b", result.b.title], ["Last drift", figure(drift)]]
        return {
            "headline": result.summary,
            "tone": "good" if result.ok else "bad",
            "stale": "" if is_current else "The program has changed since. Compare again.",
            "failures": [
                {
                    "title": "Later difference" if index else "First difference",
                    "text": row.reason,
                    "place": row.place,
                    "message": {"do": "difference", "index": index},
                }
                for index, row in enumerate(rows[:_DIFFERENCES_SHOWN])
            ],
            "sections": sections({"Compared": facts}),
            "notes": notes,
            "buttons": [{"label": "Side by side", "message": {"do": "difference"}}],
        }


@dataclass(frozen=True, eq=False, repr=False)
class _Differences(Diff):
    """Marks where the values part, and not what is only spelled otherwise."""

    rows: tuple[Row, ...]

    @cached_property
    def changes(self) -> tuple[Change, ...]:
        sides = [[(node,) if node else () for node in (row.a, row.b)] for row in self.rows]
        return tuple(Change(a, b, Region((), a), Region((), b)) for a, b in sides)

    @cached_property
    def removed(self) -> tuple[Node, ...]:
        return tuple(row.a for row in self.rows if row.a)

    @cached_property
    def added(self) -> tuple[Node, ...]:
        return tuple(row.b for row in self.rows if row.b)
