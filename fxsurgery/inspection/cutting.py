"""Cut some nodes out as a program of their own, with the values that really enter them."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from fxsurgery.capture import lifting
from fxsurgery.errors import SurgeryError
from fxsurgery.inspection.selection import select
from fxsurgery.ir import graphs, nodes, shims
from fxsurgery.ir.calling import Inputs
from fxsurgery.ir.graphs import Region
from fxsurgery.ir.interpreter import Interpreter
from fxsurgery.ir.program import Program


def cut(program: Program, what: Any, inputs: Inputs | None = None) -> Program:
    """The program that computes what leaves a region from what enters it.

    ``what`` is a module path or glob, a node or its name, several of those, a match or a site.
    The program runs on ``inputs``, or its example, as far as the region: the values that enter
    it become the example inputs, and fix any dynamic size. Weights stay weights, and are shared.
    """
    region = getattr(what, "before", what)
    if isinstance(region, Region) and not all(node in program.names for node in region.outputs):
        region = getattr(what, "after", region)  # Of a site's two sides, the one that is here.
    members = _members(program, region.nodes if isinstance(region, Region) else what)
    sources = dict.fromkeys(source for node in members for source in node.all_input_nodes)
    inside = set(members)
    entering = [source for source in sources if source not in inside]
    held = [n for n in entering if n.graph is program.graph and n.name in program.constants]
    entering = [node for node in entering if node not in held]
    values = _real_values(program, entering, inputs)

    graph, copies, attributes = fx.Graph(), dict[Node, Any](), dict[str, Any]()
    for node in entering:
        copies[node] = value = values[node]
        if isinstance(value, torch.Tensor):
            copies[node] = placeholder = graph.placeholder(node.name)
            placeholder.target = placeholder.name
            placeholder.meta.update({"val": value, lifting.EXAMPLE: value})
    for node in held:
        key = str(program.input_specs[node.name].target)
        copies[node] = graph.create_node("get_attr", key, name=node.name)
        attributes[key] = program.weights[node.name]
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta.pop("unbacked_bindings", None)
        if node.op == "get_attr":
            attributes[str(node.target)] = _with_fixed_sizes(graphs.attribute(node))
    leaving = [copies[node] for node in members if _leaves(node, inside)]
    if isinstance(region, Region):
        leaving = [copies[node] for node in region.outputs if node in inside]
    graph.output(leaving[0] if len(leaving) == 1 else tuple(leaving))

    label = what if isinstance(what, str) else members[-1].name
    piece = lifting.lift(shims.lazy_graph_module(attributes, graph), f"{program.name}[{label}]")
    assert piece is not None, "a program holds no write"
    return dataclasses.replace(piece, dialect=program.dialect, verifiers=program.verifiers)


def _members(program: Program, what: Any) -> list[Node]:
    named: Iterable[Any] = [what] if isinstance(what, Node | str) else what
    if not isinstance(named, Iterable):
        raise SurgeryError(
            f"Cannot cut out a {type(what).__name__}. Pass a module's path, nodes or their names, "
            "a match or a site."
        )
    chosen: set[Node] = set()
    for one in named:
        is_module = isinstance(one, str) and one not in program.nodes
        if is_module and any(nodes.is_within(path, one) for path in program.modules):
            chosen.update(select(program, module=one))
        elif is_module and "." in one:
            program.check_module(one)
        else:
            chosen.add(program.node(one))
    chosen = {n for n in chosen if n.op == "call_function" and not nodes.is_metadata_check(n)}
    # A module that holds a branch holds the branch's nodes too, and they come along with it.
    if any(node.graph is program.graph for node in chosen):
        chosen = {node for node in chosen if node.graph is program.graph}
    if not chosen:
        raise SurgeryError("There is nothing to cut out: name at least one call or module.")
    if len({node.graph for node in chosen}) > 1:
        raise SurgeryError("The nodes lie in several nested graphs. Cut out one at a time.")
    # Only tensors and numbers cross the border: not tuples, and not nested graphs.
    for node in list(chosen):
        chosen.update(s for s in node.all_input_nodes if _has_several_results(s))
    for node in list(chosen):
        chosen.update(source for source in node.all_input_nodes if source.op == "get_attr")
        if _has_several_results(node):
            chosen.update(user for user in node.users if user.target is operator.getitem)
    return sorted(chosen)


def _has_several_results(node: Node) -> bool:
    return isinstance(nodes.value_of(node), tuple | list)


def _leaves(node: Node, inside: set[Node]) -> bool:
    if node.op != "call_function" or nodes.value_of(node) is None:
        return False
    users = [user for user in node.users if not nodes.is_metadata_check(user)]
    return not inside.issuperset(users) or (not users and node.target is not operator.getitem)


def _with_fixed_sizes(held: Any) -> Any:
    if not isinstance(held, fx.GraphModule):
        return held
    copy = graphs.copy_graph_module(held)
    for _, nested in graphs.nested_graphs(copy):
        for node, example in zip(
            graphs.placeholders(nested.graph), lifting.example_inputs(nested), strict=True
        ):
            node.meta["val"] = example
    return copy


class _Complete(Exception):
    """Every wanted value has been seen, so the rest of the program need not run."""


class _Watcher(Interpreter):
    def __init__(self, wanted: Sequence[Node]) -> None:
        super().__init__()
        self._wanted = set(wanted)
        self.seen: dict[Node, Any] = {}

    def observe(self, node: Node, values: Mapping[Node, Any]) -> None:
        if node in self._wanted:
            self.seen.setdefault(node, values[node])
        if len(self.seen) == len(self._wanted):
            raise _Complete


def _real_values(program: Program, wanted: list[Node], inputs: Inputs | None) -> dict[Node, Any]:
    watcher = _Watcher(wanted)
    with torch.no_grad(), contextlib.suppress(_Complete):
        watcher.run(program.graph_module, program.flat_inputs(inputs))
    if len(watcher.seen) < len(wanted):
        raise SurgeryError(
            "These inputs never reach the region: it lies in a branch that they do not take. "
            "Pass inputs= that take it."
        )
    return {n: v.detach() if isinstance(v, torch.Tensor) else v for n, v in watcher.seen.items()}
