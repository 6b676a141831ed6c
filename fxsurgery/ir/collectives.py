"""Functional collectives in a graph. The private names of ``torch.distributed`` are here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Graph, Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import nodes

_NAMESPACE = "_c10d_functional"
_SHARE = re.compile(r"fxsurgery: rank (\d+) of (\d+)")
_ALONE: ContextVar[bool] = ContextVar("without_other_ranks", default=False)


class Share(NamedTuple):
    """Whose part of a split model a graph is.

    Its collectives carry this in place of a group's name. So the graph says it wherever it goes, a
    file included, and nothing reaches the other ranks before the runtime has checked that they fit.
    """

    rank: int
    ranks: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.ranks}"

    @property
    def group_name(self) -> str:
        return f"fxsurgery: {self}"


def operator(name: str) -> Any:
    import torch.distributed._functional_collectives  # It registers the fake kernels.

    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def kind_of(node: Node) -> str:
    """``all_reduce``, ``wait_tensor`` and so on for a functional collective; else empty."""
    is_functional = getattr(node.target, "namespace", "") == _NAMESPACE
    return nodes.op_name(node).partition(".")[2] if is_functional else ""


def group_name_of(node: Node) -> Any:
    return nodes.arguments(node).get("group_name") if kind_of(node) else None


def share_of(node: Node) -> Share | None:
    name = group_name_of(node)
    found = _SHARE.fullmatch(name) if isinstance(name, str) else None
    return Share(*map(int, found.groups())) if found else None


def share_in(graph: Graph) -> Share | None:
    return next(filter(None, map(share_of, graph.nodes)), None)


def group_named(name: Any) -> dist.ProcessGroup:
    from torch.distributed.distributed_c10d import _resolve_process_group

    return name if isinstance(name, dist.ProcessGroup) else _resolve_process_group(name)


def whole_job() -> dist.ProcessGroup:
    group: Any = dist.group.WORLD
    return group


@contextmanager
def alone() -> Iterator[None]:
    """Let one rank run without the others. Shapes and times are right then, and values are not."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def is_alone() -> bool:
    return _ALONE.get()


def call(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A functional collective in an interpreter."""
    if is_alone() and (other := stand_in(node)):
        return other[0](args[0], *other[1])
    if share := share_of(node):
        raise SurgeryError(
            f"This program is {share} of a split model, and cannot run without the others. Do "
            "this before tensor_parallel. After it, s.verify() runs all ranks in one process, and "
            "s.module() runs under torchrun."
        )
    return node.target(*args, **kwargs)  # type: ignore[operator]


def stand_in(node: Node) -> tuple[Any, tuple[Any, ...]] | None:
    """An operator that gives the collective's shape, and its arguments after the tensor."""
    kind, named, aten = kind_of(node), nodes.arguments(node), torch.ops.aten
    if kind == "wait_tensor" and stand_in(node.all_input_nodes[0]):
        return aten.alias.default, ()
    if kind in ("all_reduce", "broadcast"):
        return aten.clone.default, ()
    if kind == "all_gather_into_tensor":
        others = [1] * (nodes.value_of(node).dim() - 1)
        return aten.repeat.default, ([named["group_size"], *others],)
    if kind == "reduce_scatter_tensor":
        return _first_part, (named["group_size"],)
    return None


def _first_part(x: Tensor, parts: int) -> Tensor:
    return x.chunk(parts)[0].clone()
