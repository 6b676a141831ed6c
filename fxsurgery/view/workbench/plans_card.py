"""Loss against size, for the plans of the last search within a budget."""

from __future__ import annotations

from typing import Any

from fxsurgery.inspection.summary import short_figure
from fxsurgery.view.workbench.card import Card

_ESTIMATES_SHOWN = 5


class PlansCard(Card):
    name = "plans"

    def content(self) -> dict[str, Any] | None:
        if (plans := self.surgery._last_plans) is None:
            return None
        curve = plans.estimated
        places = {
            round(i * (len(curve) - 1) / (_ESTIMATES_SHOWN - 1)) for i in range(_ESTIMATES_SHOWN)
        }
        rows = [(*curve[i], "baseline", "Estimated" if i else "Before") for i in sorted(places)]
        for each in plans.tried:
            kind, how = ("kept", "Chosen") if each.chosen else ("dropped", "Measured")
            rows.append((each.weight_bytes, each.loss, kind, f"{how}: {each.mix}"))
        largest = max(size for size, *_ in rows)
        return {
            "headline": f"{plans.metric} against size, for a budget of {plans.budget:.3g}",
            "bars": [
                {
                    "label": f"{short_figure(size)}B",
                    "text": f"{plans.metric} {loss:.2g}",
                    "to": size / largest,
                    "kind": kind,
                    "note": note,
                }
                for size, loss, kind, note in sorted(rows, key=lambda row: -row[0])
            ],
        }
