"""A mixture of experts, from the gather of tokens to their weighted sum, as one operator.

The tensors between the two have a row for each pair of a token and one of its experts. Reading
goes backwards, and keeps track of whether those rows are sorted by expert.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue import EpilogueError
from fxsurgery.epilogue.builder import Builder, Term
from fxsurgery.epilogue.fx_function import read_function
from fxsurgery.epilogue.fx_matmuls import halves
from fxsurgery.ir import nodes
from fxsurgery.ops.packing import Packed
from fxsurgery.ops.preconditions import known, same_shape
from fxsurgery.passes.recognize import masks
from fxsurgery.passes.recognize.reading import (
    before_cast,
    before_reshapes,
    call_if_fit,
    call_of,
    dtype_of,
    factors,
    is_tensor,
    number,
    same_sizes,
)
from fxsurgery.passes.weights.products import GROUPED, experts_of, matrix_of
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, refuse, require, rule


class _Layer(NamedTuple):
    """With ``is_transposed``, the stack is [experts, in, out]."""

    rows: Node
    stack: Node
    is_transposed: bool
    bias: Node | None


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

    def layer(self, node: Node, *, weighted: bool = False) -> _Layer | None:
        """The product with each row's expert that ``node`` is, with any bias."""
        at, product, bias = self.at, self.product(node, weighted=weighted), None
        if (args := call_of(at, product, "add")) and args["alpha"] == 1:
            for rows, other in ((args["self"], args["other"]), (args["other"], args["self"])):
                are_alike = is_tensor(rows) and is_tensor(other) and same_sizes(rows, other)
                if are_alike and (bias := self._picked(other)):
                    product = before_reshapes(at, rows)
                    break
        found = self._factors_of(product)
        return _Layer(*found, bias) if found else None

    def _picked(self, node: Any) -> Node | None:
        """The table from which each row gets the row of its expert."""
        args = call_of(self.at, node, "index")
        if not (args and len(args["indices"]) == 1 and self.at.value(node).dim() == 2):
            return None
        if self.sort is None:
            self._note_choices(args["indices"][0])
        elif not self._of_sort(self._unclamped(args["indices"][0]), 0):
            return None
        return args["self"]

    def _factors_of(self, product: Node) -> tuple[Node, Node, bool] | None:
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
        self.choices.add(before_reshapes(self.at, self._unclamped(node)))

    def _unclamped(self, choices: Node) -> Node:
        if (args := call_of(self.at, choices, "clamp")) and args["min"] in (0, None):
            self.counts.append((args["max"] or 0) + 1)
            return args["self"]
        return choices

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
    second = reader.layer(args["self"], weighted=True)
    if second is None or reader.weights is None:
        require(not (reader.sort and reader.weights), "the experts do not end in a product")
        return None
    first, activation, interleaved = _read_activation(reader, second.rows)
    x, count = reader.tokens(first.rows), at.value(second.stack).shape[0]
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
    plain = [(each.stack, each.is_transposed) for each in (first, second)]
    stacks = packed if all(packed := [_packed(at, *each) for each in plain]) else plain
    options = {"activation": activation, "interleaved": interleaved}
    biases = {"gate_up_bias": first.bias, "down_bias": second.bias}
    operands = x, stacks, choices, reader.weights, shape[1]
    return at.replace(_mixture, *operands, options | biases, outputs=[output], fixed=[choices])


def _read_activation(reader: _Reader, hidden: Node) -> tuple[_Layer, str, bool]:
    """The first product, the epilogue that makes ``hidden`` of it, and whether that interleaves."""
    at, read = reader.at, set[tuple[_Layer, str]]()

    def accumulator_of(node: Node, builder: Builder) -> Term | None:
        whole, index, how = _part_of(at, node)
        if (layer := reader.layer(whole)) is None:
            return None
        channels = at.value(layer.stack).shape[1 + layer.is_transposed]
        require(known(at.value(whole).shape[-1] == channels), f"{whole.name} regroups the rows")
        read.add((layer, how))
        return builder.accumulators[index]

    try:
        epilogue = read_function(at.graph, hidden, accumulator_of)
    except EpilogueError as error:
        refuse(f"the experts' activation cannot be fused: {str(error).removesuffix('.')}")
    require(len(read) == 1, "gate and up are not the two halves of one product")
    ((layer, how),) = read
    return layer, str(epilogue), how == "interleaved"


def _part_of(at: Cursor, node: Node) -> tuple[Node, int, str]:
    """The tensor whose columns the node takes, whether it is gate (0) or up (1), and how."""
    taking = (call_of(at, node, "getitem") or {"arg0": node})["arg0"]
    if not (args := call_of(at, taking, "slice", "split", "split_with_sizes", "chunk")):
        return node, 0, "whole"
    whole = at.graph.source(args["self"])
    if (index := halves(at.graph, whole).get(node)) is not None:
        return whole, index, "halves"
    *rows, width = at.value(whole).shape
    every_other = args.get("step") == 2 and args["dim"] == len(rows) and args["start"] in (0, 1)
    if every_other and known(2 * at.value(node).shape[-1] == width):
        return whole, args["start"], "interleaved"
    return node, 0, "whole"


def _packed(at: Cursor, stack: Node, is_transposed: bool) -> Any:
    matrix = matrix_of(at, stack, is_transposed)
    args = None if matrix.transposed else call_of(at, matrix.node, ops.dequantize)
    return args and (Packed(args["codes"], args["scales"]), False)


def _mixture(
    x: Tensor, given: Any, choices: Tensor, weights: Tensor, chosen: int, options: Any
) -> Tensor:
    stacks = [stack.mT if is_transposed else stack for stack, is_transposed in given]
    choices, weights = (each.reshape(-1, chosen) for each in (choices, weights))
    if isinstance(stacks[0], Packed):
        return experts_of(stacks, x, choices, weights, **options)
    return call_if_fit(ops.experts, x, *stacks, choices, weights, **options)


@make_pass
def fuse_experts() -> list[Rule]:
    """Fuse a mixture of experts: sorting, gather, both products, activation and weighted sum."""
    return [experts]
