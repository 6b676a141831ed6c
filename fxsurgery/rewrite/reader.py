"""What a rule may ask about the graph that it is searching."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy
import torch
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, interpreter, nodes, shims
from fxsurgery.ir.canonical import Call, canonical, family, identity_input
from fxsurgery.ir.dialect import Dialect
from fxsurgery.rewrite.refusal import refuse


class GraphReader:
    """One graph, read-only, with the answers remembered for the length of a search.

    ``weights`` holds the real value of each placeholder that never changes. It is None where no
    weight can be read or added, and ``no_weights`` then says why.
    """

    def __init__(
        self,
        graph_module: GraphModule,
        dialect: Dialect,
        *,
        path: str = "",
        weights: Mapping[str, Any] | None = None,
        no_weights: str = "only fake weights exist here",
    ) -> None:
        self.graph_module = graph_module
        self.graph = graph_module.graph
        self.dialect = dialect
        self.path = path
        self.weights = weights
        self.no_weights = no_weights
        self._calls: dict[Node, Call] = {}
        self._identities: dict[Node, Node | None] = {}
        self._by_family: dict[str, list[Node]] = defaultdict(list)
        self.operators: set[Any] = set()
        for node in self.graph.nodes:
            if (op := nodes.operator_of(node)) is not None:
                self.operators.add(op)
                self._by_family[family(op)].append(node)

    def calls_of(self, name: str) -> list[Node]:
        """The nodes of one operator family, in order."""
        return self._by_family.get(name, [])

    def call(self, node: Node) -> Call:
        """The node's operator family and arguments in canonical form."""
        if node not in self._calls:
            self._calls[node] = canonical(node)
        return self._calls[node]

    def module(self, node: Node) -> str:
        """The path of the innermost module that made the node."""
        return nodes.module_path(node)

    def is_within(self, node: Node, pattern: str) -> bool:
        """Whether a module that the path or glob names made the node."""
        return nodes.is_within(nodes.module_path(node), pattern)

    def identity_input(self, node: Node) -> Node | None:
        if node not in self._identities:
            self._identities[node] = identity_input(node, self.call(node))
        return self._identities[node]

    def source(self, node: Node) -> Node:
        """The node that computes this value, behind any that provably change nothing."""
        while (earlier := self.identity_input(node)) is not None:
            node = earlier
        return node

    def users(self, node: Node) -> list[Node]:
        """The nodes that really use this value: no asserts, and none that change nothing."""
        found: list[Node] = []
        pending = [(node, user) for user in reversed(node.users)]
        while pending:
            value, user = pending.pop()
            if self.identity_input(user) is value:
                pending += [(user, later) for later in reversed(user.users)]
            elif not is_idle(user):
                found.append(user)
        return found

    def literal(self, argument: Any) -> Any:
        """The number behind a scalar that was made into a tensor; otherwise the argument."""
        node = argument
        while nodes.is_tensor(node) and nodes.value_of(node).dim() == 0:
            call, dtype = self.call(node), nodes.value_of(node).dtype
            if call.name in ("full", "scalar_tensor"):
                number = call.args.get("fill_value", call.args.get("s"))
            elif "lifted_tensor" in node.name and self.weights and node.name in self.weights:
                weight = self.weights[node.name]
                number = argument if weight.is_meta else weight.item()
            elif call.name in ("cast", "copy", "detach") and _keeps_fractions(node, call):
                node = call.args["self"]
                continue
            else:
                break
            if isinstance(number, float) and dtype == torch.float32:
                return float(str(numpy.float32(number)))  # 1e-06, not 9.99999997e-07
            return argument if isinstance(number, Node) else number
        return argument

    def is_constant(self, node: Node) -> bool:
        """Whether the value depends on unchanging weights alone, if on anything."""
        return node in self._constants

    def constant(self, node: Node) -> Any:
        """The real value of a constant node. Refuses the site if there is none."""
        if not self.is_constant(node):
            refuse(
                f"{node.name} depends on the inputs, so it has no value before the model runs"
                if self.weights is not None
                else f"the value of {node.name} is needed, but {self.no_weights}"
            )
        weights = self.weights or {}
        with shims.outside_any_trace():
            return interpreter.evaluate([node], lambda placeholder: weights[placeholder.name])[0]

    def computation(self, node: Node) -> tuple[Callable[..., tuple[Any]], list[Node]]:
        """A function that computes the node again, and the placeholders that it takes."""
        region = graphs.Region((), (node,))
        graph_module = region.extract()
        return lambda *values: interpreter.Interpreter().run(graph_module, values), region.captured

    @cached_property
    def _constants(self) -> set[Node]:
        found = {
            node for node in graphs.placeholders(self.graph) if node.name in (self.weights or ())
        }
        for node in self.graph.nodes:
            if (
                node.op == "call_function"
                and found.issuperset(node.all_input_nodes)
                and not (nodes.is_random(node) or nodes.has_effect(node))
                and "empty" not in nodes.op_name(node)
            ):
                found.add(node)
        return found

    @cached_property
    def writes(self) -> list[Node]:
        """Nodes that work in place. A program has none; a compiler's graph may."""
        return [
            node
            for calls in self._by_family.values()
            if getattr(getattr(calls[0].target, "_schema", None), "is_mutable", False)
            for node in calls
            if nodes.writes(node)
        ]

    @cached_property
    def fake_mode(self) -> shims.FakeTensorMode:
        return shims.fake_mode_of(self.graph)


def is_idle(node: Node) -> bool:
    """Whether the node only looks at a value, and may go when that value goes."""
    return nodes.is_metadata_check(node) or (node.target is operator.getitem and not node.users)


def _keeps_fractions(node: Node, call: Call) -> bool:
    source = nodes.value_of(call.args["self"])
    return nodes.value_of(node).is_floating_point() or source.dtype == nodes.value_of(node).dtype
