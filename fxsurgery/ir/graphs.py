"""Copying, nesting and cutting of graphs."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import fx
from torch.fx import GraphModule, Node

from fxsurgery.ir import nodes as facts
from fxsurgery.ir import shims


def attribute(node: Node) -> Any:
    """What a ``get_attr`` node reads."""
    return attrgetter(str(node.target))(node.graph.owning_module)


def nested_graphs(graph_module: GraphModule, path: str = "") -> Iterator[tuple[str, GraphModule]]:
    """The graph itself (path ``""``) and every one nested in it, such as ``cond``'s branches."""
    yield path, graph_module
    for name, child in graph_module.named_children():
        if isinstance(child, GraphModule):
            yield from nested_graphs(child, f"{path}.{name}" if path else name)


def all_nodes(graph_module: GraphModule) -> Iterator[Node]:
    """The graph's nodes, then those of the graphs nested in it."""
    return (node for _, nested in nested_graphs(graph_module) for node in nested.graph.nodes)


def rebuild_values(graph_module: GraphModule, mode: shims.FakeTensorMode) -> None:
    """Give every node its fake value anew in ``mode``, in nested graphs too."""
    for node in all_nodes(graph_module):
        if "val" in node.meta:
            node.meta["val"] = shims.rebuilt_in(mode, node.meta["val"])


def returned(graph: fx.Graph) -> set[Node]:
    """The nodes whose value the graph returns, or a view of it."""
    found: set[Node] = set()
    node: Node | None
    for node in graph.output_node().all_input_nodes:
        while node is not None and node not in found:
            found.add(node)
            node = facts.aliased_input(node)
    return found


def unused_name(stem: str, taken: Container[str]) -> str:
    """``stem``, or else the first free one of ``stem_1``, ``stem_2`` and so on."""
    names = itertools.chain([stem], (f"{stem}_{index}" for index in itertools.count(1)))
    return next(name for name in names if name not in taken)


def enclosing(paths: Iterable[str]) -> Iterator[str]:
    """``a``, ``a.b`` and ``a.b.c`` for each path such as ``a.b.c``."""
    for path in filter(None, paths):
        yield from itertools.accumulate(path.split("."), "{}.{}".format)


def add_input(graph: fx.Graph, like: Node) -> Node:
    """A placeholder with the name and the metadata of another graph's node."""
    placeholder = graph.placeholder(like.name)
    placeholder.target, placeholder.meta = placeholder.name, dict(like.meta)
    return placeholder


def placeholders(graph: fx.Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def copy_graph_module(
    source: GraphModule, *, lazy: bool = True, copies: dict[Node, Node] | None = None
) -> GraphModule:
    """Copy the nodes, nested ones too, under their own names. No tensor is copied.

    ``copies`` receives the copy of each node.
    """
    copies = {} if copies is None else copies
    graph, attributes = fx.Graph(), {}
    for node in source.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # fx would rename a placeholder called `input`, and the signature would lose it.
        copies[node].name = node.name
        if node.op in ("get_attr", "call_module"):
            held = attrgetter(node.target)(source)
            if isinstance(held, GraphModule):
                held = copy_graph_module(held, lazy=lazy, copies=copies)
            attributes[node.target] = held
    shims.reserve_names(graph, like=source.graph)
    result = shims.lazy_graph_module(attributes, graph) if lazy else GraphModule(attributes, graph)
    result.meta.update(source.meta)
    return result


def ancestors(outputs: Iterable[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """``outputs`` and all they are computed from, short of ``stop``, in graph order."""
    boundary = set(stop)
    pending = [node for node in outputs if node not in boundary]
    found = set(pending)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in found and source not in boundary:
                found.add(source)
                pending.append(source)
    return sorted(found)


@dataclass(frozen=True)
class Region:
    """The part of one graph that computes ``outputs`` from ``inputs``."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @property
    def nodes(self) -> list[Node]:
        return [n for n in ancestors(self.outputs, self.inputs) if n.op != "placeholder"]

    @property
    def captured(self) -> list[Node]:
        """Placeholders that the region reads besides its inputs: weights, mostly."""
        return [n for n in ancestors(self.outputs, self.inputs) if n.op == "placeholder"]

    def extract(self) -> GraphModule:
        """A graph from ``(*inputs, *captured)`` to a tuple of the outputs."""
        graph, copies, attributes = fx.Graph(), dict[Node, Node](), {}
        for node in (*self.inputs, *self.captured):
            copies.setdefault(node, add_input(graph, like=node))
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op == "get_attr":
                attributes[str(node.target)] = attribute(node)
        graph.output(tuple(copies[node] for node in self.outputs))
        return shims.lazy_graph_module(attributes, graph)


def inline(
    source: fx.Graph, arguments: Sequence[Any], before: Node
) -> tuple[Any, dict[Node, Node]]:
    """Copy a graph's body in front of ``before``; return its result and each node's copy."""
    copies = dict(zip(placeholders(source), arguments, strict=True))
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(source, copies), copies
