"""Whether two ranks have the same program, and weights and inputs from the same source."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxsurgery.ir import collectives, graphs, nodes
from fxsurgery.ir.program import Program

_SAMPLED = 64

Line = tuple[str, str]  # A node's name, and what it does in terms that all ranks share.


def by_dataflow(program: Program) -> list[fx.Node]:
    """The nodes that matter, in an order that only the dataflow and the collectives decide.

    Processes trace independent work in different orders where the model's code loops over a set.
    """
    roots = [*filter(nodes.is_collective, program.names), program.graph.output_node()]
    pending, ordered = roots[::-1], dict.fromkeys(graphs.placeholders(program.graph))
    while pending:
        sources = [each for each in pending[-1].all_input_nodes if each not in ordered]
        if sources:
            pending += sources[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def listing(program: Program, order: Sequence[fx.Node] = ()) -> list[Line]:
    places = {node: f"%{index}" for index, node in enumerate(order or program.names)}

    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return places[argument]
        return argument.type if isinstance(argument, torch.device) else argument

    lines = []
    for node in places:
        named = {
            **nodes.arguments(node),
            **({"group_name": ""} if collectives.kind_of(node) else {}),
        }
        given = fx.node.map_aggregate(list(named.values()), plain)
        result = "" if node.op == "output" else nodes.describe(nodes.value_of(node))
        result = "" if node.op == "get_attr" else result
        lines.append((node.name, f"{nodes.op_name(node)}({str(given)[1:-1]}) {result}"))
    return lines


def first_difference(ours: Sequence[Line], theirs: Sequence[Line]) -> tuple[str, str] | None:
    """What each side has where they part."""
    for pair in itertools.zip_longest(ours, theirs, fillvalue=("nothing", "")):
        if pair[0][1] != pair[1][1]:
            one, other = (f"{name} = {text:.120}".removesuffix(" = ") for name, text in pair)
            return one, other
    return None


def checksum(tensors: Iterable[Any], *, sampled: bool) -> str:
    """A few values of each are enough to tell another seed or checkpoint."""
    digest = hashlib.sha256()
    for tensor in tensors:
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or not tensor.numel():
            continue
        values = torch.atleast_1d(tensor.detach())
        if sampled:
            places = torch.linspace(0, values.numel() - 1, _SAMPLED, dtype=torch.float64).long()
            values = values[torch.unravel_index(places, values.shape)]
        flat = values.resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
        digest.update(str(tensor.shape).encode() + flat.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
