"""Run a graph node by node, on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import collectives, graphs, nodes
from fxsurgery.ir.stored import fetched

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)


class Interpreter:
    """Evaluates graphs, nested ones included, and frees each value after its last use.

    With ``device``, the devices baked into the graph give way to it. Subclasses override
    ``call`` to change how a node is computed and ``observe`` to watch values.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = None if device is None else torch.device(device)

    def run(self, graph_module: GraphModule, inputs: Sequence[Any]) -> Any:
        graph = graph_module.graph
        given = dict(zip(graphs.placeholders(graph), inputs, strict=True))
        values: dict[Node, Any] = {}
        readers = {node: len(node.users) for node in graph.nodes}
        for node in graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: fetched(values[n]))
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                values[node] = given.pop(node)
            elif node.op == "get_attr":
                values[node] = self._attribute(node)
            else:
                values[node] = self.call(node, args, kwargs)
            del args, kwargs
            self.observe(node, values)
            for source in node.all_input_nodes:
                readers[source] -= 1
            for finished in (node, *node.all_input_nodes):
                if not readers[finished]:
                    del values[finished]
        raise AssertionError("a graph ends with its output")

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target: Any = node.target
        if nodes.is_metadata_check(node):
            return None
        if collectives.kind_of(node):
            return collectives.call(node, args, kwargs)
        if nodes.op_name(node) == "cond":
            # The operator itself would compile the branches and hide them from this class.
            return (args[1] if args[0] else args[2])(*args[3])
        if self.device is not None:
            target, args, kwargs = retargeted(target, args, kwargs, self.device)
        return target(*args, **kwargs)

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        """Called once ``values[node]`` exists, while the node's inputs are still there."""

    def _attribute(self, node: Node) -> Any:
        held = graphs.attribute(node)
        if isinstance(held, GraphModule):
            return lambda *operands: self.run(held, operands)
        return held.to(self.device) if isinstance(held, torch.Tensor) and self.device else held


def retargeted(
    target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device
) -> tuple[Any, Any, Any]:
    """A call as it must be made on ``device``, whichever device it was traced on."""

    def move(argument: Any) -> Any:
        return device if isinstance(argument, torch.device) else argument

    # Another device's kernels may lay results out differently, which a view cannot follow.
    target = aten.reshape.default if target in _VIEWS else target
    return target, tuple(map(move, args)), {key: move(value) for key, value in kwargs.items()}


def runnable(
    source: GraphModule, device: torch.device, *, unless_on: torch.device | None = None
) -> GraphModule:
    """A copy to call as generated Python: without metadata checks, and moved to ``device``."""
    graph_module = graphs.copy_graph_module(source)
    for _, nested in graphs.nested_graphs(graph_module):
        for node in list(nested.graph.nodes):
            if nodes.is_metadata_check(node):
                nested.graph.erase_node(node)
            elif device != unless_on:
                call = retargeted(node.target, node.args, node.kwargs, device)
                node.target, node.args, node.kwargs = call
        nested.recompile()
    return graph_module


def evaluate(outputs: Sequence[Node], lookup: Callable[[Node], Any]) -> tuple[Any, ...]:
    """The real values of nodes, computing only what they need. ``lookup`` feeds placeholders."""
    values: dict[Node, Any] = {}
    interpreter, needed = Interpreter(), graphs.ancestors(outputs)
    last_reader = {source: node for node in needed for source in node.all_input_nodes}
    with torch.no_grad():
        for node in needed:
            if node.op == "placeholder":
                values[node] = lookup(node)
            elif node.op == "get_attr":
                values[node] = interpreter._attribute(node)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = interpreter.call(node, args, kwargs)
                del args, kwargs
            for source in node.all_input_nodes:
                if last_reader[source] is node and source not in outputs:
                    del values[source]
    return tuple(values[node] for node in outputs)
