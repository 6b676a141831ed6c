"""The mixes of precisions that the search tried, as a table and as loss against size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxsurgery.display import charts
from fxsurgery.display.charts import BOTTOM, LEFT, RIGHT
from fxsurgery.display.table import Table, Tabular
from fxsurgery.inspection.summary import short_figure
from fxsurgery.ir.public import public


class Plan(NamedTuple):
    """``loss`` is that of the worst held-out batch."""

    mix: str
    weight_bytes: int
    loss: float
    chosen: bool = False


@public("tried plot")
@dataclass(frozen=True, repr=False)
class Plans(Tabular):
    """``estimated`` has the weights' bytes and the loss after each further choice."""

    tried: Sequence[Plan]
    estimated: Sequence[tuple[int, float]]
    metric: str
    budget: float

    def _table(self) -> Table:
        rows = [
            (each.mix, short_figure(each.weight_bytes), f"{each.loss:.3g}", "chosen" * each.chosen)
            for each in self.tried
        ]
        numeric = ("weight bytes", self.metric)
        title = f"The plans that were measured, for a {self.metric} of at most {self.budget:.3g}"
        return Table(title, ("sites", *numeric, ""), rows, numeric)

    def plot(self) -> charts.Chart:
        """Loss against size."""
        points = [*self.estimated, *((each.weight_bytes, each.loss) for each in self.tried)]
        least, most = min(size for size, _ in points), max(size for size, _ in points)
        ends = (f"{short_figure(size)}B of weights" for size in (least, most))
        losses = [max(loss, self.budget / 1000) for _, loss in points]
        height, parts = charts.log_axis([*losses, self.budget], *ends)

        def place(size: int, loss: float) -> tuple[float, float]:
            x = LEFT + (RIGHT - LEFT) * (size - least) / max(most - least, 1)
            return x, min(height(loss if math.isfinite(loss) else 1e30), BOTTOM)

        line = " ".join("{:.1f},{:.1f}".format(*place(*each)) for each in self.estimated)
        blue, orange, green = charts.COLOURS[:3]
        parts.append(f'<polyline points="{line}" fill="none" stroke="{blue}" stroke-width="1.5"/>')
        parts.append(charts.box(LEFT, height(self.budget), RIGHT - LEFT, 1, charts.ALARM))
        for each in sorted(self.tried, key=lambda each: each.chosen):
            x, y = place(each.weight_bytes, each.loss)
            parts.append(charts.box(x - 4, y - 4, 8, 8, green if each.chosen else orange))
        legend = [("estimated", blue), ("measured", orange), ("chosen", green)]
        title = f"{self.metric} against size"
        return charts.chart(title, parts, [*legend, ("budget", charts.ALARM)])
