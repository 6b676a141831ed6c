"""A rank's call, in terms of the parts of values that it needs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from fxsurgery.ir.placement import Placement


class Obstacle(Exception):
    """The operator cannot compute that part alone."""


class Indivisible(Obstacle):
    """It could for another number of ranks."""


@dataclass(frozen=True)
class Need:
    """Part of a value. Without a placement, only its dtype, device or dynamic sizes are read."""

    node: Node
    placement: Placement | None


class Call(NamedTuple):
    """A rank's call, with a ``Need`` for each node. Without a target, it gives its one argument."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def needs(self) -> list[Need]:
        leaves: list[Any] = []
        fx.node.map_aggregate((self.args, self.kwargs), leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, Need)]
