"""Two operations for each multiply-add of a matmul, a convolution or attention, masked or not."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import fx
from torch.fx import Node

from fxsurgery.ir import nodes, shims
from fxsurgery.ir.custom_op import custom_op_of
from fxsurgery.ir.shims import OpOverload, pytree

# PyTorch's counter sees the matmuls in these once they are run on fake tensors.
_COMPOSITE = frozenset({"einsum", "tensordot", "bilinear", "linalg_multi_dot", "linalg_matmul"})

Shape = tuple[Any, ...]


def attention_flops(query: Shape, key: Shape, value: Shape) -> Any:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention(given: list[Shape], result: Shape) -> Any:
    query, key, value = given[:3]
    return attention_flops((*result[:-1], query[-1]), key, value)  # The query may broadcast.


def _matmul_over(operand: int) -> Callable[[list[Shape], Shape], Any]:
    return lambda given, result: 2 * math.prod(result) * given[operand][-1]


def _grouped_matmul(given: list[Shape], result: Shape) -> Any:
    return 2 * math.prod(given[0]) * given[1][-1]  # Each row meets one matrix of the stack.


def _convolution(given: list[Shape], result: Shape) -> Any:
    return 2 * math.prod(result) * math.prod(given[1][1:])


def _transposed_convolution(given: list[Shape], result: Shape) -> Any:
    return 2 * math.prod(given[0]) * math.prod(given[1][1:])


_FORMULAS = {
    name: formula
    for names, formula in [
        ("linear matmul mm bmm mv dot _scaled_mm _int_mm", _matmul_over(0)),
        ("_grouped_mm transformers.grouped_mm_fallback", _grouped_matmul),
        ("addmm baddbmm addmv", _matmul_over(1)),
        ("conv1d conv2d conv3d convolution", _convolution),
        ("conv_transpose1d conv_transpose2d conv_transpose3d", _transposed_convolution),
        ("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", _attention),
    ]
    for name in names.split()
}


def _counter() -> ModuleType:
    """PyTorch's FLOP counter imports Triton, so it waits until it is needed."""
    return importlib.import_module("torch.utils.flop_counter")


def flops(node: Node) -> Any:
    op, name, custom = nodes.operator_of(node), nodes.op_name(node), custom_op_of(node)
    if custom is not None:
        if custom.flops is None:
            return _counted(custom.reference, node)
        shapes: Any = fx.map_arg(nodes.arguments(node), _shape)
        return custom.flops(**shapes)
    if name in _FORMULAS:
        named = nodes.arguments(node)
        formula = _transposed_convolution if named.get("transposed") else _FORMULAS[name]
        given = [_shape(argument) for argument in named.values() if nodes.is_tensor(argument)]
        return formula(given, nodes.shape_of(pytree.tree_leaves(nodes.value_of(node))[0]))
    if not isinstance(op, OpOverload) or nodes.is_functionalised(node):
        return 0
    known = name in _COMPOSITE or op.overloadpacket in _counter().flop_registry
    return _counted(op, node) if known else 0


def _shape(node: Node) -> Any:
    value = nodes.value_of(node)
    return nodes.shape_of(value) if nodes.is_tensor(node) else shims.expression(value)


def _counted(function: Callable[..., Any], node: Node) -> Any:
    mode = shims.scratch_mode(shims.fake_mode_of(node.graph))
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda source: shims.rebuilt_in(mode, nodes.value_of(source))
    )
    with shims.computing_metadata(mode), _counter().FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return shims.expression(counter.get_total_flops())


def has_no_formula(node: Node) -> bool:
    op = nodes.operator_of(node)
    if not isinstance(op, OpOverload) or custom_op_of(node):
        return False
    if op.overloadpacket in _counter().flop_registry:
        return False
    foreign = op.namespace not in ("aten", "prims", "dim_order_ops")
    return foreign or nodes.op_name(node) in ("lstm", "gru")
