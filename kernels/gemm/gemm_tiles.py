"""The tiles of the Triton product, measured on an H200. Nothing is tuned at run time."""

from __future__ import annotations

from typing import NamedTuple

from ..launch import ceil_div

_HOPPER_SHARED_BYTES = (227 << 10) - 256  # less the barriers


class Tile(NamedTuple):
    """``columns`` counts both halves of a gated product; the epilogue takes ``piece`` at once."""

    rows: int
    columns: int
    term_bytes: int
    warps: int
    stages: int
    piece: int
    persistent: bool = False


# The first of these is taken that gives each multiprocessor so many tiles.
_BY_WAVES = (
    (1.8, Tile(128, 256, 128, 8, 4, 64, persistent=True)),
    (1.0, Tile(128, 128, 128, 4, 3, 64)),
    (0.9, Tile(64, 128, 128, 4, 4, 64)),
    (0.7, Tile(64, 64, 256, 4, 4, 64)),
    (0.0, Tile(64, 32, 256, 4, 6, 32)),
)
_TWO_SUMS = Tile(128, 128, 128, 8, 4, 64)  # FP8 without fast_accum keeps a second accumulator.
_PORTABLE = Tile(128, 128, 64, 4, 3, 64)
_PORTABLE_SMALL = Tile(64, 64, 128, 4, 3, 64)


def portable_tile(is_small: bool, itemsize: int) -> Tile:
    return _PORTABLE if itemsize == 2 and not is_small else _PORTABLE_SMALL


def hopper_tile(
    rows: int, columns: int, parts: int, processors: int, fast: bool, read: int, written: int
) -> Tile:
    """``read`` and ``written`` are the bytes that the epilogue stages for each element."""
    tile = next(
        tile
        for waves, tile in _BY_WAVES
        if ceil_div(rows, tile.rows) * ceil_div(parts * columns, tile.columns) >= waves * processors
    )
    if not fast and tile.rows == 128:
        tile = _TWO_SUMS
    elif tile.persistent and read:  # Each piece waits for its own load, so few pieces are best.
        tile = tile._replace(stages=3, piece=128)
    tile = tile._replace(piece=min(tile.piece, tile.columns // parts))

    def fits() -> bool:
        operands = tile.stages * (tile.rows + tile.columns) * tile.term_bytes
        return operands + tile.rows * tile.piece * (read + written) <= _HOPPER_SHARED_BYTES

    while not fits():
        if tile.piece > 32 or (tile.piece > 16 and tile.stages <= 3):
            tile = tile._replace(piece=tile.piece // 2)
        else:
            tile = tile._replace(stages=tile.stages - 1)
    return tile
