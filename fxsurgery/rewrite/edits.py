"""One-off edits. Each is a proposal like a rule's, and goes through the same checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from fxsurgery.errors import RewriteError, suggestion
from fxsurgery.ir import functional, graphs, nodes
from fxsurgery.ir.calling import skeleton
from fxsurgery.ir.program import Program
from fxsurgery.ir.shims import OpOverload, pytree
from fxsurgery.rewrite.match import Match
from fxsurgery.rewrite.planning import plan, settle
from fxsurgery.rewrite.refusal import Refused
from fxsurgery.rewrite.rules import Accuracy, Proposal, Rule
from fxsurgery.rewrite.search import program_scopes


def replacing(region: Sequence[Node], function: Callable[..., Any]) -> Proposal:
    """``function`` takes the tensors that enter the region, and returns those that leave it."""
    # A selected module comes with its weights, which enter the region like any other tensor.
    ordered = sorted({node for node in region if node.op == "call_function"})
    if not ordered:
        raise RewriteError(f"{region[0].name} computes nothing. To change it, use insert_after.")
    sources = (source for node in ordered for source in node.all_input_nodes)
    inputs = dict.fromkeys(s for s in sources if s not in ordered and nodes.is_tensor(s))
    outputs = tuple(
        node
        for node in ordered
        if any(user not in ordered and not nodes.is_metadata_check(user) for user in node.users)
    )
    return Proposal(function, tuple(inputs), {}, outputs or (ordered[-1],))


def inserting_after(node: Node, function: Callable[..., Any]) -> Proposal:
    return Proposal(function, (node,), {}, (node,))


def bypassing(node: Node, to: Node | None) -> Proposal:
    tensors = [source for source in node.all_input_nodes if nodes.is_tensor(source)]
    if to is None and not tensors:
        raise RewriteError(f"{node.name} has no tensor input to pass on. Name one with to=.")
    # The readers may be the graph's outputs, which must not become aliases.
    function = torch.clone if node in graphs.returned(node.graph) else _unchanged
    return Proposal(function, (to or tensors[0],), {}, (node,), inputs=tuple(tensors))


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def setting_argument(node: Node, name: str, value: Any) -> Proposal:
    op, named = nodes.operator_of(node), nodes.arguments(node)
    if not isinstance(op, OpOverload) or nodes.is_functionalised(node):
        raise RewriteError(f"{node.name} has no named arguments. Use replace instead.")
    if name not in named:
        known = suggestion(name, named) or f" It has: {', '.join(named)}."
        raise RewriteError(f"{nodes.op_name(node)} has no argument {name!r}.{known}")
    args, kwargs = nodes.as_call(op, {**named, name: value})
    return Proposal(op, args, kwargs, (node,), inputs=tuple(node.all_input_nodes))


def planned(program: Program, name: str, proposal: Proposal, accuracy: Accuracy) -> Match:
    """The edit as a match, or an error that says why it cannot be made."""
    root = max(proposal.outputs)
    scope = next(scope for scope in program_scopes(program) if scope.reader.graph is root.graph)
    try:
        match = plan(Rule(name, proposal.function or _unchanged, accuracy), scope, root, proposal)
        for refusal in settle([match])[1]:
            raise Refused(refusal.reason)
    except Refused as no:
        given = ", ".join(arg.name for arg in proposal.args if isinstance(arg, Node))
        hint = f" It is called with ({given})." if isinstance(no.error, TypeError) else ""
        raise RewriteError(f"{name} at {root.name} is refused: {no.reason}.{hint}") from no.error
    return match


def exposing(program: Program, node: Node, name: str) -> Program:
    """The program returning ``(its own outputs, {name: value, ...})``."""
    if node.graph is not program.graph:
        raise RewriteError(f"{node.name} is inside a nested graph. Expose that graph's result.")
    if not nodes.is_tensor(node):
        raise RewriteError(f"{node.name} is not one tensor. Expose a node that reads it.")
    if name in program.exposed:
        raise RewriteError(f"An output called {name!r} is already exposed. Pass another name=.")
    copies: dict[Node, Node] = {}
    graph_module = graphs.copy_graph_module(program.graph_module, copies=copies)
    output: Any = graph_module.graph.output_node()
    output.args = ((*output.args[0], copies[node]),)
    output.meta.pop("val", None)
    functional.copy_overwritten_results(graph_module.graph, program.written, program.dialect)

    outputs = skeleton(program.calling.out_spec)
    exposed = (*program.exposed, name)
    own = outputs[0] if program.exposed else outputs
    spec = pytree.tree_structure((own, dict.fromkeys(exposed, 0)))
    added = OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None)
    return dataclasses.replace(
        program,
        graph_module=graph_module,
        output_specs=(*program.output_specs, added),
        calling=dataclasses.replace(program.calling, out_spec=spec),
        exposed=exposed,
    )
