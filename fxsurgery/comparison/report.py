"""What ``compare`` found, as rows, a table and a plot."""

from __future__ import annotations

import math
from dataclasses import dataclass
from html import escape

from torch.fx import Node

from fxsurgery.display import charts, reports
from fxsurgery.display.charts import ALARM, COLOURS, GREY, LEFT, RIGHT, Chart
from fxsurgery.display.table import Table, Tabular
from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.public import public
from fxsurgery.rewrite.match import counted

_FINDINGS_SHOWN = 3


@public("module reason ok a b error drift source")
@dataclass(frozen=True, eq=False, repr=False)
class Row:
    """Two nodes that stand for each other. ``reason`` is empty if they agree.

    ``error`` is their relative L2 distance in float64, from the same inputs. ``drift`` is the same
    when each program runs alone, in its own dtypes.
    """

    module: str
    reason: str
    a: Node | None
    b: Node | None
    error: float | None = None
    drift: float | None = None

    @property
    def ok(self) -> bool:
        return not self.reason

    @property
    def source(self) -> nodes.SourceLine | None:
        """The line that made the node: ``b``'s, or else ``a``'s."""
        lines = (nodes.source_line(node) for node in (self.b, self.a) if node is not None)
        return next(filter(None, lines), None)

    @property
    def place(self) -> str:
        return self.module or next((n.name for n in (self.a, self.b) if n), "the outputs")

    def __repr__(self) -> str:
        source = f"\n    {self.source}" if self.reason and self.source else ""
        return f"{self.place}: {self.reason or 'the same'}{source}"


@public("ok first differences rows summary notes a b table plot")
@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """``rows`` are the places at which ``a`` and ``b`` were aligned, in the order of ``b``."""

    a: Program
    b: Program
    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    @property
    def differences(self) -> tuple[Row, ...]:
        return tuple(row for row in self.rows if not row.ok)

    @property
    def first(self) -> Row | None:
        return next(iter(self.differences), None)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def summary(self) -> str:
        places = counted(len(self.rows), "place", "places")
        if self.first is None:
            return f"No difference beyond rounding at {places}."
        count = len(self.differences)
        return f"They first differ at {self.first.place}. Different: {count} of {places}."

    def _table(self) -> Table:
        rows = [
            (
                row.module or "-",
                *(node.name if node else "-" for node in (row.a, row.b)),
                *map(reports.figure, (row.error, row.drift)),
                "" if row.ok else "differs",
            )
            for row in self.rows
        ]
        columns = ("module", "a", "b", "same inputs", "as run", "")
        return Table("Relative error of b against a", columns, rows, columns[3:5])

    def plot(self) -> Chart:
        """Error against depth: a dot from the same inputs in float64, a dash as the two run."""
        height, parts = charts.log_axis([e for row in self.rows for e in (row.error, row.drift)])
        for position, row in enumerate(self.rows):
            x = LEFT + 8 + position / max(len(self.rows) - 1, 1) * (RIGHT - LEFT - 16)
            if row.drift is not None:
                parts.append(charts.box(x - 4, height(row.drift) - 1, 8, 2, GREY))
            at = f'cx="{x:.1f}" cy="{height(math.inf if row.error is None else row.error):.1f}"'
            if not row.ok:
                parts.append(f'<circle {at} r="7" fill="none" stroke="{ALARM}" stroke-width="2"/>')
            tip = f"<title>{escape(repr(row))}</title>"
            parts.append(f'<circle {at} r="3" fill="{COLOURS[0]}">{tip}</circle>')
        legend = [("same inputs, in float64", COLOURS[0]), ("as they run", GREY)]
        legend += [] if self.ok else [("differs", ALARM)]
        return charts.chart("Relative error of b against a, by depth", parts, legend)

    def _findings(self) -> list[str]:
        shown = [repr(row) for row in self.differences[:_FINDINGS_SHOWN]]
        rest = len(self.differences) - len(shown)
        return shown + [f"And {rest} more, in .differences."] * bool(rest)

    def __repr__(self) -> str:
        return reports.as_text(self.summary, self._findings(), [self.table()], self.notes)

    def _repr_html_(self) -> str:
        parts = (self._findings(), [self.table()], self.notes, [self.plot()])
        return reports.as_html(self.summary, *parts, alarm=not self.ok)
