"""Small SVG charts. Text and axes take the page's colour, so they suit light and dark themes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape

from fxsurgery.display.table import shortened

ALARM = "#e5484d"
COLOURS = ("#3b82f6", "#d97706", "#0d9488", "#a855f7", "#65a30d", "#0ea5e9", "#a1785c", "#db7fb8")
GREY = "#8b8d98"
_WIDTH, _HEIGHT = 720, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 520, 28, 212
_LINE = 16
_LONGEST_LABEL = 28


@dataclass(frozen=True, repr=False)
class Chart:
    """Shows itself in a notebook. ``svg`` is a whole document."""

    title: str
    svg: str

    def __repr__(self) -> str:
        return f"<Chart: {self.title}>"

    def _repr_html_(self) -> str:
        return self.svg


def bars(title: str, rows: Sequence[tuple[str, float, str, bool]]) -> Chart:
    """One bar for each ``(label, length, caption, alarming)``."""
    longest = max((length for _, length, _, _ in rows), default=0.0) or 1.0
    parts = []
    for index, (label, length, caption, alarming) in enumerate(rows):
        y, width = TOP + 20 * index, 380 * length / longest
        parts += [
            label_at(190, y + 11, _shortened(label), "end"),
            box(198, y, width, 14, ALARM if alarming else COLOURS[0]),
            label_at(204 + width, y + 11, caption),
        ]
    return chart(title, parts, [], TOP + 20 * len(rows) + 4)


def chart(
    title: str, parts: Iterable[str], legend: Sequence[tuple[str, str]], height: int = _HEIGHT
) -> Chart:
    keys = (
        box(RIGHT + 14, TOP + _LINE * row, 9, 9, colour)
        + label_at(RIGHT + 28, TOP + _LINE * row + 9, _shortened(label))
        for row, (label, colour) in enumerate(legend)
    )
    height = max(height, TOP + _LINE * len(legend))
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(title)}" '
        f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" font-family="sans-serif" font-size="11" '
        'fill="currentColor" style="display:block;max-width:100%;height:auto">'
        f'<text x="4" y="14" font-weight="bold">{escape(title)}</text>'
        f"{''.join(parts)}{''.join(keys)}</svg>"
    )
    return Chart(title, svg)


def log_axis(
    errors: Iterable[float | None], left: str = "inputs", right: str = "outputs"
) -> tuple[Callable[[float], float], list[str]]:
    """The axes of a plot of error against depth or size, and the height of an error in it."""
    shown = [error for error in errors if error and math.isfinite(error)]
    low = math.floor(math.log10(min(shown, default=1e-3)) - 0.3)
    high = math.ceil(math.log10(max(shown, default=1e-3)))

    def height(error: float) -> float:
        decade = min(math.log10(error), high) if error else low
        return BOTTOM - (decade - low) / (high - low) * (BOTTOM - TOP)

    parts = []
    for decade in range(low, high + 1, math.ceil((high - low) / 8)):
        y = height(10.0**decade)
        parts += [
            rule(y),
            label_at(LEFT - 6, y + 4, "0" if decade == low else f"1e{decade}", "end"),
        ]
    parts += [label_at(LEFT, BOTTOM + 18, left), label_at(RIGHT, BOTTOM + 18, right, "end")]
    return height, parts


def _shortened(label: str) -> str:
    return shortened(label, _LONGEST_LABEL, "…")


def label_at(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def rule(y: float) -> str:
    return f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="currentColor" opacity=".2"/>'
