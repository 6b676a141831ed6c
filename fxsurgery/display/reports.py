"""Reports as text and as HTML, from the same parts."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from fxsurgery.display.charts import ALARM, Chart
from fxsurgery.display.table import Table


def table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A column of names, then columns of figures."""
    return Table(title, columns, rows, numeric=columns[1:])


def figure(value: float | None, form: str = ".1e") -> str:
    return "-" if value is None else "0" if value == 0 else format(value, form)


def as_text(
    summary: str, findings: Sequence[str], tables: Sequence[Table], remarks: Sequence[str]
) -> str:
    parts = [[summary, *findings], *([repr(each)] for each in tables if each.rows), remarks]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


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
        *(each._repr_html_() for each in tables if each.rows),
        *(f'<div style="opacity:.75">{escape(remark)}</div>' for remark in remarks),
    ]
    # The classes keep MathJax from reading a dollar sign in a name as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
