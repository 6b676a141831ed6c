"""The text of a rule that matches some nodes, as a start for one's own."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from torch.fx import Node

from fxsurgery.errors import SurgeryError
from fxsurgery.ir import graphs, nodes
from fxsurgery.ir.shims import SYMBOLIC, HigherOrderOperator, expression
from fxsurgery.ir.statements import Printer, is_name
from fxsurgery.view.flow import Flow

_MOST_NODES = 200


def skeleton(flow: Flow, chosen: Iterable[Node]) -> str:
    """A pattern of the nodes and all between them, and a rule that replaces it with itself."""
    region = _between(flow, {node for node in chosen if node.op == "call_function"})
    inputs = dict.fromkeys(
        source
        for node in region
        for source in node.all_input_nodes
        if source not in region and nodes.is_tensor(source)
    )
    names = {node: node.name for node in region}
    for node in inputs:
        stem = flow.weights[node].rpartition(".")[2] if node in flow.weights else "x"
        stem = stem if is_name(stem) else "weight"
        names[node] = graphs.unused_name(stem, names.values())
    results = [
        node.name
        for node in region
        if nodes.is_tensor(node)
        and any(user not in region and not nodes.is_metadata_check(user) for user in node.users)
    ]
    parameters = ", ".join(names[node] for node in inputs)
    printer = Printer()
    body = [f"    {node.name} = {_call(printer, node, names)}" for node in region]
    lines = [
        *(f"import {module}" for module in sorted({"torch", *printer.modules})),
        "import fxsurgery as fxs",
        "",
        "aten = torch.ops.aten",
        "",
        "",
        f"def my_pattern({parameters}):",
        *body,
        f"    return {', '.join(results or [list(region)[-1].name])}",
        "",
        "",
        "@fxs.rule(pattern=my_pattern)",
        f"def my_rule({parameters}):",
        f"    return my_pattern({parameters})  # Write the replacement here.",
    ]
    return "\n".join(lines) + "\n"


def _between(flow: Flow, chosen: set[Node]) -> dict[Node, None]:
    if len({node.graph for node in chosen}) != 1:
        raise SurgeryError("Select one operator or more, all in one graph, to make a rule of.")
    region: dict[Node, None] = {}
    for node in graphs.ancestors(chosen):
        if node in chosen or any(source in region for source in node.all_input_nodes):
            region[node] = None
    for node in list(region):
        region.update(dict.fromkeys(u for u in node.users if u.target is operator.getitem))
    if len(region) > _MOST_NODES:
        raise SurgeryError(f"The selection spans {len(region)} nodes. Select a smaller part.")
    return dict.fromkeys(sorted(region))


def _call(printer: Printer, node: Node, names: dict[Node, str]) -> str:
    if isinstance(node.target, HigherOrderOperator):
        raise SurgeryError(f"A pattern cannot hold {nodes.op_name(node)}. Leave {node.name} out.")
    for source in node.all_input_nodes:
        printer.bind(source, names.get(source) or _size(source, names))
    return printer.call(node)


def _size(node: Node, names: dict[Node, str]) -> str:
    """A dynamic size, read off a tensor that the pattern has by then."""
    value = nodes.value_of(node)
    if not isinstance(value, SYMBOLIC):
        raise SurgeryError(f"The selection reads {node.name}, which is no tensor. Select it too.")
    first_use = min(user for user in node.users if user in names)
    for tensor in (each for each in names if nodes.is_tensor(each) and each < first_use):
        shape = nodes.shape_of(nodes.value_of(tensor))
        if expression(value) in shape:
            return f"{names[tensor]}.shape[{shape.index(expression(value))}]"
    return "-1"
