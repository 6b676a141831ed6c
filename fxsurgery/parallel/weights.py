"""One rank's weights: its part of each, made once for all entries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxsurgery.errors import RewriteError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.ir.placement import REPLICATED, Placement, Sharding
from fxsurgery.parallel.likeness import checksum


class Store:
    """``placements`` are those that the plan found. A key that it never met is replicated."""

    def __init__(self, bundle: Bundle, placements: Mapping[str, Placement], rank: int) -> None:
        self._whole = by_key(bundle)
        self._rank, self._sources = rank, dict[str, str]()
        self._placements = {key: placements.get(key, REPLICATED) for key in self._whole}
        self._keys = {(key, placement): key for key, placement in self._placements.items()}
        self._taken = {
            *graphs.enclosing(self._whole),
            *(m for p in bundle.values() for m in p.modules),
        }
        self._values: dict[str, Any] = {}
        self._state = {str(p.input_specs[n].target) for p in bundle.values() for n in p.state}
        # Export has all readers of a tie use one of its keys. The others follow it.
        used = {id(self._whole[key]): each for key, each in placements.items()}
        self._spare = [key for key in self._whole if key not in placements]
        for key in self._spare:
            self._placements[key] = used.get(id(self._whole[key]), REPLICATED)
        self._parts: dict[Any, Any] = {}

    def placement(self, key: str) -> Placement:
        return self._placements[key]

    def key_for(self, key: str, placement: Placement) -> str:
        """The key of another part of a weight than its own, as a head needs of a tied embedding."""
        if (key, placement) not in self._keys:
            new = self._keys[key, placement] = self._unused(f"{key}_shard")
            self._placements[new], self._sources[new] = placement, key
        return self._keys[key, placement]

    def add(self, key: str, value: Tensor) -> str:
        """A weight that the split itself needs."""
        self._values[key := self._unused(key)] = value
        return key

    def __getitem__(self, key: str) -> Any:
        if key in self._values:
            return self._values[key]
        source = self._sources.get(key, key)
        whole, placement = self._whole[source], self._placements[key]
        if not placement:
            return whole
        if (id(whole), placement) not in self._parts:
            stays = not self._placements[source]
            self._parts[id(whole), placement] = _part(key, whole, placement, self._rank, stays)
        return self._parts[id(whole), placement]

    def _unused(self, key: str) -> str:
        self._taken.add(key := graphs.unused_name(key, self._taken))
        return key

    @property
    def sharding(self) -> Sharding:
        shapes = {key: tuple(w.shape) for key, w in self._whole.items() if isinstance(w, Tensor)}
        constants = (weight for key, weight in self._whole.items() if key not in self._state)
        return Sharding(self._placements, self._sources, shapes, checksum(constants, sampled=True))


def by_key(bundle: Bundle) -> dict[str, Any]:
    return {
        str(program.input_specs[name].target): weight
        for program in bundle.values()
        for name, weight in program.weights.items()
    }


def _part(key: str, whole: Tensor, placement: Placement, rank: int, stays: bool) -> Tensor:
    """A copy, so that the whole can be freed. If that ``stays`` anyway, a view if one will do."""
    if type(whole) not in (Tensor, nn.Parameter) or whole.layout != torch.strided:
        raise RewriteError(
            f"The weight {key} is a {type(whole).__name__}, which cannot be cut into parts. "
            "Apply tensor_parallel to the plain model, and quantise afterwards."
        )
    part = placement.take(whole.detach(), rank)
    if not (stays and part.is_contiguous()):
        order = nodes.dense_order(whole) or tuple(range(whole.dim()))
        part = torch.empty_permuted(part.shape, order, dtype=part.dtype, device=part.device).copy_(
            part
        )
    return nn.Parameter(part, requires_grad=False) if isinstance(whole, nn.Parameter) else part
