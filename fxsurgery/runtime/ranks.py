"""What a module does differently when it is one rank's share of a split model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import GraphModule

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import collectives, graphs, nodes
from fxsurgery.ir.bundle import Bundle
from fxsurgery.parallel import job, likeness

ALONE = "alone"  # In place of a group's name: the collectives give their shapes, and send nothing.


def group_for(bundle: Bundle, cuda_graph: bool) -> str | None:
    """The name of the group over which the module's collectives run, if it is ours to choose."""
    if collectives.is_alone():
        talks = any(any(map(collectives.kind_of, each.names)) for each in bundle.values())
        return ALONE if talks else None
    if bundle.share is None:
        return None
    group = job.join(bundle, bundle.share, "module()")
    if cuda_graph and not _has_nccl(group):
        raise SurgeryError(
            f"A CUDA graph cannot record the collectives of {dist.get_backend(group)}, which go "
            "through the host. Start the process group with NCCL, or leave cuda_graph off."
        )
    return str(group.group_name)


def bind(graph_module: GraphModule, group: str, device: torch.device) -> None:
    """Have a graph's collectives run over that group."""
    by_host = group != ALONE and device.type == "cuda" and not _has_nccl(group)
    for _, nested in graphs.nested_graphs(graph_module):
        # Backwards, since a wait goes by what it waits for.
        for node in filter(collectives.kind_of, reversed(nested.graph.nodes)):
            if group == ALONE and (other := collectives.stand_in(node)):
                node.target, node.args, node.kwargs = other[0], (node.args[0], *other[1]), {}
            elif collectives.share_of(node):
                named = {**nodes.arguments(node), "group_name": group}
                node.args, node.kwargs = nodes.as_call(nodes.operator_of(node), named)
                if by_host and collectives.kind_of(node) == "all_gather_into_tensor":
                    node.target = _gathered_on_the_host
        nested.recompile()


def _has_nccl(group: Any) -> bool:
    return "nccl" in str(dist.get_backend_config(collectives.group_named(group)))


def _gathered_on_the_host(part: Tensor, ranks: int, group: str) -> Any:
    """Gloo's functional all-gather reads GPU memory as the host's, which ends the process."""
    sent = collectives.operator("all_gather_into_tensor")(part.cpu(), ranks, group)
    return collectives.operator("wait_tensor")(sent).to(part.device)


def require_same_inputs(topic: str, given: Sequence[Any]) -> None:
    literals = [each for each in given if isinstance(each, int | float | str | None)]
    job.require_same(topic, "inputs", (likeness.checksum(given, sampled=False), repr(literals)))


def refuse_gradients(given: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in given):
        raise SurgeryError(
            "A split model is for inference: no rank would get the others' part of a gradient. "
            "Detach the input, or call the module under torch.no_grad()."
        )
