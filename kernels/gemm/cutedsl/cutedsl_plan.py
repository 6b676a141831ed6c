"""What a CuTeDSL product is compiled for, and how it divides its work and its shared memory."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...launch import ceil_div

ROWS, TERMS = 128, 64  # of a tile, and of one stage of its product
SUBTILE_ROWS, SUBTILE_COLUMNS = 16, 32  # what a warp takes through the epilogue at a time
SUBTILE_BYTES = SUBTILE_ROWS * SUBTILE_COLUMNS * 2
CONSUMERS, WARPS, THREADS = 2, 4, 128  # warpgroups that multiply; warps and threads in each
CLUSTER = 2  # blocks
BAND = 8  # clusters' tiles along M that are finished across N before the next
SHALLOW = 1024  # up to this K, a tile's product is over too soon to hide the loop over subtiles
SHARED_BYTES = 227 << 10
# By a tile's columns: the time for each of them, as measured on an H100.
TIME_OF_A_COLUMN = {192: 1.0, 160: 1.045, 128: 1.18}
HALVES = (torch.bfloat16, torch.float16)


class Signature(NamedTuple):
    """All that the compiled code depends on, besides the epilogue."""

    dtype: torch.dtype
    gated: bool
    kinds: tuple[str, ...]
    input_dtypes: tuple[torch.dtype, ...]
    output_dtypes: tuple[torch.dtype, ...]
    columns: int = 192  # of a tile, if there is room
    shallow: bool = False  # whether K is at most SHALLOW

    @property
    def vectors(self) -> list[int]:
        """The inputs that are scalars, rows or columns."""
        return [index for index, kind in enumerate(self.kinds) if kind != "tile"]

    @property
    def tma_inputs(self) -> list[int]:
        pairs = enumerate(zip(self.kinds, self.input_dtypes, strict=True))
        return [index for index, (kind, dtype) in pairs if kind == "tile" and dtype in HALVES]

    @property
    def tma_outputs(self) -> list[int]:
        return [index for index, dtype in enumerate(self.output_dtypes) if dtype in HALVES]


class Offsets(NamedTuple):
    """Where each part of shared memory starts, in bytes. The most aligned come first."""

    x: int
    weight: int
    loads: int
    stores: int
    vectors: int
    full: int
    empty: int
    loaded: int
    end: int


@dataclass(frozen=True)
class Plan:
    signature: Signature
    columns: int  # of the accumulator; a gated product's two halves share them
    stages: int
    load_slots: int  # subtiles of each tile input that a warp holds
    store_slots: int
    unrolled: int  # subtiles that go before the loop; the first frees the registers that it needs

    @property
    def halves(self) -> int:
        return 2 if self.signature.gated else 1

    @property
    def width(self) -> int:
        """The columns of an output's tile."""
        return self.columns // self.halves

    @property
    def subtiles(self) -> int:
        """How many subtiles of a tile one warp has."""
        return ROWS * self.width // (WARPS * SUBTILE_ROWS * SUBTILE_COLUMNS)

    @property
    def vector_length(self) -> int:
        return max(ROWS, self.width)

    @property
    def offsets(self) -> Offsets:
        warps, signature = CONSUMERS * WARPS, self.signature
        sizes = (
            self.stages * ROWS * TERMS * 2,
            self.stages * self.columns * TERMS * 2,
            warps * self.load_slots * len(signature.tma_inputs) * SUBTILE_BYTES,
            warps * self.store_slots * len(signature.tma_outputs) * SUBTILE_BYTES,
            CONSUMERS * len(signature.vectors) * self.vector_length * 4,
            self.stages * 8,
            self.stages * 8,
            warps * self.load_slots * 8,
        )
        return Offsets(*itertools.accumulate(sizes, initial=0))


def fastest_columns(m: int, n: int, may_be_160: bool, multiprocessors: int) -> tuple[float, int]:
    """The least time, as a block's columns in turn, and the columns of a tile that give it."""
    most = multiprocessors // CLUSTER
    return min(
        (min(_waves(m, n, columns, most)) * columns * time, columns)
        for columns, time in TIME_OF_A_COLUMN.items()
        if may_be_160 or columns != 160
    )


def choose_plan(signature: Signature, small_epilogue: bool = False) -> Plan:
    """The fastest plan that fits in shared memory. The last fits any epilogue."""
    deep = [] if signature.shallow else [(5, 2, 1)]
    slots = [(5, 2, 2), *deep, (4, 6, 2), (4, 3, 2), (4, 2, 1)] * (signature.columns > 128)
    choices = [(signature.columns, *each) for each in slots]
    choices += [(128, 5, 4, 2), (128, 4, 2, 1), (128, 3, 1, 1)]
    plans = (Plan(signature, *choice, unrolled=1) for choice in choices)
    plan = next(plan for plan in plans if plan.offsets.end <= SHARED_BYTES)
    # Unrolling takes seconds to compile, and far longer for a large epilogue or many matrices.
    matrices = signature.kinds.count("tile") + len(signature.output_dtypes)
    by_tma = len(signature.tma_inputs) + len(signature.tma_outputs)
    if signature.shallow and small_epilogue and matrices == by_tma <= 3:
        return replace(plan, unrolled=plan.subtiles)
    return plan


def choose_grid(plan: Plan, m: int, n: int, multiprocessors: int) -> tuple[int, int]:
    """How many clusters to launch, and how many of each one's blocks lie along M."""
    most = multiprocessors // CLUSTER
    stacked, abreast = _waves(m, n, plan.width, most)
    along_m = 1 if abreast < stacked else CLUSTER
    return min(_cluster_tiles(m, n, plan.width, along_m), most), along_m


def _cluster_tiles(m: int, n: int, width: int, along_m: int) -> int:
    return int(ceil_div(m, ROWS * along_m) * ceil_div(n, width * CLUSTER // along_m))


def _waves(m: int, n: int, width: int, clusters: int) -> tuple[float, float]:
    """With blocks stacked, and abreast. Those share only x, and run about 6% slower."""
    stacked, abreast = (_cluster_tiles(m, n, width, along_m) for along_m in (CLUSTER, 1))
    return ceil_div(stacked, clusters), 1.06 * ceil_div(abreast, clusters)
