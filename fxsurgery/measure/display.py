"""Reports as text and as HTML, from the same parts."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from fxsurgery.measure.charts import ALARM, Chart

_MOST_ROWS = 24


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def shown(self) -> list[Sequence[str]]:
        hidden = len(self.rows) - _MOST_ROWS
        rest = [[f"and {hidden} more", *[""] * (len(self.header) - 1)]] if hidden > 0 else []
        return [*self.rows[:_MOST_ROWS], *rest]


def figure(value: float | None, form: str = ".1e") -> str:
    return "-" if value is None else "0" if value == 0 else format(value, form)


def as_text(
    summary: str, findings: Sequence[str], tables: Sequence[Table], remarks: Sequence[str]
) -> str:
    parts = [[summary, *findings], *(_aligned(table) for table in tables if table.rows), remarks]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _aligned(table: Table) -> list[str]:
    rows = [table.header, *table.shown]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def as_html(
    summary: str,
    findings: Sequence[str],
    tables: Sequence[Table],
    remarks: Sequence[str],
    charts: Sequence[Chart],
    *,
    alarm: bool,
) -> str:
    colour = f"color:{ALARM}" if alarm else ""
    block = "white-space:pre-wrap;overflow-wrap:anywhere;margin:.4em 0"
    parts = [
        f'<p style="{colour}"><b>{escape(summary)}</b></p>',
        *(f'<pre style="{block}">{escape(finding)}</pre>' for finding in findings),
        *(chart.svg for chart in charts),
        *(_table(table) for table in tables if table.rows),
        *(f'<div style="opacity:.75">{escape(remark)}</div>' for remark in remarks),
    ]
    # The classes keep MathJax from reading a dollar sign in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(table: Table) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "".join(
            f'<{tag} style="padding:.2em .6em;text-align:{"right" if index else "left"}">'
            f"{escape(cell)}</{tag}>"
            for index, cell in enumerate(cells)
        )

    body = "".join(f"<tr>{row(cells, 'td')}</tr>" for cells in table.shown)
    head = f"<thead><tr>{row(table.header, 'th')}</tr></thead>"
    return f'<table style="margin:.6em 0">{head}<tbody>{body}</tbody></table>'
