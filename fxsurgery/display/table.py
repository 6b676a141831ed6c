"""Rows that print as aligned text in a terminal and as a table in a notebook."""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

_ROWS_SHOWN = 40
_WIDEST_CELL = 60


@dataclass(frozen=True, repr=False)
class Table:
    """``numeric`` names the columns that are aligned right. Long tables lose their middle."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    numeric: Sequence[str] = ()
    limit: int | None = _ROWS_SHOWN

    def __repr__(self) -> str:
        if not self.rows:
            return self.title
        rows = [self.columns, *([_one_line(cell) for cell in row] for row in self._shown())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(width) if name in self.numeric else cell.ljust(width)
                for name, cell, width in zip(self.columns, row, widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        return "\n".join([self.title, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align:{"right" if name in self.numeric else "left"};'
                f'white-space:pre">{html.escape(cell)}</{tag}>'
                for name, cell in zip(self.columns, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        # The classes keep MathJax from typesetting whatever stands between two dollar signs.
        opening = f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>'
        if not self.rows:
            return f"{opening}</div>"
        body = "".join(line("td", row) for row in self._shown())
        head = line("th", self.columns)
        return f"{opening}<table><thead>{head}</thead><tbody>{body}</tbody></table></div>"

    def _shown(self) -> list[list[str]]:
        rows = [[str(cell) for cell in row] for row in self.rows]
        if self.limit is None or len(rows) <= self.limit:
            return rows
        tail = self.limit // 4
        gap = [f"({len(rows) - self.limit} more)", *[""] * (len(self.columns) - 1)]
        return [*rows[: self.limit - tail], gap, *rows[len(rows) - tail :]]


class Tabular:
    """Gives both displays to a class that can make a table of itself."""

    def table(self, limit: int | None = _ROWS_SHOWN) -> Table:
        """The rows as they are displayed; all of them with ``limit=None``."""
        table = self._table()
        return Table(table.title, table.columns, table.rows, table.numeric, limit)

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def shortened(text: str, room: int, gap: str) -> str:
    """Words lose their end. A path loses its start, since its end tells it from others."""
    if len(text) <= room:
        return text
    kept = room - len(gap)
    return text[:kept] + gap if " " in text.strip() or "." not in text else gap + text[-kept:]


def _one_line(cell: str) -> str:
    return shortened("".join(c if c.isprintable() else " " for c in cell), _WIDEST_CELL, "...")
