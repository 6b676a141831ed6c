"""Where the terms of a layer that is split by rows are summed over the ranks.

A sum commutes with linear operators. It waits for those that shrink the value, as the weighted sum
of a token's experts does, and for those that add two such values, which then share one all-reduce.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.canonical import canonical
from fxsurgery.parallel.planning import Plan, bias_of

_LINEAR_IN_THE_FIRST = {"reshape", "permute", "copy", "cast", "slice", "select", "sum", "neg"}
_LINEAR_IN_THE_FIRST |= {"index", "index_select", "dropout"}
_INTO_A_BLANK = {"index_copy": "source", "index_add": "source", "index_put": "values"}
_BLANKS = {"zeros", "empty", "new_zeros", "new_empty", "zeros_like", "empty_like"}


class Sums(NamedTuple):
    """Ranks compute what is ``apart`` differently. A collective makes ``joined`` the same again.

    Of those, each rank has a term of the ``reduced``, and some columns of the others.
    """

    apart: frozenset[Node]
    joined: frozenset[Node]
    reduced: frozenset[Node]


def place_sums(plan: Plan) -> Sums:
    flow, written = plan.flow, {value for _, value in plan.flow.writes}
    operands: dict[Node, list[Node]] = {row: [] for row in plan.rows}

    def may_wait(term: Node, reader: Node) -> bool:
        readers = {each for each in flow.readers[term] if nodes.op_name(each) not in _BLANKS}
        is_private = readers == {reader} and term not in flow.results and term not in written
        return is_private and not (term in plan.rows and bias_of(term))

    for node in sorted(plan.calls):
        terms = [source for source in node.all_input_nodes if source in operands]
        may_follow = terms and node not in operands and not plan.held[node]
        if may_follow and all(may_wait(term, node) for term in terms) and _is_linear(node, terms):
            operands[node] = terms
    reduced = set()
    for node in operands.keys() - {term for terms in operands.values() for term in terms}:
        while len(operands[node]) == 1 and _bytes(node) >= _bytes(operands[node][0]):
            (node,) = operands[node]
        reduced.add(node)
    apart, joined = set(plan.rows), reduced | plan.heads
    for node, call in sorted(plan.calls.items()):
        read = [need.node for need in call.needs if need.placement is not None]
        if plan.held[node] or any(
            plan.placement(n) or (n in apart and n not in joined) for n in read
        ):
            apart.add(node)
    return Sums(frozenset(apart), frozenset(joined), frozenset(reduced))


def _is_linear(node: Node, terms: list[Node]) -> bool:
    call = canonical(node)
    given = nodes.operands(node.args, node.kwargs)
    if not (nodes.is_tensor(node) and nodes.is_aten(node)):
        return False
    if not nodes.value_of(node).is_floating_point() or nodes.value_of(node).itemsize < 2:
        return False
    if call.name in ("add", "sub"):
        return call.args["self"] in terms and call.args["other"] in terms
    if sum(each in terms for each in given) > 1:
        return False
    if call.name == "mul":
        return True
    if call.name in _INTO_A_BLANK:
        is_blank = nodes.op_name(call.args["self"]) in _BLANKS
        return is_blank and call.args[_INTO_A_BLANK[call.name]] is terms[0]
    if node.args[0] is not terms[0]:
        return False
    if call.name == "div":
        return not call.args.get("rounding_mode")
    return (
        call.args["value"] == 0 if call.name == "masked_fill" else call.name in _LINEAR_IN_THE_FIRST
    )


def _bytes(node: Node) -> int:
    value = nodes.value_of(node)
    return int(math.prod(shims.example_size(size) or 1 for size in value.shape) * value.itemsize)
