"""The errors that verification found, as charts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from torch.fx import Node

from fxsurgery.display.charts import (
    ALARM,
    BOTTOM,
    COLOURS,
    GREY,
    LEFT,
    RIGHT,
    TOP,
    Chart,
    box,
    chart,
    label_at,
    log_axis,
    rule,
)
from fxsurgery.rewrite.step import Step
from fxsurgery.verify.compare import BINS, DECADES
from fxsurgery.verify.verdict import Verdict


def error_against_depth(steps: Sequence[Step], verdicts: Sequence[Verdict]) -> Chart:
    """A dot for the new side of each site, a dash for the old, and a ring where it failed."""
    shown = [v for v in verdicts if v.site and (v.error is not None or v.status == "failed")]
    height, parts = log_axis([e for v in shown for e in (v.error, v.baseline)])
    legend = []
    for order, index in enumerate(dict.fromkeys(verdict.step for verdict in shown)):
        colour = COLOURS[order % len(COLOURS)]
        legend.append((f"{index} {steps[index].name}", colour))
        depth: dict[Node, float] = {}
        for part in steps[index].parts:
            calls = [node for node in part.before.names if node.op != "placeholder"]
            depth |= {node: position / len(calls) for position, node in enumerate(calls)}
        for verdict in shown:
            if verdict.step != index or verdict.site is None:
                continue
            x = LEFT + 8 + depth.get(verdict.site.root, 0.0) * (RIGHT - LEFT - 16)
            y = height(math.inf if verdict.error is None else verdict.error)
            if verdict.baseline is not None:
                parts.append(box(x - 4, height(verdict.baseline) - 1, 8, 2, GREY))
            if verdict.status == "failed":
                ring = f'r="7" fill="none" stroke="{ALARM}" stroke-width="2"'
                parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" {ring}/>')
            tip = f"<title>{escape(repr(verdict))}</title>"
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}">{tip}</circle>')
    legend.append(("before the step", GREY))
    if any(verdict.status == "failed" for verdict in shown):
        legend.append(("failed", ALARM))
    return chart("Relative error against float64, by depth", parts, legend)


def error_histogram(site: str, old: Sequence[int], new: Sequence[int]) -> Chart:
    """The first bin holds the values without error, and is drawn next to the first one in use."""
    used = [index for index in range(1, BINS) if old[index] or new[index]] or [1]
    per_decade = BINS // (DECADES[1] - DECADES[0])
    first = max(1, used[0] // per_decade * per_decade)
    bins = [0, *range(first, min(BINS, used[-1] + per_decade))]
    width = (RIGHT - LEFT) / (len(bins) + 1)
    tallest, total = max(*old, *new, 1), max(sum(new), 1)
    parts = [
        rule(TOP),
        rule(BOTTOM),
        label_at(LEFT - 6, TOP + 4, f"{tallest / total:.0%}", "end"),
    ]
    every = per_decade * math.ceil(len(bins) / 30)
    for slot, index in enumerate(bins):
        x = LEFT + (slot + (slot > 0)) * width
        for offset, counts, colour in ((0.05, old, GREY), (0.5, new, COLOURS[0])):
            tall = counts[index] / tallest * (BOTTOM - TOP)
            parts.append(box(x + offset * width, BOTTOM - tall, 0.45 * width, tall, colour))
        if not index or (slot > 1 and index % every == 0):
            label = f"1e{DECADES[0] + index // per_decade}" if index else "0"
            parts.append(label_at(x + (not index) * width / 2, BOTTOM + 16, label, "middle"))
    parts.append(label_at(RIGHT, BOTTOM + 32, "error against float64 / RMS of the result", "end"))
    return chart(f"Errors of {site}", parts, [("before the step", GREY), ("after", COLOURS[0])])
