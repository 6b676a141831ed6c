"""Remove what computes nothing, nothing new, or nothing that anyone reads.

Effects, aliases and strides are no part of the rule API, so this pass asks ``ir`` for them.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from fxsurgery.errors import RuleError
from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import known
from fxsurgery.passes.recognize.packed import is_dequantised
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
    draws = any(map(nodes.is_random, (node, *nodes.nested_nodes(node))))
    needed = nodes.has_effect(node) or draws or node.target is operator.getitem
    # What only dead code reads goes with that.
    return at.remove() if not needed and all(map(is_idle, node.users)) else None


def _neutral_operand(at: Cursor, node: Node) -> Node | None:
    """``x``, where the node is ``x * 1``, ``x - 0`` or their like and keeps every bit."""
    call = at.graph.call(node)
    if call.name not in ("mul", "div", "add", "sub") or not nodes.is_tensor(call.args.get("self")):
        return None
    neutral, dtype = int(call.name in ("mul", "div")), at.value(node).dtype
    if repr(at.graph.literal(call.args["other"])) not in (repr(neutral), repr(float(neutral))):
        return None
    # -0.0 + 0 is 0.0, and flooring changes a float. Complex parts mix: (inf + 0j) * 1 has a NaN.
    alpha = call.args.get("alpha", 1)
    adds = call.name == "add" or not (isinstance(alpha, int | float) and 0 < alpha < math.inf)
    inexact = dtype.is_floating_point and (adds or call.args.get("rounding_mode"))
    return None if inexact or dtype.is_complex else call.args["self"]


def _unchanged_input(at: Cursor, node: Node) -> Node | None:
    source = at.graph.identity_input(node) or _neutral_operand(at, node)
    if source is None:
        return None
    old, new = (
        (nodes.type_of(value), nodes.layout_of(value), value.is_conj(), value.is_neg())
        for value in (at.value(node), at.value(source))
    )
    return source if old == new and not _resets_an_offset(at, node, source) else None


def _resets_an_offset(at: Cursor, node: Node, source: Node) -> bool:
    """Whether the node is a copy that a reader needs because it starts at its memory's start."""
    if _resets_an_offset not in at.memo:
        readers = filter(nodes.reads_storage_offset, at.graph.graph.nodes)
        viewed = at.memo[_resets_an_offset] = set()
        each: Node | None
        for each in (reader.all_input_nodes[0] for reader in readers):
            while each is not None and each not in viewed:
                viewed.add(each)
                each = None if _is_copy(each) else nodes.aliased_input(each)
    if node not in at.memo[_resets_an_offset] or not _is_copy(node):
        return False
    idle = at.graph.identity_input(source) or _neutral_operand(at, source)
    return bool(idle) or not _is_copy(source)


def _is_copy(node: Node) -> bool:
    called = node.op == "call_function"
    return called and bool(nodes.aliased_input(node) is None or nodes.arguments(node).get("copy"))


@rule(root="*", accuracy="exact")
def drop_no_op(at: Cursor) -> Proposal | None:
    source = _unchanged_input(at, at.node)
    if source is None or at.node in _kept_apart(at):
        return None
    if at.graph.is_returned(at.node) and nodes.aliased_input(at.node) is None:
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


def _kept_apart(at: Cursor) -> set[Node]:
    """Equal tensors from which the graph reads sizes, as ``item`` and ``nonzero`` do.

    Each read has a symbol of its own. A later trace of one tensor would give both the same.
    """
    if _kept_apart not in at.memo:
        equal: dict[Node, set[Node]] = defaultdict(set)
        for node in at.graph.graph.nodes:
            for operand in node.all_input_nodes if node.meta.get("unbacked_bindings") else ():
                equal[_first_of_its_kind(at)[operand]].add(operand)
        kept = at.memo[_kept_apart] = set()
        each: Node | None
        for each in (node for group in equal.values() if len(group) > 1 for node in group):
            while each is not None and each not in kept:
                kept.add(each)
                each = nodes.aliased_input(each) and _unchanged_input(at, each)
    return at.memo[_kept_apart]


@rule(root="*", accuracy="exact")
def reuse_common_subexpression(at: Cursor) -> Proposal | None:
    if at.graph.writes or not nodes.is_tensor(at.node) or at.graph.is_returned(at.node):
        return None
    twin = _first_of_its_kind(at)[at.node]
    if twin is at.node or at.node in _kept_apart(at):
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
                if (
                    plain
                    and not is_dequantised(at, node)
                    and found.issuperset(node.all_input_nodes)
                ):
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
