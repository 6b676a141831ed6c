"""Which node of one graph is which node of another.

Two nodes pair only if they make the same call with the same literals and types. So any pairing
is sound: whatever else differs shows as an edge between nodes that are not partners.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes


def operands(node: Node) -> list[Node]:
    """The nodes among the arguments, whatever the order in which keywords were given."""
    return nodes.operands(node.args, dict(sorted(node.kwargs.items())))


def align(old: fx.Graph, new: fx.Graph, placeholders: Mapping[Node, Node]) -> dict[Node, Node]:
    """The partner in ``new`` of each node of ``old`` that has one."""
    aligner = _Aligner(old, new, placeholders)
    if not aligner.by_name():
        aligner.by_structure()
    return aligner.pairs


def _kind(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value))
    return (nodes.shape_of(value), value.dtype) if isinstance(value, torch.Tensor) else None


def _argument(value: Any, kinds: Mapping[Node, Hashable]) -> Hashable:
    if isinstance(value, Node):
        return Node, kinds[value]
    if isinstance(value, list | tuple):
        return tuple([_argument(item, kinds) for item in value])
    if isinstance(value, dict):
        return tuple([(key, _argument(value[key], kinds)) for key in sorted(value)])
    # As text, 0.0 differs from -0.0 and 1 from 1.0, and NaN equals itself.
    return id(value) if isinstance(value, torch.Tensor) else repr(value)


def _label(node: Node, kinds: Mapping[Node, Hashable]) -> Hashable:
    if node.op in ("placeholder", "output"):
        return node
    if node.op == "get_attr":
        held = graphs.attribute(node)
        return GraphModule if isinstance(held, GraphModule) else id(held)
    if nodes.is_metadata_check(node):
        return node.target
    return node.target, _argument(node.args, kinds), _argument(node.kwargs, kinds), kinds[node]


class _Aligner:
    def __init__(self, old: fx.Graph, new: fx.Graph, placeholders: Mapping[Node, Node]) -> None:
        self._old, self._new = list(old.nodes), list(new.nodes)
        kinds = {node: _kind(nodes.value_of(node)) for node in self._old + self._new}
        numbers: dict[Hashable, int] = {}
        self._labels = {
            node: numbers.setdefault(_label(node, kinds), len(numbers)) for node in kinds
        }
        self.pairs: dict[Node, Node] = {}
        self._back: dict[Node, Node] = {}
        for before, after in placeholders.items():
            self._pair(before, after)
        self._pair(self._old[-1], self._new[-1])
        self._operands: dict[Node, list[Node]] = {}

    def by_name(self) -> bool:
        """Pair equal names if one graph is an edited copy of the other, which shares its values."""
        named = {node.name: node for node in self._new}
        namesakes = [(node, named[node.name]) for node in self._old if node.name in named]
        shared = [
            old.meta["val"] is nodes.value_of(new)
            for old, new in namesakes
            if old.op == "call_function" and nodes.is_tensor(old)
        ]
        if 2 * sum(shared) <= len(shared):
            return False
        for old, new in namesakes:
            self._pair_if_alike(old, new)
        return True

    def by_structure(self) -> None:
        self._operands = {node: operands(node) for node in self._old + self._new}
        self._forward()
        self._backward()
        for with_origin in (True, False):
            self._anchor(with_origin)
            self._backward()
            self._forward()

    def _pair(self, old: Node, new: Node) -> None:
        self.pairs[old], self._back[new] = new, old

    def _pair_if_alike(self, old: Node, new: Node) -> None:
        free = old not in self.pairs and new not in self._back
        if free and self._labels[old] == self._labels[new]:
            self._pair(old, new)

    def _forward(self) -> None:
        """The same call on partners. Among twins, the one from the same line goes first."""
        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in self._old:
            if node not in self.pairs:
                call = (self._labels[node], *self._operands[node])
                waiting[call].append(node)
                waiting[call, _origin(node)].append(node)
        for node in self._new:
            if node not in self._back:
                call = (self._labels[node], *map(self._back.get, self._operands[node]))
                for twins in (waiting.get((call, _origin(node))), waiting.get(call)):
                    while twins and node not in self._back:
                        self._pair_if_alike(twins.popleft(), node)

    def _backward(self) -> None:
        """The same call in the same argument of partners."""
        for node in reversed(self._old):
            if node in self.pairs:
                sources = zip(self._operands[node], self._operands[self.pairs[node]], strict=False)
                for old, new in sources:
                    self._pair_if_alike(old, new)

    def _anchor(self, with_origin: bool) -> None:
        """Between two changes: calls that both graphs make equally often, in their order."""
        groups: dict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for side, (members, paired) in enumerate(
            [(self._old, self.pairs), (self._new, self._back)]
        ):
            for node in members:
                if node not in paired:
                    weights = (
                        self._back.get(source, source)
                        for source in self._operands[node]
                        if source.op == "placeholder"
                    )
                    key = (self._labels[node], with_origin and _origin(node), *weights)
                    groups[key][side].append(node)
        for olds, news in groups.values():
            if len(olds) == len(news):
                for old, new in zip(olds, news, strict=True):
                    self._pair(old, new)


def _origin(node: Node) -> Hashable:
    return nodes.module_path(node), node.meta.get("stack_trace")
