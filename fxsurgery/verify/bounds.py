"""Check indices on the host before a GPU meets them: a device-side assert ends the process."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.shims import OpOverload, TorchDispatchMode
from fxsurgery.runtime.running import Runner

INDEXING = re.compile("index|gather|scatter|embedding|take|put|one_hot|nll_loss|cross_entropy")
_ASSERTING = re.compile(f"{INDEXING.pattern}|_assert_async|repeat_interleave|unpool|multinomial")
_INDEX_DTYPES = (torch.int32, torch.int64)
_ALONG_AN_AXIS = {"index_select", "gather", "index_add", "index_copy", "index_fill", "index_reduce"}
_ALONG_AN_AXIS |= {"scatter", "scatter_add", "scatter_reduce"}
_BY_AXIS = {"index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl"}
_TAKE_NO_INDEX = {"slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"}


class Unsafe(Exception):
    """The call was not made, as its values could have ended the process."""


@functools.cache
def may_assert(op: Any) -> bool:
    name = nodes.operator_name(op)
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return is_aten and bool(_ASSERTING.search(name)) and name not in _TAKE_NO_INDEX


def indices_of(op: Any, args: Any, kwargs: Any) -> list[tuple[Tensor, int, int]] | None:
    """Each index operand with the range that it must keep to; None if we do not know the call."""
    name, named = nodes.operator_name(op).removesuffix("_"), nodes.by_schema(op, args, kwargs)
    if name == "embedding":
        return [(named["indices"], 0, len(named["weight"]))]
    if name in _ALONG_AN_AXIS:
        size = named["self"].shape[named["dim"]] if named["self"].dim() else 1
        return [(named["index"], -size if name == "index_fill" else 0, size)]
    if name in _BY_AXIS:
        return list(_by_axis(named["self"].shape, named["indices"]))
    return None


def _by_axis(
    shape: Sequence[int], indices: Sequence[Tensor | None]
) -> Iterator[tuple[Tensor, int, int]]:
    axis = 0
    for index in indices:
        if index is not None and index.dtype in _INDEX_DTYPES:
            yield index, -shape[axis], shape[axis]
        axis += 1 if index is None or index.dtype in _INDEX_DTYPES else index.dim()


def check(op: Any, args: Any, kwargs: Any) -> None:
    """Raise ``Unsafe`` where the operator would assert."""
    indices = indices_of(op, args, kwargs)
    if indices is None:
        copies = torch.fx.node.map_aggregate(
            (args, kwargs), lambda x: x.to("cpu", copy=True) if isinstance(x, Tensor) else x
        )
        try:
            op(*copies[0], **copies[1])
        except NotImplementedError:
            return  # Only the GPU has this call, so there is nothing to learn here.
        except (RuntimeError, IndexError) as error:
            raise Unsafe(str(error)) from error
    for index, start, end in indices or ():
        if index.numel():
            for value in torch.stack(index.aminmax()).tolist():
                if not start <= value < end:
                    raise Unsafe(f"index {value} is out of range for a size of {end}")


class Guarded(Runner):
    """A runner that raises where a GPU would assert. The CPU does so by itself.

    For inputs that are made up, ``rehearsal`` first runs each custom op that takes indices.
    """

    def __init__(self, device: torch.device, rehearsal: Guarded | None = None) -> None:
        super().__init__(device)
        self.checks, self._rehearsal = device.type == "cuda", rehearsal

    def compute(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        op = nodes.operator_of(node)
        if self.checks and may_assert(op):
            with _Before(self.check):
                return super().compute(node, args, kwargs)
        if self.checks and self._rehearsal and hides_indexing(node):
            if custom_op_of(node) is None:
                raise Unsafe("it has no reference that would show which integers it takes")
            self._rehearsal.compute(node, args, kwargs)
        return super().compute(node, args, kwargs)

    def check(self, op: Any, args: Any, kwargs: Any) -> None:
        check(op, args, kwargs)


def hides_indexing(node: Node) -> bool:
    """Whether the node calls a custom op with integers that may be indices."""
    if not isinstance(nodes.operator_of(node), OpOverload) or nodes.is_aten(node):
        return False
    dtypes = (getattr(nodes.value_of(source), "dtype", None) for source in node.all_input_nodes)
    return any(dtype in _INDEX_DTYPES for dtype in dtypes)


class _Before(TorchDispatchMode):
    """Sees the operators that a composite one is made of."""

    def __init__(self, check: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if may_assert(op):
            self._check(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
