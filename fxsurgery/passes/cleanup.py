"""Remove what computes nothing, nothing new, or nothing that anyone reads.

Effects, aliases and strides are no part of the rule API, so this pass asks ``ir`` for them.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from fxsurgery.errors import RuleError
from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import known
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, rule
from fxsurgery.rewrite.reader import is_idle


def _itself(x: Any) -> Any:
    return x


@rule(root="*", accuracy="exact")
def drop_dead_code(at: Cursor) -> Proposal | None:
    node = at.node
    if nodes.is_metadata_check(node):
        return at.remove()
    # An unused draw of random numbers still moves the generator on.
    needed = nodes.has_effect(node) or nodes.is_random(node) or node.target is operator.getitem
    # What only dead code reads goes with that.
    return at.remove() if not needed and all(map(is_idle, node.users)) else None


def _unchanged_input(at: Cursor, node: Node) -> Node | None:
    source, call = at.graph.identity_input(node), at.graph.call(node)
    if call.name in ("mul", "div", "add", "sub") and nodes.is_tensor(call.args.get("self")):
        neutral = 1 if call.name in ("mul", "div") else 0
        # -0.0 + 0 is 0.0, and flooring changes a float.
        inexact = call.name == "add" or call.args.get("rounding_mode")
        number = at.graph.literal(call.args["other"])
        if repr(number) in (repr(neutral), repr(float(neutral))):
            source = None if inexact and at.value(node).is_floating_point() else call.args["self"]
    if source is None:
        return None
    old, new = at.value(node), at.value(source)
    same = nodes.type_of(old) == nodes.type_of(new) and nodes.layout_of(old) == nodes.layout_of(new)
    return source if same else None


@rule(root="*", accuracy="exact")
def drop_no_op(at: Cursor) -> Proposal | None:
    source = _unchanged_input(at, at.node)
    if source is None or (at.graph.is_returned(at.node) and nodes.aliased_input(at.node) is None):
        return None
    return at.replace(_itself, source)


def _first_of_its_kind(at: Cursor) -> dict[Node, Node]:
    """For each node, the earliest that computes the same value."""
    if _first_of_its_kind not in at.memo:
        first: dict[Node, Node] = {}
        seen: dict[Any, Node] = {}
        for node in at.graph.graph.nodes:
            unique = nodes.has_effect(node) or nodes.is_random(node) or not nodes.is_aten(node)
            if unique or "empty" in nodes.op_name(node):
                first[node] = node
            elif (source := _unchanged_input(at, node)) is not None:
                first[node] = first[source]
            else:
                args = fx.map_arg(nodes.arguments(node), lambda n: f"%{first[n].name}")
                first[node] = seen.setdefault((node.target, repr(args)), node)
        at.memo[_first_of_its_kind] = first
    return at.memo[_first_of_its_kind]


@rule(root="*", accuracy="exact")
def reuse_common_subexpression(at: Cursor) -> Proposal | None:
    if at.graph.writes or not nodes.is_tensor(at.node) or at.graph.is_returned(at.node):
        return None
    twin = _first_of_its_kind(at)[at.node]
    if twin is at.node:
        return None
    return at.replace(_itself, twin, fixed=[twin, *at.node.all_input_nodes])


def _folding(limit: int) -> Rule:
    def foldable(at: Cursor) -> set[Node]:
        if foldable not in at.memo:
            found = at.memo[foldable] = set()
            for node in filter(at.graph.is_constant, at.graph.graph.nodes):
                value = at.value(node)
                costs = isinstance(value, torch.Tensor) and nodes.aliased_input(node) is None
                small = not costs or known(value.numel() * value.itemsize <= limit)
                # A quantised weight must not be folded through its dequantisation.
                plain = node.op == "placeholder" or (small and nodes.is_aten(node))
                if plain and found.issuperset(node.all_input_nodes):
                    found.add(node)
        return at.memo[foldable]

    def is_read_at_run_time(at: Cursor, node: Node) -> bool:
        readers = (user for view in nodes.views_of(node) for user in view.users)
        return any(not (nodes.is_metadata_check(user) or user in foldable(at)) for user in readers)

    @rule(root="*")
    def fold_constant(at: Cursor) -> Proposal | None:
        node = at.node
        if at.graph.weights is None or node not in foldable(at) or not nodes.is_tensor(node):
            return None
        if nodes.aliased_input(node) is not None or at.graph.literal(node) is not node:
            return None  # A view costs nothing, and patterns read a scalar where it stands.
        if not is_read_at_run_time(at, node) or at.graph.is_returned(node):
            return None
        compute, weights = at.graph.computation(node)
        return at.replace(lambda *held: precomputed(compute(*held)[0], "folded"), *weights)

    return fold_constant


@make_pass
def cleanup(fold_limit: int = 1 << 20) -> list[Rule]:
    """Remove no-ops, repeated work and dead code, and fold small constants.

    ``fold_limit`` is the size in bytes of the largest tensor that folding may compute.
    """
    if not isinstance(fold_limit, int) or fold_limit < 0:
        raise RuleError(f"fold_limit is a number of bytes, 0 or more, not {fold_limit!r}.")
    return [drop_dead_code, _folding(fold_limit), drop_no_op, reuse_common_subexpression]
