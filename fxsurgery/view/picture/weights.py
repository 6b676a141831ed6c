"""What a picture says of a program's weights: their keys, their ties, and which are state."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.program import Program


class Weights(dict[Node, str]):
    """The state-dict key of each placeholder that is a weight.

    ``ties`` has, for a tensor with several keys, all its placeholders. ``state`` are the weights
    that a run changes. ``writes`` has, by position, the key or input that an output overwrites.
    """

    def __init__(self, program: Program, graph_module: GraphModule) -> None:
        super().__init__()
        sharing: dict[Any, list[Node]] = defaultdict(list)
        for node in graphs.placeholders(graph_module.graph):
            if node.name in program.weights:
                self[node] = str(program.input_specs[node.name].target)
                sharing[_memory(program.weights[node.name])].append(node)
        self.ties = {node: tied for tied in sharing.values() if len(tied) > 1 for node in tied}
        self.state = {node for node in self if node.name in program.state}
        self._sharding = program.sharding
        self.writes: dict[int, str] = {}
        if graph_module is program.graph_module:
            for index, name in program.written.items():
                self.writes[index] = str(program.input_specs[name].target or name)

    def placement(self, weight: Node) -> str:
        """What a rank holds of it, in a split model. A later step's weights are each rank's own."""
        if self._sharding is None:
            return ""
        return str(self._sharding.placements.get(self[weight], "Local"))

    def keys_for(self, weight: Node, reader: Node) -> list[str]:
        """All the keys of a weight. Export has every reader use one, so its own comes first."""
        module = nodes.module_path(reader)
        keys = [self[each] for each in self.ties.get(weight, [weight])]
        return sorted(keys, key=lambda key: (key.rpartition(".")[0] != module, key != self[weight]))


def short_key(key: str) -> str:
    return ".".join(key.split(".")[-2:])


def _memory(weight: Any) -> Any:
    """A file keeps a tie as two tensors over one storage."""
    plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout == torch.strided
    if not plain or not weight.data_ptr():
        return id(weight)
    return weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
