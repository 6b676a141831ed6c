"""Which part of a tensor each rank holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

# [ranks, count]: each rank's positions along an axis, ascending. One row stands for all ranks.
Indices = NDArray[numpy.int64]


class Placement(Mapping[int, Indices]):
    """The positions that each rank holds, by axis. Of the other axes it holds all.

    Shares are equally large, so that all ranks run one graph. They may overlap, as key heads do
    where there are fewer of those than ranks.
    """

    def __init__(self, axes: Mapping[int, Indices] = {}) -> None:
        self._axes = dict(sorted(axes.items()))

    @classmethod
    def even(cls, axis: int, size: int, ranks: int) -> Placement:
        return cls({axis: numpy.arange(size, dtype=numpy.int64).reshape(ranks, -1)})

    def __getitem__(self, axis: int) -> Indices:
        return self._axes[axis]

    def __iter__(self) -> Iterator[int]:
        return iter(self._axes)

    def __len__(self) -> int:
        return len(self._axes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placement) or self.keys() != other.keys():
            return False
        return all(numpy.array_equal(self[axis], other[axis]) for axis in self)

    def __hash__(self) -> int:
        return hash(tuple((axis, indices.tobytes()) for axis, indices in self.items()))

    def __repr__(self) -> str:
        """As DTensor spells it, and how many ranks hold each position where that is not one."""
        if not self:
            return "Replicate"
        copies = 1.0
        for indices in self.values() if len(self) == 1 else ():
            copies = indices.size / len(numpy.unique(indices))
        shared = f" ×{copies:.2g}" if copies > 1 else ""
        return f"Shard({', '.join(map(str, self))}){shared}"

    def shape(self, whole: Sequence[Any]) -> list[Any]:
        return [self[axis].shape[1] if axis in self else size for axis, size in enumerate(whole)]

    def covering(self, other: Placement) -> Placement:
        """The least that holds both."""
        axes = {}
        for axis in self.keys() & other.keys():
            ours, theirs = self[axis], other[axis]
            if numpy.array_equal(ours, theirs):
                axes[axis] = ours
                continue
            ranks = range(max(len(ours), len(theirs)))
            both = stacked([numpy.union1d(of_rank(ours, r), of_rank(theirs, r)) for r in ranks])
            axes.update({} if both is None else {axis: both})
        return Placement(axes)

    def differing(self) -> Placement:
        """Without the axes on which all ranks hold the same."""
        return Placement({a: each for a, each in self.items() if (each != each[0]).any()})

    def take(self, whole: Any, rank: int) -> torch.Tensor:
        """A rank's part of a tensor, or of a slice of a safetensors file. It may be a view."""
        part = whole
        for axis, indices in self.items():
            pieces = [part[(*[slice(None)] * axis, run)] for run in _runs(of_rank(indices, rank))]
            part = pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
        return part if self else whole[...]


REPLICATED = Placement()


@dataclass(frozen=True, eq=False)
class Sharding:
    """How the weights of a rank's program came from the model's.

    ``placements`` has each state-dict key that there was after the split. Weights that later steps
    compute from those are not in it. ``sources`` has the model's key for one that the split made
    up, and ``shapes`` the model's shapes. ``checksum`` tells models with other weights apart.
    """

    placements: Mapping[str, Placement]
    sources: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]
    checksum: str


def of_rank(indices: Indices, rank: int) -> Indices:
    own: Indices = indices[rank if len(indices) > 1 else 0]
    return own


def stacked(rows: Sequence[Any]) -> Indices | None:
    """None unless all ranks have equally many."""
    return numpy.stack(rows) if len(set(map(len, rows))) == 1 else None


def _runs(positions: Any) -> list[slice]:
    """The positions as stretches of neighbours."""
    pieces = numpy.split(positions, numpy.flatnonzero(numpy.diff(positions) != 1) + 1)
    return [slice(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]
