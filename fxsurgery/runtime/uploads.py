"""Copies from the CPU to the GPU, which a CUDA graph cannot record, are made once before it.

What a recordable program computes on the CPU follows from sizes and weights alone, and it is
recorded again when those change.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.canonical import family

# Arithmetic passes a number from the CPU to its kernel by value. These copy it first.
_COPYING = frozenset({"cast", "assign", "where", "index", "index_put"})
_KEPT: ContextVar[list[Tensor] | None] = ContextVar("uploads", default=None)


@torch.library.custom_op("fxsurgery_trace::upload", mutates_args=())
def _upload(x: Tensor, device: torch.device) -> Tensor:
    kept = _KEPT.get()
    if kept is None or x.is_cuda:
        return x.to(device, copy=True)
    # The recorded call takes them in the order in which the warm-up made them.
    kept.append(kept.pop(0) if torch.cuda.is_current_stream_capturing() else x.to(device))
    return kept[-1].clone()


_upload.register_fake(lambda x, device: torch.empty_like(x, device=device))
_upload.register_autograd(lambda _, gradient: (gradient.cpu(), None))


@contextmanager
def kept_in(tensors: list[Tensor]) -> Iterator[None]:
    """A warm-up call fills the list. A recorded call reads from it, and so do its replays."""
    token = _KEPT.set(tensors)
    try:
        yield
    finally:
        _KEPT.reset(token)


def with_uploads(source: GraphModule) -> GraphModule:
    """The graph with each such copy as a call of its own; ``source`` itself if it has none."""
    if not any(
        _copied(node) for _, each in graphs.nested_graphs(source) for node in each.graph.nodes
    ):
        return source
    graph_module = graphs.copy_graph_module(source)
    for _, nested in graphs.nested_graphs(graph_module):
        for node in list(nested.graph.nodes):
            for operand in _copied(node):
                given = operand, nodes.value_of(node).device
                with nested.graph.inserting_before(node):
                    upload = nested.graph.call_function(
                        torch.ops.fxsurgery_trace.upload.default, given
                    )
                upload.meta["val"] = nodes.value_of(operand)
                node.replace_input_with(operand, upload)
        nested.recompile()
    return graph_module


def _copied(node: Node) -> list[Node]:
    op = nodes.operator_of(node)
    if op is None or family(op) not in _COPYING or not nodes.value_of(node).is_cuda:
        return []
    return [n for n in node.all_input_nodes if nodes.is_tensor(n) and nodes.value_of(n).is_cpu]
