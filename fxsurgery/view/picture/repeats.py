"""Find the stretches of a sequence that say the same thing several times over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_PERIODS_TRIED = 24
_DEPTH = 8


class Repeat(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times


def find_repeats(tokens: Sequence[int], worth: Callable[[Repeat], bool]) -> list[Repeat]:
    """Disjoint repeats, in order. Those that save the most tokens are taken first."""

    def between(start: int, stop: int, depth: int) -> list[Repeat]:
        part = np.array(tokens[start:stop])
        found = (_longest(part, period, start) for period in _likely_periods(tokens[start:stop]))
        best = max(
            (repeat for repeat in found if repeat.times > 1 and worth(repeat)),
            key=lambda repeat: ((repeat.times - 1) * repeat.period, -repeat.period),
            default=None,
        )
        if best is None or depth == _DEPTH:
            return []
        return [*between(start, best.start, depth + 1), best, *between(best.stop, stop, depth + 1)]

    return between(0, len(tokens), 0)


def _likely_periods(tokens: Sequence[int]) -> list[int]:
    """The commonest distances between a token, or a phrase, and its next occurrence."""
    distances: Counter[int] = Counter()
    for length in (1, 8):
        last: dict[tuple[int, ...], int] = {}
        for index in range(len(tokens) - length + 1):
            phrase = tuple(tokens[index : index + length])
            if phrase in last:
                distances[index - last[phrase]] += 1
            last[phrase] = index
    return [distance for distance, _ in distances.most_common(_PERIODS_TRIED)]


def _longest(tokens: np.ndarray, period: int, offset: int) -> Repeat:
    same = np.concatenate(([False], tokens[:-period] == tokens[period:], [False]))
    starts, stops = np.flatnonzero(np.diff(same)).reshape(-1, 2).T
    run = int(np.argmax(stops - starts))
    return Repeat(offset + int(starts[run]), period, int(stops[run] - starts[run]) // period + 1)
