"""Tile sizes for attention. They depend on no sequence length, so a new one tunes nothing."""

from __future__ import annotations

from typing import Literal, NamedTuple

Work = Literal["full", "causal", "surveyed", "masked", "decode"]


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    masked_stages: int
    registers: int | None = None


_HOPPER: dict[tuple[Work, int], Tiles] = {
    (work, size): Tiles(16, 64, 4, 3, 3)
    if work == "decode"
    else Tiles(128, 64, 8, 2 if size == 256 else 3, 2)
    for work in ("full", "causal", "surveyed", "masked", "decode")
    for size in (64, 128, 256)
}
_FLOAT32 = {64: Tiles(32, 32, 4, 2, 2), 128: Tiles(32, 32, 4, 2, 1), 256: Tiles(16, 16, 4, 2, 1)}
_PORTABLE = {64: Tiles(64, 64, 4, 3, 2), 128: Tiles(64, 32, 4, 3, 2), 256: Tiles(32, 32, 4, 2, 1)}


def choose_tiles(work: Work, padded_size: int, itemsize: int, hopper: bool) -> Tiles:
    size = max(padded_size, 64)
    if hopper and itemsize == 2:
        return _HOPPER[work, size]
    tiles = (_PORTABLE if itemsize == 2 else _FLOAT32)[size]
    return tiles._replace(rows=16) if work == "decode" else tiles
