"""A mixture of experts, from the gather of tokens to their weighted sum, as one operator.

The tensors between the two have a row for each pair of a token and one of its experts. Reading
goes backwards, and keeps track of whether those rows are sorted by expert.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue.fx_matmuls import halves
from fxsurgery.ir import nodes
from fxsurgery.ops.packing import Packed
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize import masks
from fxsurgery.passes.recognize.gates import read_gate
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_reshapes,
    call_if_fit,
    call_of,
    dtype_of,
    factors,
    is_tensor,
    number,
)
from fxsurgery.passes.weights.products import GROUPED, experts_of, matrix_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, refuse, require, rule


class _Reader:
    """``sort`` is the call whose order the rows have at the present place, if they are sorted."""

    def __init__(self, at: Cursor, chosen: int) -> None:
        self.at, self.chosen = at, chosen
        self.sort: Node | None = None
        self.weights: Node | None = None
        self.choices: set[Node] = set()
        self.counts: list[Any] = []  # The number of experts, wherever a call states it.

    def product(self, node: Node, *, weighted: bool) -> Node:
        """The node behind what only moves, weights or guards the rows."""
        at = self.at
        while True:
            node = before_reshapes(at, node, same_rows=True)
            if (args := call_of(at, node, "masked_fill")) and self._hides_no_expert(args):
                node = args["self"]
            elif weighted and (rows := self._unweighted(node) or self._sorted(node)):
                node = rows
            else:
                return before_reshapes(at, node)

    def factors_of(self, product: Node) -> tuple[Node, Node, bool] | None:
        """The rows, the stack of weights, and whether that is [experts, in, out]."""
        at, args = self.at, list(self.at.graph.call(product).args.values())
        if nodes.op_name(product).rpartition(".")[2] in GROUPED:
            require(self.sort and not any(args[3:4]), f"{product.name} is not over sorted rows")
            self._check_offsets(args[2])
            return at.graph.source(args[0]), args[1], True
        for index in (0, 1) if call_of(at, product, "bmm") else ():
            picked, rows = call_of(at, args[index], "index"), args[1 - index]
            is_vector = known(at.value(rows).shape[2 - index] == 1)
            if picked and len(picked["indices"]) == 1 and is_vector and self.sort is None:
                self._note_choices(picked["indices"][0])
                return before_reshapes(at, rows), picked["self"], bool(index)
        return None

    def tokens(self, rows: Node) -> Node:
        at = self.at
        if (args := call_of(at, rows, "masked_fill")) and self._hides_no_expert(args):
            rows = args["self"]
        if self.sort is None:
            args = call_of(at, rows, "repeat_interleave")
            fits = args and (args["repeats"], args["dim"]) == (self.chosen, 0)
        else:
            args = call_of(at, rows, "index")
            order = (
                args
                and len(args["indices"]) == 1
                and call_of(at, args["indices"][0], "floor_divide")
            )
            fits = order and order["other"] == self.chosen and self._of_sort(order["self"], 1)
        return args["self"] if args and fits else refuse(f"{rows.name} is no gather of the tokens")

    def _of_sort(self, node: Any, index: int) -> bool:
        args = call_of(self.at, node, "getitem")
        return bool(args and (args["arg0"], args["arg1"]) == (self.sort, index))

    def _unweighted(self, node: Node) -> Node | None:
        at = self.at
        for rows, factor in factors(at, node) if self.weights is None else ():
            shape = at.value(factor).shape if is_tensor(factor) else ()
            if same_shape(shape, (*at.value(node).shape[:-1], 1)):
                weights = before_reshapes(at, factor)
                if self.sort is not None:
                    args = call_of(at, weights, "index")
                    if not (
                        args and len(args["indices"]) == 1 and self._of_sort(args["indices"][0], 1)
                    ):
                        return None
                    weights = args["self"]
                self.weights = weights
                return rows
        return None

    def _sorted(self, node: Node) -> Node | None:
        """The rows that the node puts back: by a scatter, or by a gather with the inverse order."""
        at, order, rows = self.at, None, None
        if self.sort is not None:
            return None
        if (args := call_of(at, node, "index_copy")) and args["dim"] == 0:
            order, rows = args["index"], args["source"]
        elif (args := call_of(at, node, "index")) and len(args["indices"]) == 1:
            put = call_of(at, args["indices"][0], "index_put")
            if put and not put["accumulate"] and masks.counts_along(at, put["values"], 0):
                order, rows = put["indices"][0], args["self"]
        picked = call_of(at, order, "getitem")
        sort = picked and picked["arg1"] == 1 and call_of(at, picked["arg0"], "sort")
        if not (picked and sort and rows) or sort.get("descending") or at.value(order).dim() != 1:
            return None
        self.sort = picked["arg0"]
        self._note_choices(sort["self"])
        return rows if same_shape(at.value(rows).shape, at.value(node).shape) else None

    def _note_choices(self, node: Node) -> None:
        if (args := call_of(self.at, node, "clamp")) and args["min"] == 0:
            self.counts.append((args["max"] or 0) + 1)
            node = args["self"]
        self.choices.add(before_reshapes(self.at, node))

    def _hides_no_expert(self, args: dict[str, Any]) -> bool:
        """A guard for choices past the last expert, of which a router makes none."""
        test = call_of(self.at, before_reshapes(self.at, args["mask"]), "ge")
        if not (test and self._of_sort(test["self"], 0)):
            return False
        self.counts.append(number(self.at, test["other"]))
        return True

    def _check_offsets(self, offsets: Node) -> None:
        summed = call_of(self.at, offsets, "cumsum")
        counted = summed and call_of(self.at, summed["self"], "histc")
        if not (
            counted
            and counted["min"] == 0
            and self._of_sort(before_cast(self.at, counted["self"]), 0)
        ):
            refuse(f"{offsets.name} does not count the sorted choices")
        self.counts += [counted["bins"], counted["max"] + 1]


@rule(root="sum")
def experts(at: Cursor) -> Proposal | None:
    """With grouped products over sorted rows, or with batched ones over gathered weights."""
    args = at.graph.call(at.node).args
    shape = at.value(args["self"]).shape
    if len(shape) != 3 or list(args.get("dim") or ()) != [1] or args.get("keepdim"):
        return None
    reader = _Reader(at, shape[1])
    last = reader.product(args["self"], weighted=True)
    require(not (reader.sort and call_of(at, last, "add")), "the experts add a bias")
    second = reader.factors_of(last)
    if second is None or reader.weights is None:
        return None
    gate = read_gate(at, second[0]) or refuse("the experts are not activation(gate) * up")
    whole = (call_of(at, gate.gate, "getitem") or {"arg0": gate.gate})["arg0"]
    whole = at.graph.source(at.graph.call(whole).args.get("self", whole))
    parts = halves(at.graph, whole)
    require(
        [parts.get(at.graph.source(n)) for n in gate[:2]] == [0, 1], "gate and up are not halves"
    )
    first = reader.factors_of(reader.product(whole, weighted=False))
    if first is None:
        refuse(f"{whole.name} is no product with the experts' weights")
    x, count = reader.tokens(first[0]), at.value(second[1]).shape[0]
    require(len(reader.choices) == 1 and set(reader.counts) <= {count}, "the routings differ")
    (choices,) = reader.choices
    picked = call_of(at, choices, "getitem")
    top = picked and picked["arg1"] == 1 and call_of(at, picked["arg0"], "topk")
    require(
        top and known(at.value(top["self"]).shape[top["dim"]] <= count),
        f"{choices.name} comes from no topk over the experts, so it may name one that is not there",
    )
    output, users = at.node, at.graph.users(at.node)
    if dtype_of(output) != dtype_of(x) and len(users) == 1 and call_of(at, users[0], "cast"):
        output = users[0]
    stacks = [_packed(at, *each[1:]) for each in (first, second)]
    stacks = stacks if all(stacks) else [first[1:], second[1:]]
    operands = x, *stacks, choices, reader.weights, shape[1], gate.activation
    return at.replace(_mixture, *operands, outputs=[output], fixed=[choices])


def _packed(at: Cursor, stack: Node, is_transposed: bool) -> Any:
    matrix = matrix_of(at, stack, is_transposed)
    args = None if matrix.transposed else call_of(at, matrix.node, ops.dequantize)
    return args and (Packed(args["codes"], args["scales"]), False)


def _mixture(
    x: Tensor, gate_up: Any, down: Any, choices: Tensor, weights: Tensor, chosen: int, how: str
) -> Tensor:
    stacks = [stack.mT if is_transposed else stack for stack, is_transposed in (gate_up, down)]
    choices, weights = (each.reshape(-1, chosen) for each in (choices, weights))
    if isinstance(stacks[0], Packed):
        return experts_of(stacks, x, choices, weights, how)
    return call_if_fit(ops.experts, x, *stacks, choices, weights, how)


@make_pass
def fuse_experts() -> list[Rule]:
    """Fuse a mixture of experts: sorting, gather, both products, activation and weighted sum."""
    return [experts]
