"""The dataflow that a reader cares for: weights inside their ops, and no noise."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.canonical import family, identity_input

_MAY_DO_NOTHING = frozenset({"cast", "copy", "reshape", "expand", "slice", "permute", "dropout"})


class Source(NamedTuple):
    """``value`` is read; ``producer`` is the visible node that it comes out of."""

    value: Node
    producer: Node


class Flow:
    """The visible nodes of a graph and of those nested in it, and what each reads.

    ``weights`` maps the placeholders that are weights to their state-dict keys. With ``noise``,
    asserts, no-ops and ``getitem`` are visible too.
    """

    def __init__(
        self, graph_module: GraphModule, weights: Mapping[Node, str], noise: bool = False
    ) -> None:
        self.weights, self._noise = weights, noise
        self.names: dict[Node, str] = {}
        self.sources: dict[Node, list[Source]] = {}
        self.held: dict[Node, list[Node]] = {}
        self.callers: dict[fx.Graph, Node] = {}
        self._stands_for: dict[Node, list[Source]] = {}
        self._types: dict[Node, str] = {}
        self._described: dict[Any, str] = {}
        self._read(graph_module, "", {})

    def type_of(self, node: Node) -> str:
        """``nodes.describe`` of the node's value, worked out once for each static shape."""
        if node not in self._types:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor) and all(type(n) is int for n in value.shape):
                key = (value.dtype, value.shape)
                if key not in self._described:
                    self._described[key] = nodes.describe(value)
                self._types[node] = self._described[key]
            else:
                self._types[node] = "" if value is None else nodes.describe(value)
        return self._types[node]

    def shown_as(self, node: Node) -> Node | None:
        """The visible node that a node is drawn as, or within."""
        if node in self.sources:
            return node
        if node in self.weights:
            return next((reader for reader, held in self.held.items() if node in held), None)
        near = [source.producer for source in self._stands_for.get(node, ())]
        return next((producer for producer in near if producer in self.sources), None)

    def _read(self, graph_module: GraphModule, path: str, operands: Mapping[Node, Node]) -> None:
        graph = graph_module.graph
        checks = set() if self._noise else _checks(graph)
        for node in graph.nodes:
            self.names[node] = f"{path}/{node.name}" if path else node.name
            if node in operands:
                self._stands_for[node] = self._resolved(operands[node])
            elif node in checks or (node.op == "output" and path):
                self._stands_for[node] = self._inputs(node)
            elif node in self.weights or _nested(node) is not None:
                continue
            elif not self._noise and node.target is operator.getitem:
                self._stands_for[node] = [Source(node, s.producer) for s in self._inputs(node)[:1]]
            elif not self._noise and (same := _unchanged_input(node)) is not None:
                self._stands_for[node] = self._resolved(same)
            else:
                self._show(node, path)

    def _show(self, node: Node, path: str) -> None:
        inputs = node.all_input_nodes
        for reference in inputs:
            if (nested := _nested(reference)) is not None and nested.graph not in self.callers:
                # Every higher-order operator passes its last operands on to its graphs.
                given = [each for each in nodes.operands(node.args, {}) if _nested(each) is None]
                taken = graphs.placeholders(nested.graph)
                operands = dict(zip(reversed(taken), reversed(given), strict=False))
                self.callers[nested.graph] = node
                self._read(nested, f"{path}.{reference.target}".lstrip("."), operands)
                self._stands_for[reference] = self._stands_for[nested.graph.output_node()]
                inputs = [each for each in inputs if each not in operands.values()]
        read = list(dict.fromkeys(source for each in inputs for source in self._resolved(each)))
        self.sources[node] = [source for source in read if source.producer not in self.weights]
        if len(self.sources[node]) < len(read):
            self.held[node] = [s.producer for s in read if s.producer in self.weights]

    def _inputs(self, node: Node) -> list[Source]:
        return [source for each in node.all_input_nodes for source in self._resolved(each)]

    def _resolved(self, node: Node) -> list[Source]:
        return self._stands_for[node] if node in self._stands_for else [Source(node, node)]


def _nested(node: Node) -> GraphModule | None:
    held = graphs.attribute(node) if node.op == "get_attr" else None
    return held if isinstance(held, GraphModule) else None


def _unchanged_input(node: Node) -> Node | None:
    if node.op != "call_function":
        return None
    name = family(node.target)
    if name in ("detach", "detach_"):
        return node.all_input_nodes[0]
    return identity_input(node) if name in _MAY_DO_NOTHING else None


def _checks(graph: fx.Graph) -> set[Node]:
    """Assertions, and the conditions that only they read."""
    found = set()
    for node in reversed(graph.nodes):
        if node.op != "call_function":
            continue
        asserts = nodes.operator_name(node.target).startswith(("_assert", "sym_constrain_range"))
        if asserts or (node.users and all(user in found for user in node.users) and _scalar(node)):
            found.add(node)
    return found


def _scalar(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)
