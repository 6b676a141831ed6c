"""What the plan asks about one entry's graph, whatever the split."""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.placement import REPLICATED
from fxsurgery.ir.program import Program
from fxsurgery.parallel.matmuls import read_layer
from fxsurgery.parallel.operators import local_call
from fxsurgery.rewrite.reader import GraphReader


class Dataflow:
    """``readers`` are the calls that read a node's values on their way to a result or an effect.

    ``writes`` has the key and the new value of each tensor of state. ``for_state`` are the nodes
    that serve nothing else, and so take whatever placement the state has.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.reader = GraphReader(program.graph_module, program.dialect, weights=program.constants)
        constants = set(filter(self.reader.is_constant, program.graph.nodes))
        output = program.graph.output_node()
        results: list[Node] = list(output.args[0])  # type: ignore[arg-type]
        written = {i: name for i, name in program.written.items() if name in program.weights}
        self.writes = [(self.key(program.nodes[name]), results[i]) for i, name in written.items()]
        returned = (each for index, each in enumerate(results) if index not in written)
        self.results = {each for each in returned if isinstance(each, Node)}

        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        self.effects = {n for n in calls if nodes.has_effect(n) and not nodes.is_metadata_check(n)}
        needed = set(graphs.ancestors([*self.results, *self.effects]))
        self.live = graphs.ancestors([*needed, *(value for _, value in self.writes)])
        self.for_state = set(self.live) - needed
        self.readers: dict[Node, set[Node]] = defaultdict(set)
        self.layers = {node: layer for node in self.live if (layer := read_layer(node, constants))}
        self.before_layers = set(graphs.ancestors(layer.x for layer in self.layers.values()))
        ends = {*self.results, *self.effects, *(value for _, value in self.writes)}
        for node in reversed(self.live):
            if node.op == "call_function" and (node in ends or self.readers[node]):
                for need in local_call(node, REPLICATED).needs:
                    if need.placement is not None:
                        self.readers[need.node].add(node)

    def key(self, placeholder: Node) -> str:
        return str(self.program.input_specs[placeholder.name].target)

    def is_weight(self, node: Node) -> bool:
        return node.op == "placeholder" and node.name in self.program.weights
