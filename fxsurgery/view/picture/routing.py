"""Redraw Graphviz's edges as curves that only ever go down.

Graphviz decides on which side of each box an edge passes. Its splines loop and wave where ranks
are close, so edges here run straight through a rank and bend only in the gap after it.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

Point = tuple[float, float]
Rectangle = tuple[float, float, float, float]

ARROW = 6.0
_CLEARANCE = 9.0
_INSET = 16.0


@dataclass(frozen=True)
class Route:
    """A cubic spline and the tip of its arrow."""

    points: list[Point]
    tip: Point


@dataclass
class _Rank:
    top: float = math.inf
    bottom: float = -math.inf
    taken: list[tuple[float, float]] = field(default_factory=list)


class Router:
    """Rectangles are ``(left, top, width, height)``; a box's includes the labels under it."""

    def __init__(self, boxes: Iterable[Rectangle], frames: Sequence[Rectangle]) -> None:
        self._ranks: list[_Rank] = []
        self._index: dict[Rectangle, int] = {}
        for box in sorted(boxes, key=lambda box: box[1] + box[3] / 2):
            left, top, width, height = box
            if not self._ranks or top > self._ranks[-1].bottom:
                across = [(x, x + wide) for x, y, wide, high in frames if y < top < y + high]
                self._ranks.append(_Rank(taken=across))
            rank, self._index[box] = self._ranks[-1], len(self._ranks) - 1
            rank.top, rank.bottom = min(rank.top, top), max(rank.bottom, top + height)
            rank.taken.append((left, left + width))

    def route(self, tail: Rectangle, head: Rectangle, theirs: Route) -> Route:
        first, last = self._index[tail], self._index[head]
        if last <= first:  # Folded groups can form a cycle.
            return theirs
        x, y = tail[0] + tail[2] / 2, tail[1] + tail[3]
        runs = [(x, y, self._ranks[first].bottom)]
        if last > first + 1:
            runs += _straight_runs(self._ranks[first + 1 : last], _sampled(theirs.points))
        # Edges meet the head on the side that they come from, so that they stay apart.
        centre, reach = head[0] + head[2] / 2, max(head[2] / 2 - _INSET, 0)
        away = runs[-1][0] - centre
        if abs(away) > 0.6 * reach:
            away = math.copysign(reach * (0.3 + 0.7 * math.tanh(abs(away) / (reach + 200))), away)
        x = centre + away
        runs.append((x, min(self._ranks[last].top, head[1] - ARROW), head[1] - ARROW))
        points = [runs[0][:2]]
        for (x0, top, bottom), (x1, next_top, _) in itertools.pairwise(runs):
            middle = (bottom + next_top) / 2
            points += [(x0, top), (x0, bottom), (x0, bottom), (x0, middle), (x1, middle)]
            points.append((x1, next_top))
        points += [(x, head[1] - ARROW)] * 3
        return Route(points, (x, head[1]))


def _straight_runs(
    ranks: Sequence[_Rank], path: Sequence[Point]
) -> Iterator[tuple[float, float, float]]:
    """``(x, top, bottom)`` of as few upright lines as pass the ranks where ``path`` does."""
    low, high, top, bottom, passed = -math.inf, math.inf, 0.0, 0.0, list[float]()
    position = 0
    for rank in ranks:
        while position < len(path) - 1 and path[position][1] < (rank.top + rank.bottom) / 2:
            position += 1
        x = path[position][0]
        sides = [side for span in rank.taken for side in span]
        left = max((side + _CLEARANCE for side in sides if side <= x), default=-math.inf)
        right = min((side - _CLEARANCE for side in sides if side > x), default=math.inf)
        left, right = (left, right) if left <= right else ((left + right) / 2,) * 2
        if passed and max(low, left) > min(high, right):
            yield min(max(statistics.fmean(passed), low), high), top, bottom
            low, high, passed = -math.inf, math.inf, []
        low, high = max(low, left), min(high, right)
        top, bottom = top if passed else rank.top, rank.bottom
        passed.append(x)
    if passed:
        yield min(max(statistics.fmean(passed), low), high), top, bottom


def _sampled(spline: Sequence[Point]) -> list[Point]:
    """Points along a cubic spline, a few points of height apart."""
    path = []
    for start in range(0, len(spline) - 3, 3):
        controls = spline[start : start + 4]
        count = int(abs(controls[3][1] - controls[0][1]) / 4) + 2
        for t in (step / count for step in range(count + 1)):
            weights = ((1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t**3)
            x, y = (
                math.fsum(map(float.__mul__, weights, axis)) for axis in zip(*controls, strict=True)
            )
            path.append((x, y))
    return path
