"""The operator sets that a graph may be written in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxsurgery.ir import shims


@dataclass(frozen=True)
class Dialect:
    """What a traced function must go through before it may stand in a graph.

    ``decomposition`` says how lowering dissolves an operator. In a ``lowered`` dialect that has
    happened already, so it must happen to replacements too. ``convert`` runs last.
    """

    name: str
    lowered: bool = False
    decomposition: Callable[[Any], Callable[..., Any] | None] = shims.core_decomposition
    preserved: frozenset[Any] = frozenset()
    convert: Callable[[GraphModule], GraphModule] | None = None
    config: Any = None


ATEN = Dialect("aten")
