"""Every call that multiplies activations by a stored matrix, or by a stack of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.epilogue.fx_matmuls import ATEN_MATMULS
from fxsurgery.ir import nodes
from fxsurgery.ops import few_rows
from fxsurgery.ops.mixture import hidden_of
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.recognize.linears import as_given, check_linear, read_linear
from fxsurgery.passes.recognize.packed import multiplied
from fxsurgery.passes.recognize.reading import call_if_fit, call_of
from fxsurgery.rewrite import Cursor, require

GROUPED = ("_grouped_mm", "grouped_mm_fallback")
OF_THE_ROWS = ("x", "norm", "gain", "shift", "eps")  # Operands that make a matrix's input.
# For each weight of the call, given the operands' values and the earlier weights: the rows that
# meet it. For a stack, those of each expert.
Rows = Callable[[Mapping[str, Any], Sequence[Tensor]], Any]


class Matrix(NamedTuple):
    """A constant that is [..., channels, terms], once ``transposed`` has been undone."""

    node: Any
    transposed: bool = False

    def upright(self, value: Tensor) -> Tensor:
        return value.mT if self.transposed else value


class Product(NamedTuple):
    """``rebuild(packed weights, **operands)`` computes the node. ``operands`` lack the weights."""

    node: Node
    matrices: Sequence[Matrix]
    operands: Mapping[str, Any]
    rebuild: Callable[..., Any]
    rows: Rows
    is_stack: bool = False


def is_product(at: Cursor, node: Node) -> bool:
    named = nodes.op_name(node).rpartition(".")[2] in GROUPED
    fused = (ops.linear_epilogue, ops.decode_linear, ops.experts)
    return named or (
        at.graph.source(node) is node and bool(call_of(at, node, *ATEN_MATMULS, *fused))
    )


def read_product(at: Cursor, node: Node, stacks_only: bool = False) -> Product | None:
    """None if the node has no floating weight. Refuses the site if that cannot be replaced."""
    if not is_product(at, node):
        return None
    product = _read_experts(at, node) or _read_stack(at, node)
    if product is None and not stacks_only:
        product = _read_fused(at, node) or _read_linear(at, node)
    if product is None or at.value(product.matrices[0].node).itemsize == 1:
        return None
    require(at.graph.weights is not None, f"it makes new weights, but {at.graph.no_weights}")
    for matrix in product.matrices:
        varies = f"the weight {matrix.node.name} is an input or changes as the model runs"
        require(at.graph.is_constant(matrix.node), varies)
    return product


def matrix_of(at: Cursor, node: Node, transposed: bool = False) -> Matrix:
    """Behind its transposes, so that all spellings and entries agree on what is quantised."""
    while args := call_of(at, node, "permute"):
        *leading, rows, columns = range(at.value(node).dim())
        if list(args["dims"]) != [*leading, columns, rows]:
            break
        node, transposed = args["self"], not transposed
    return Matrix(at.graph.source(node), transposed)


def _input(operands: Mapping[str, Any], earlier: Sequence[Tensor]) -> Any:
    return operands["x"]


def _read_linear(at: Cursor, node: Node) -> Product | None:
    linear = read_linear(at, node)
    if linear is None:
        return None
    require(not (reason := check_linear(at, node, linear)), str(reason))
    operands = {"x": linear.x, "bias": linear.bias, "flattened": linear.flattened}
    return Product(node, [Matrix(linear.weight, linear.transposed)], operands, _linear, _input)


def _linear(weights: Sequence[Packed], x: Tensor, bias: Tensor | None, flattened: bool) -> Tensor:
    return as_given(call_if_fit(ops.packed_linear, x, *weights[0], bias), flattened)


def _read_fused(at: Cursor, node: Node) -> Product | None:
    if args := call_of(at, node, ops.linear_epilogue):
        operands = {name: args[name] for name in ("x", "inputs", "epilogue")}
        return Product(node, [matrix_of(at, args["weight"])], operands, _with_epilogue, _input)
    if args := call_of(at, node, ops.decode_linear):
        operands = {name: value for name, value in args.items() if name != "weights"}
        matrices = [matrix_of(at, weight) for weight in args["weights"]]
        return Product(node, matrices, operands, _with_epilogue, _after_the_norm)
    return None


def _with_epilogue(weights: Sequence[Packed], /, x: Tensor, **others: Any) -> Any:
    return multiplied(x, weights, **others)


def _after_the_norm(operands: Mapping[str, Any], earlier: Sequence[Tensor]) -> Tensor:
    return few_rows.normed(*(operands[name] for name in OF_THE_ROWS))


def _read_experts(at: Cursor, node: Node) -> Product | None:
    if not (args := call_of(at, node, ops.experts)):
        return None
    operands = {name: value for name, value in args.items() if name not in ("gate_up", "down")}
    matrices = [matrix_of(at, args[name]) for name in ("gate_up", "down")]
    return Product(node, matrices, operands, experts_of, _routed, is_stack=True)


def experts_of(
    stacks: Sequence[Packed], /, x: Tensor, choices: Tensor, weights: Tensor, **options: Any
) -> Any:
    codes, scales = zip(*stacks, strict=True)
    return call_if_fit(ops.packed_experts, x, *codes, choices, weights, *scales, **options)


def _routed(operands: Mapping[str, Any], earlier: Sequence[Tensor]) -> Callable[[int], Tensor]:
    def of_expert(expert: int) -> Tensor:
        rows: Tensor = operands["x"][(operands["choices"] == expert).any(1)]
        if not earlier:
            return rows
        how = operands["gate_up_bias"], operands["activation"], operands["interleaved"]
        return hidden_of(rows, earlier[0], *how, expert)

    return of_expert


def _read_stack(at: Cursor, node: Node) -> Product | None:
    """A product whose kernel takes no codes. Its stack is unpacked for it, until it is fused."""
    args = list(at.graph.call(node).args.values())
    grouped = nodes.op_name(node).rpartition(".")[2] in GROUPED
    if not (grouped or call_of(at, node, "bmm", "matmul")):
        return None
    for place in (1,) if grouped else (1, 0):
        stack, picks, x = args[place], None, args[1 - place]
        if (picked := call_of(at, stack, "index")) and len(picked["indices"]) == 1:
            stack, picks = picked["self"], picked["indices"][0]
        value = at.value(stack)
        if not at.graph.is_constant(stack) or at.graph.is_constant(x) or value.dim() != 3:
            continue
        each_has_its_rows = grouped or picks or nodes.shape_of(at.value(x))[:-2] == value.shape[:1]
        if call_of(at, stack, "expand") or not each_has_its_rows:
            continue
        if picks is not None and (at.value(picks).dim(), at.value(x).dim()) != (1, 3):
            continue
        operands = {"op": nodes.operator_of(node), "x": x, "others": args[2:], "picks": picks}
        operands |= {"place": place, "width": value.shape[2 - place]}
        matrices = [matrix_of(at, stack, transposed=place == 1)]
        return Product(node, matrices, operands, _unpacking, _of_each_expert, is_stack=True)
    return None


def _unpacking(
    stacks: Sequence[Packed], op: Any, x: Tensor, others: Any, picks: Any, place: int, width: int
) -> Any:
    stack = call_if_fit(ops.dequantize, *stacks[0], width)
    stack = stack.mT if place == 1 else stack
    stack = stack if picks is None else stack[picks]
    return op(*((x, stack) if place == 1 else (stack, x)), *others)


def _of_each_expert(operands: Mapping[str, Any], earlier: Sequence[Tensor]) -> Any:
    x, picks = operands["x"] if operands["place"] == 1 else operands["x"].mT, operands["picks"]
    if picks is not None:
        return lambda expert: x[picks == expert]
    if x.dim() == 2:  # Sorted by expert, with the ends of their runs.
        return torch.tensor_split(x, operands["others"][0].tolist()).__getitem__
    return functools.partial(torch.select, x, 0)
