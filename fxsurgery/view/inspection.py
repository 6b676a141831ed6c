"""What the inspector says about a node, a group or a stack of layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, size_text
from fxsurgery.ops.custom_op import custom_op_for
from fxsurgery.rewrite import Step
from fxsurgery.view.outline import Group, Outline, numbered

_LISTED = 12


def node_details(program: Program, node: Node, steps: Sequence[Step]) -> dict[str, Any]:
    """``steps`` are those that led to ``program``."""
    value, op, source = nodes.value_of(node), nodes.operator_of(node), nodes.source_line(node)
    facts = {"Type": "" if value is None else nodes.describe(value)}
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided:
            facts["Strides"] = f"({', '.join(map(size_text, value.stride()))})"
        facts["Device"] = str(value.device)
    if node.graph is program.graph and node.name in program.weights:
        facts["Weight"] = str(program.input_specs[node.name].target)
    facts["Module"] = nodes.module_path(node)
    facts["Made by"] = _maker(program.names[node], steps)
    editable = isinstance(op, OpOverload) and not nodes.is_functionalised(node)
    return {
        "title": program.names[node],
        "subtitle": str(op) if isinstance(op, OpOverload) else nodes.op_name(node),
        "node": program.names[node],
        "facts": [[name, text] for name, text in facts.items() if text],
        "source": source and {"place": f"{source.file}:{source.line}", "text": source.text},
        "arguments": [
            _argument(program, name, argument, editable)
            for name, argument in nodes.arguments(node).items()
        ],
        "readers": [
            _link(program, user) for user in node.users if not nodes.is_metadata_check(user)
        ][:_LISTED],
        "tensor": isinstance(value, torch.Tensor),
        "computed": op is not None,
        "kernel": custom_op_for(op) is not None,
    }


def group_details(outline: Outline, stack: Sequence[Group]) -> dict[str, Any]:
    """``stack`` is one group, or layers that are alike."""
    first, flow = stack[0], outline.flow
    inside = [node for group in stack for node in group.nodes]
    weights = {weight for node in inside for weight in flow.held.get(node, ())}
    sizes = [nodes.value_of(weight) for weight in weights if nodes.is_tensor(weight)]
    count = sum(int(tensor.numel()) for tensor in sizes)
    size = sum(int(tensor.numel()) * tensor.element_size() for tensor in sizes)
    facts = {
        "Layers": f"{len(stack)}, all alike" if len(stack) > 1 else "",
        "Operators": f"{len(inside):,}",
        "Weights": f"{count:,} values, {size / 1e6:,.1f} MB" if count else "",
    }
    last = f"–{numbered(stack[-1].title)[1]}" if len(stack) > 1 else ""
    return {
        "title": (first.module or first.title) + last,
        "subtitle": first.detail,
        "group": first.key,
        "facts": [[name, text] for name, text in facts.items() if text],
        "census": Counter(map(nodes.op_name, inside)).most_common(_LISTED),
        "layers": [{"key": g.key, "title": numbered(g.title)[1]} for g in stack] if last else [],
    }


def _maker(name: str, steps: Sequence[Step]) -> str:
    for number, step in reversed(list(enumerate(steps))):
        old, new = step.before.nodes.get(name), step.after.nodes[name]
        if old is None or old.target != new.target:
            return f"{step.name} (step {number})"
    return "the capture"


def _link(program: Program, node: Node) -> dict[str, str]:
    value = nodes.value_of(node)
    is_weight = node.graph is program.graph and node.name in program.weights
    target = str(program.input_specs[node.name].target) if is_weight else ""
    return {
        "key": f"n:{program.names[node]}",
        "name": ".".join(target.split(".")[-2:]) or node.name,
        "type": nodes.describe(value) if isinstance(value, torch.Tensor) else "",
    }


def _argument(program: Program, name: str, argument: Any, editable: bool) -> dict[str, Any]:
    read = nodes.operands(argument, {})
    plain = isinstance(argument, int | float | str | list | tuple | None)
    only_nodes = isinstance(argument, Node) or (
        isinstance(argument, list | tuple) and 0 < len(read) == len(argument)
    )
    return {
        "name": name,
        "nodes": [_link(program, node) for node in read[:_LISTED]],
        "text": "" if only_nodes else repr(argument),
        "editable": editable and plain and not read,
    }
