"""Tile sizes for attention. They depend on no sequence length, so a new one tunes nothing."""

from __future__ import annotations

from typing import Literal, NamedTuple

Work = Literal["unmasked", "surveyed", "masked", "decode"]


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    masked_stages: int


# By padded head size. Measured on an H200.
_HOPPER: dict[Work, dict[int, Tiles]] = {
    "unmasked": {
        64: Tiles(64, 128, 4, 2, 2),
        128: Tiles(64, 64, 4, 3, 2),
        256: Tiles(128, 64, 8, 2, 2),
    },
    "surveyed": {
        64: Tiles(64, 64, 4, 2, 2),
        128: Tiles(64, 64, 4, 3, 2),
        256: Tiles(128, 64, 8, 2, 2),
    },
    "masked": {
        64: Tiles(64, 64, 4, 2, 2),
        128: Tiles(64, 64, 4, 2, 2),
        256: Tiles(128, 64, 8, 2, 2),
    },
    "decode": {
        64: Tiles(16, 128, 4, 3, 3),
        128: Tiles(16, 64, 4, 3, 3),
        256: Tiles(16, 32, 4, 3, 3),
    },
}
_HOPPER_FLOAT32 = {
    64: Tiles(64, 64, 4, 2, 2),
    128: Tiles(64, 32, 4, 2, 2),
    256: Tiles(64, 32, 4, 2, 1),
}

# Not measured: chosen to fit the 99 KiB of shared memory that the smallest GPUs have.
_PORTABLE = {64: Tiles(64, 64, 4, 3, 2), 128: Tiles(64, 32, 4, 3, 2), 256: Tiles(32, 32, 4, 2, 1)}
_PORTABLE_FLOAT32 = {
    64: Tiles(32, 32, 4, 2, 2),
    128: Tiles(32, 32, 4, 2, 1),
    256: Tiles(16, 16, 4, 2, 1),
}


def choose_tiles(work: Work, padded_size: int, itemsize: int, hopper: bool) -> Tiles:
    size = max(padded_size, 64)
    if hopper and itemsize == 2:
        return _HOPPER[work][size]
    table = _PORTABLE if itemsize == 2 else _HOPPER_FLOAT32 if hopper else _PORTABLE_FLOAT32
    return table[size]._replace(rows=16) if work == "decode" else table[size]
