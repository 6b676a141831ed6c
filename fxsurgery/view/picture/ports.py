"""Names for the values that many layers read."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxsurgery.ir import graphs, nodes
from fxsurgery.view.picture.kinds import kind_of


def port_name(value: Node) -> str:
    """What a reader would call a shared value: ``mask`` or ``cos``, not ``unsqueeze_5``."""
    if value.op == "placeholder":
        return value.name
    if getattr(nodes.value_of(value), "dtype", None) == torch.bool:
        return "mask"
    for user in itertools.islice(value.users, 4):
        if any(given is value and "mask" in name for name, given in nodes.arguments(user).items()):
            return "mask"
    origin = value
    while len(inputs := origin.all_input_nodes) > 0:
        if nodes.op_name(origin) == "getitem" and (inner := _nested_result(origin)) is not None:
            origin = inner
        elif len(inputs) == 1 and (kind_of(origin) == "layout" or nodes.op_name(origin) == "mul"):
            if not nodes.is_tensor(inputs[0]) or not nodes.is_tensor(origin):
                break
            origin = inputs[0]
        else:
            break
    name = nodes.op_name(origin)
    if name in ("cos", "sin"):
        return name
    module = nodes.module_path(origin).rpartition(".")[2]
    return module if name in ("embedding", "linear") and module else value.name


def _nested_result(item: Node) -> Node | None:
    """What a ``getitem`` takes from a call of one nested graph."""
    args: Any = item.args
    call, index = args
    references = [node for node in call.all_input_nodes if node.op == "get_attr"]
    held = graphs.attribute(references[0]) if len(references) == 1 else None
    if not isinstance(held, GraphModule):
        return None
    results: Any = held.graph.output_node().args[0]
    result = results[index] if isinstance(results, list | tuple) else None
    return result if isinstance(result, Node) else None
