"""The dataflow that a reader cares for: weights inside their ops, and no noise."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import collectives, graphs, nodes
from fxsurgery.ir.canonical import family, identity_input
from fxsurgery.ir.shims import SYMBOLIC
from fxsurgery.view.picture.weights import Weights

_MAY_DO_NOTHING = frozenset({"cast", "copy", "reshape", "expand", "slice", "permute", "dropout"})


class Source(NamedTuple):
    """``value`` is read; ``producer`` is the visible node that it comes out of."""

    value: Node
    producer: Node


class Flow:
    """The visible nodes of a graph and of those nested in it, and what each reads.

    With ``noise``, asserts, no-ops, ``getitem`` and arithmetic on sizes are visible too.
    ``writes`` has the keys of the state, or the inputs, that a node's result overwrites.
    """

    def __init__(self, graph_module: GraphModule, weights: Weights, noise: bool = False) -> None:
        self.weights, self._noise = weights, noise
        self.names: dict[Node, str] = {}
        self.sources: dict[Node, list[Source]] = {}
        self.held: dict[Node, list[Node]] = {}
        self.writes: dict[Node, list[str]] = {}
        self.sizes: set[Node] = set()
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
            readers = (
                reader
                for weight in (node, *self.weights.ties.get(node, ()))
                for reader, held in self.held.items()
                if weight in held
            )
            return next(readers, None)
        near = [source.producer for source in self._stands_for.get(node, ())]
        return next((producer for producer in near if producer in self.sources), None)

    def _read(self, graph_module: GraphModule, path: str, operands: Mapping[Node, Node]) -> None:
        graph = graph_module.graph
        checks = set() if self._noise else _checks(graph)
        for node in graph.nodes:
            self.names[node] = f"{path}/{node.name}" if path else node.name
            if node in operands:
                self._stands_for[node] = self._resolved(operands[node])
                self.sizes.update([node] if operands[node] in self.sizes else [])
            elif node in checks or (node.op == "output" and path):
                self._stands_for[node] = self._inputs(node)
            elif node in self.weights or _nested(node) is not None:
                continue
            elif not self._noise and self._is_size(node):
                self.sizes.add(node)
                self._stands_for[node] = []
            elif not self._noise and node.target is operator.getitem:
                self._stands_for[node] = [Source(node, s.producer) for s in self._inputs(node)[:1]]
            elif not self._noise and (same := _unchanged_input(node)) is not None:
                self._stands_for[node] = self._resolved(same)
            else:
                self._show(node, path)

    def _is_size(self, node: Node) -> bool:
        """Types show sizes already. A number that is read from a tensor's values is no size."""
        if node.op != "call_function" or not isinstance(node.meta.get("val"), SYMBOLIC):
            return False
        reads_shape = nodes.op_name(node) in ("sym_size", "sym_numel", "sym_stride")
        return reads_shape or self.sizes.issuperset(node.all_input_nodes)

    def _returned(self, output: Node) -> list[Node]:
        """A write is told where its value is made, or each layer's cache would reach the end."""
        results: Any = output.args[0]
        for index, key in self.weights.writes.items():
            maker = None if results[index] in self.weights else self.shown_as(results[index])
            self.writes.setdefault(maker or output, []).append(key)
        returned = [each for i, each in enumerate(results) if i not in self.weights.writes]
        return nodes.operands(returned, {})

    def _show(self, node: Node, path: str) -> None:
        has_writes = node.op == "output" and self.weights.writes
        inputs = self._returned(node) if has_writes else node.all_input_nodes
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
    if name in ("detach", "detach_") or collectives.kind_of(node) == "wait_tensor":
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
