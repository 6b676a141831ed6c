"""Some nodes of a graph and all between them, as the source of a Python function."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.printer import Code, Printer, is_name
from fxsurgery.ir.shims import SYMBOLIC, HigherOrderOperator, expression
from fxsurgery.view.picture.weights import Weights

_MOST_NODES = 200
_RESERVED = ("at", "aten", "fxs", "math", "operands", "operator", "tl", "torch", "triton")
_ARITHMETIC: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.mod: "%",
}


class Excerpt:
    """``inputs`` are the tensors that enter, and the numbers that no tensor's shape gives."""

    def __init__(self, weights: Weights, chosen: Iterable[Node]) -> None:
        self.nodes = _between({n for n in chosen if n.op == "call_function" and _is_work(n)})
        self.graph = self.nodes[0].graph
        self.names: dict[Node, str] = {}
        self.inputs: list[Node] = []
        self.printer = Printer()
        for node in self.nodes:
            self._name(node, node.name)
        for source in (source for node in self.nodes for source in node.all_input_nodes):
            if source not in self.names and nodes.is_tensor(source):
                stem = weights[source].rpartition(".")[2] if source in weights else "x"
                self.inputs.append(source)
                self._name(source, stem if is_name(stem) else "weight")
        self.body = [f"{self.names[node]} = {self._call(node)}" for node in self.nodes]
        self.results = [node for node in self.nodes if self._leaves(node)] or self.nodes[-1:]

    @property
    def parameters(self) -> str:
        return ", ".join(self.names[node] for node in self.inputs)

    def function(self, name: str) -> list[str]:
        declared = (self.names[node] + _annotation(node) for node in self.inputs)
        returned = ", ".join(self.names[node] for node in self.results)
        lines = [*self.body, f"return {returned}"]
        return [f"def {name}({', '.join(declared)}):", *(f"    {line}" for line in lines)]

    def head(self, *imports: str) -> list[str]:
        modules = sorted({"torch", *self.printer.modules})
        lines = [*(f"import {module}" for module in modules), *imports, "import fxsurgery as fxs"]
        return [*lines, "", "aten = torch.ops.aten"]

    def shape(self, tensor: Node) -> str:
        """A result's sizes, from those of the inputs. ``...`` is one that none of them has."""
        tensors = list(filter(nodes.is_tensor, self.inputs))
        sizes = nodes.shape_of(nodes.value_of(tensor))
        spelled = (n if type(n) is int else Code(self._axis(n, tensors) or "...") for n in sizes)
        return self.printer.value(tuple(spelled))

    def _name(self, node: Node, stem: str) -> None:
        self.names[node] = graphs.unused_name(stem, [*_RESERVED, *self.names.values()])

    def _leaves(self, node: Node) -> bool:
        outside = (user for user in node.users if user not in self.nodes)
        return nodes.is_tensor(node) and any(map(_is_work, outside))

    def _call(self, node: Node) -> str:
        if isinstance(node.target, HigherOrderOperator):
            what = nodes.op_name(node)
            raise SurgeryError(f"A pattern cannot hold {what}. Leave {node.name} out.")
        for source in node.all_input_nodes:
            self.printer.bind(source, self.names.get(source) or self._number(source, node))
        return self.printer.call(node)

    def _number(self, node: Node, reader: Node) -> str:
        if not isinstance(nodes.value_of(node), SYMBOLIC):
            raise SurgeryError(
                f"The selection reads {node.name}, which is no tensor. Select it too."
            )
        earlier = [each for each in self.nodes if each < reader]
        if spelled := self._size(node, list(filter(nodes.is_tensor, [*self.inputs, *earlier]))):
            return spelled
        self.inputs.append(node)
        self._name(node, "size")
        return self.names[node]

    def _size(self, size: Any, tensors: list[Node]) -> str:
        """A dynamic size in terms of the tensors' shapes; empty if they do not give it."""
        if not isinstance(size, Node):
            return repr(size)
        if spelled := self._axis(expression(nodes.value_of(size)), tensors):
            return spelled
        sides = [self._size(side, tensors) for side in size.args if size.target in _ARITHMETIC]
        return f"({f' {_ARITHMETIC[size.target]} '.join(sides)})" if sides and all(sides) else ""

    def _axis(self, size: Any, tensors: list[Node]) -> str:
        for tensor in tensors:
            if size in (shape := nodes.shape_of(nodes.value_of(tensor))):
                return f"{self.names[tensor]}.shape[{shape.index(size)}]"
        return ""


def _is_work(node: Node) -> bool:
    """Neither an assertion nor arithmetic on sizes."""
    is_size = isinstance(nodes.value_of(node), SYMBOLIC)
    return not is_size and not nodes.op_name(node).startswith("_assert")


def _annotation(node: Node) -> str:
    if nodes.is_tensor(node):
        return ""
    return ": " + type(nodes.value_of(node)).__name__.removeprefix("Sym").lower()


def _between(chosen: set[Node]) -> list[Node]:
    if len({node.graph for node in chosen}) != 1:
        raise SurgeryError("Select one operator or more, all in one graph.")
    region: set[Node] = set()
    for node in filter(_is_work, graphs.ancestors(chosen)):
        if node in chosen or not region.isdisjoint(node.all_input_nodes):
            region.add(node)
    region.update([u for node in region for u in node.users if u.target is operator.getitem])
    if len(region) > _MOST_NODES:
        raise SurgeryError(f"The selection spans {len(region)} nodes. Select a smaller part.")
    return sorted(region)
