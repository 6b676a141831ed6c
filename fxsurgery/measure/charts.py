"""Small SVG charts. Text and axes take the page's colour, so they suit light and dark themes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from fxsurgery.measure.compare import BINS, DECADES

if TYPE_CHECKING:
    from fxsurgery.measure.verdict import Verdict
    from fxsurgery.rewrite.step import Step

ALARM = "#e5484d"
_COLOURS = ("#3b82f6", "#d97706", "#0d9488", "#a855f7", "#65a30d", "#0ea5e9", "#a1785c", "#db7fb8")
_GREY = "#8b8d98"
_WIDTH, _HEIGHT = 720, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 520, 28, 212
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


def error_against_depth(steps: Sequence[Step], verdicts: Sequence[Verdict]) -> Chart:
    """A dot for the new side of each site, a dash for the old, and a ring where it failed."""
    shown = [v for v in verdicts if v.site and (v.error is not None or v.status == "failed")]
    errors = [e for v in shown for e in (v.error, v.baseline) if e and math.isfinite(e)]
    low = math.floor(math.log10(min(errors, default=1e-3)) - 0.3)
    high = math.ceil(math.log10(max(errors, default=1e-3)))

    def height(error: float) -> float:
        decade = min(math.log10(error), high) if error else low
        return _BOTTOM - (decade - low) / (high - low) * (_BOTTOM - _TOP)

    parts = []
    for decade in range(low, high + 1, math.ceil((high - low) / 8)):
        y = height(10.0**decade)
        parts += [_rule(y), _text(_LEFT - 6, y + 4, "0" if decade == low else f"1e{decade}", "end")]
    parts += [_text(_LEFT, _BOTTOM + 18, "inputs"), _text(_RIGHT, _BOTTOM + 18, "outputs", "end")]
    legend = []
    for order, index in enumerate(dict.fromkeys(verdict.step for verdict in shown)):
        colour = _COLOURS[order % len(_COLOURS)]
        legend.append((f"{index} {steps[index].name}", colour))
        calls = [node for node in steps[index].before.names if node.op != "placeholder"]
        depth = {node: position / len(calls) for position, node in enumerate(calls)}
        for verdict in shown:
            if verdict.step != index or verdict.site is None:
                continue
            x = _LEFT + 8 + depth.get(verdict.site.root, 0.0) * (_RIGHT - _LEFT - 16)
            y = height(math.inf if verdict.error is None else verdict.error)
            if verdict.baseline is not None:
                parts.append(_box(x - 4, height(verdict.baseline) - 1, 8, 2, _GREY))
            if verdict.status == "failed":
                ring = f'r="7" fill="none" stroke="{ALARM}" stroke-width="2"'
                parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" {ring}/>')
            tip = f"<title>{escape(repr(verdict))}</title>"
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}">{tip}</circle>')
    legend.append(("before the step", _GREY))
    if any(verdict.status == "failed" for verdict in shown):
        legend.append(("failed", ALARM))
    return _chart("Relative error against float64, by depth", parts, legend)


def error_histogram(site: str, old: Sequence[int], new: Sequence[int]) -> Chart:
    """The first bin holds the values without error, and is drawn next to the first one in use."""
    used = [index for index in range(1, BINS) if old[index] or new[index]] or [1]
    per_decade = BINS // (DECADES[1] - DECADES[0])
    first = max(1, used[0] // per_decade * per_decade)
    bins = [0, *range(first, min(BINS, used[-1] + per_decade))]
    width = (_RIGHT - _LEFT) / (len(bins) + 1)
    tallest, total = max(*old, *new, 1), max(sum(new), 1)
    parts = [
        _rule(_TOP),
        _rule(_BOTTOM),
        _text(_LEFT - 6, _TOP + 4, f"{tallest / total:.0%}", "end"),
    ]
    every = per_decade * math.ceil(len(bins) / 30)
    for slot, index in enumerate(bins):
        x = _LEFT + (slot + (slot > 0)) * width
        for offset, counts, colour in ((0.05, old, _GREY), (0.5, new, _COLOURS[0])):
            tall = counts[index] / tallest * (_BOTTOM - _TOP)
            parts.append(_box(x + offset * width, _BOTTOM - tall, 0.45 * width, tall, colour))
        if not index or (slot > 1 and index % every == 0):
            label = f"1e{DECADES[0] + index // per_decade}" if index else "0"
            parts.append(_text(x + (not index) * width / 2, _BOTTOM + 16, label, "middle"))
    parts.append(_text(_RIGHT, _BOTTOM + 32, "error against float64 / RMS of the result", "end"))
    return _chart(f"Errors of {site}", parts, [("before the step", _GREY), ("after", _COLOURS[0])])


def bars(title: str, rows: Sequence[tuple[str, float, str, bool]]) -> Chart:
    """One bar for each ``(label, length, caption, alarming)``."""
    longest = max((length for _, length, _, _ in rows), default=0.0) or 1.0
    parts = []
    for index, (label, length, caption, alarming) in enumerate(rows):
        y, width = _TOP + 20 * index, 380 * length / longest
        parts += [
            _text(190, y + 11, _shortened(label), "end"),
            _box(198, y, width, 14, ALARM if alarming else _COLOURS[0]),
            _text(204 + width, y + 11, caption),
        ]
    return _chart(title, parts, [], _TOP + 20 * len(rows) + 4)


def _chart(
    title: str, parts: Iterable[str], legend: Sequence[tuple[str, str]], height: int = _HEIGHT
) -> Chart:
    keys = (
        _box(_RIGHT + 14, _TOP + _LINE * row, 9, 9, colour)
        + _text(_RIGHT + 28, _TOP + _LINE * row + 9, _shortened(label))
        for row, (label, colour) in enumerate(legend)
    )
    height = max(height, _TOP + _LINE * len(legend))
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(title)}" '
        f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" font-family="sans-serif" font-size="11" '
        'fill="currentColor" style="display:block;max-width:100%;height:auto">'
        f'<text x="4" y="14" font-weight="bold">{escape(title)}</text>'
        f"{''.join(parts)}{''.join(keys)}</svg>"
    )
    return Chart(title, svg)


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def _rule(y: float) -> str:
    return f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="currentColor" opacity=".2"/>'
