"""What the inspector says about a node, a group or a stack of layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.custom_op import custom_op_for
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import SYMBOLIC, OpOverload, size_text
from fxsurgery.rewrite import Step
from fxsurgery.rewrite.match import counted
from fxsurgery.view.picture.outline import Group, Outline, numbered, stack_range
from fxsurgery.view.picture.weights import Weights, short_key

_MOST_LISTED = 300  # The page shows a dozen, and the others on request.


def node_details(
    program: Program, weights: Weights, node: Node, steps: Sequence[Step]
) -> dict[str, Any]:
    """``steps`` are those that led to ``program``."""
    value, op, source = nodes.value_of(node), nodes.operator_of(node), nodes.source_line(node)
    facts = {"Type": "" if value is None else nodes.describe(value)}
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            facts["Strides"] = f"({', '.join(map(size_text, value.stride()))})"
        facts["Device"] = str(value.device)
    if node in weights:
        facts["State" if node in weights.state else "Weight"] = weights[node]
        facts["Placement"] = weights.placement(node)
        facts["Tied to"] = ", ".join(
            weights[w] for w in weights.ties.get(node, ()) if w is not node
        )
    results: Any = program.graph.output_node().args[0]
    facts["Written to"] = ", ".join(key for i, key in weights.writes.items() if results[i] is node)
    facts["Module"] = nodes.module_path(node)
    facts["Made by"] = _maker(program.names[node], program.entry, steps)
    readers = [
        u
        for each in weights.ties.get(node, [node])
        for u in each.users
        if not nodes.is_metadata_check(u)
    ]
    editable = isinstance(op, OpOverload) and not nodes.is_functionalised(node)
    return {
        "title": program.names[node],
        "subtitle": str(op) if isinstance(op, OpOverload) else nodes.op_name(node),
        "node": program.names[node],
        "facts": [[name, text] for name, text in facts.items() if text],
        "source": source and {"place": f"{source.file}:{source.line}", "text": source.text},
        "arguments": [
            _argument(program, weights, node, name, argument, editable)
            for name, argument in nodes.arguments(node).items()
        ],
        "readers": _listed([_link(program, weights, user, node) for user in readers]),
        "tensor": isinstance(value, torch.Tensor),
        "computed": op is not None,
        "kernel": custom_op_for(op) is not None,
    }


def group_details(outline: Outline, stack: Sequence[Group]) -> dict[str, Any]:
    """``stack`` is one group, or layers that are alike."""
    first, flow = stack[0], outline.flow
    inside = [node for group in stack for node in group.nodes]
    held = {weight for node in inside for weight in flow.held.get(node, ())}
    weights = {flow.weights.ties.get(weight, [weight])[0] for weight in held - flow.weights.state}
    sizes = [nodes.value_of(weight) for weight in weights if nodes.is_tensor(weight)]
    count = sum(int(tensor.numel()) for tensor in sizes)
    size = sum(int(tensor.numel()) * tensor.element_size() for tensor in sizes)
    state = held & flow.weights.state
    facts = {
        "Calls" if first.call else "Layers": f"{len(stack)}, all alike" if len(stack) > 1 else "",
        "Operators": f"{len(inside):,}",
        "Weights": f"{count:,} values, {size / 1e6:,.1f} MB" if count else "",
        "State": counted(len(state), "tensor", "tensors") if state else "",
    }
    layers = [{"key": g.key, "title": str(g.call or numbered(g.title)[1])} for g in stack]
    return {
        "title": (first.module or first.title) + stack_range(stack),
        "subtitle": first.detail if stack[1:] else first.caption,
        "group": first.key,
        "facts": [[name, text] for name, text in facts.items() if text],
        "census": _listed(Counter(map(nodes.op_name, inside)).most_common()),
        "layers": layers if stack[1:] else [],
    }


def _listed(items: Sequence[Any]) -> dict[str, Any]:
    return {"items": items[:_MOST_LISTED], "total": len(items)}


def _maker(name: str, entry: str, steps: Sequence[Step]) -> str:
    for number, step in reversed(list(enumerate(steps))):
        if entry not in step.ends[0]:
            continue
        old, new = (end[entry].nodes.get(name) for end in step.ends)
        if old is None or new is None or old.target != new.target:
            return f"{step.name} (step {number})"
    return "the capture"


def _link(program: Program, weights: Weights, node: Node, seen_from: Node) -> dict[str, str]:
    value = nodes.value_of(node)
    return {
        "key": f"n:{program.names[node]}",
        "name": short_key(weights.keys_for(node, seen_from)[0]) if node in weights else node.name,
        "type": nodes.describe(value) if isinstance(value, (torch.Tensor, *SYMBOLIC)) else "",
    }


def _argument(
    program: Program, weights: Weights, of: Node, name: str, argument: Any, editable: bool
) -> dict[str, Any]:
    read = nodes.operands(argument, {})
    plain = isinstance(argument, int | float | str | list | tuple | None)
    only_nodes = isinstance(argument, Node) or (
        isinstance(argument, list | tuple) and 0 < len(read) == len(argument)
    )
    return {
        "name": name,
        "nodes": _listed([_link(program, weights, node, of) for node in read]),
        "text": "" if only_nodes else repr(argument),
        "editable": editable and plain and not read,
    }
