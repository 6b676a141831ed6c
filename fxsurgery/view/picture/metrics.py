"""The sizes of things in a picture, in points. Layout and painting agree through these."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

from fxsurgery.view.picture.scene import Box, Frame

PADDING = 10
TITLE_ROW = 26
LINE = 13
PORT_ROW = 18
BUTTON = 22
HEADER = 20
STATE_MARK = 13
_LONGEST, _HEAD = 44, 10


def clipped(text: str) -> str:
    """One printable line of bounded length. Paths differ at their ends, so most of that stays."""
    text = printable(text)
    return text if len(text) <= _LONGEST else f"{text[:_HEAD]}…{text[_HEAD + 1 - _LONGEST :]}"


def printable(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def title_width(text: str) -> float:
    """An upper estimate for bold Helvetica at 12 points."""

    def width(c: str) -> float:
        if _is_wide(c) or c in "mwMW…@%":
            return 12 if _is_wide(c) or c in "…@W" else 10.8
        return 4.1 if c in "fijlt.,:;'·-()[]/ I" else 8.9 if c.isupper() else 7.1

    return sum(map(width, clipped(text)))


def small_width(text: str) -> float:
    """For a monospaced face at 10 points."""
    return sum(10 if _is_wide(c) else 6.05 for c in clipped(text))


def port_width(label: str) -> float:
    return small_width(label) + 10


def count_width(box: Box) -> float:
    return title_width(f"×{len(box.items)}") + 12 if box.shape == "stack" else 0


def box_size(box: Box) -> tuple[float, float]:
    closed = box.shape in ("group", "stack")
    title = title_width(box.title) + (BUTTON if closed else 0) + count_width(box) * 1.15
    rows = [title, *map(small_width, box.lines), _ports_width(box.takes), _ports_width(box.gives)]
    rows += [small_width(line) + STATE_MARK for line in box.state]
    rows += [small_width(result) - 2 * PADDING for result in box.results]
    height = TITLE_ROW + LINE * len(box.rows) + (3 if box.rows else 0) + (9 if closed else 0)
    height += PORT_ROW * (bool(box.takes) + bool(box.gives))
    return max(*rows, 24) + 2 * PADDING + (4 if box.shape == "op" else 0), height


def results_height(box: Box) -> float:
    """The strip under a box in which its links are labelled."""
    return (LINE * len(box.results) + 5 if box.results else 0) + (6 if box.shape == "stack" else 0)


def header_width(frame: Frame) -> float:
    return BUTTON + title_width(frame.group.title) + 8 + small_width(frame.group.caption)


def _ports_width(labels: Iterable[str]) -> float:
    return sum(port_width(label) + 4 for label in labels) - 4


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"
