"""Weights that are quantised already, by ``quantize_weights`` or by others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir import nodes
from fxsurgery.ir.stored import parts_of
from fxsurgery.ops.packing import Packed
from fxsurgery.passes.recognize.reading import call_if_fit
from fxsurgery.rewrite import Cursor

_UNPACKS_WORDS = ("bitwise", "__and__", "__rshift__", "__lshift__")


def multiplied(
    x: Tensor, weights: Sequence[Any], inputs: Sequence[Tensor], epilogue: str, **norm: Any
) -> Any:
    """In a replacement: one launch for some weights of few rows, or for packed ones."""
    if not isinstance(weights[0], Packed):
        return call_if_fit(ops.decode_linear, x, weights, inputs, epilogue, **norm)
    codes, scales = map(list, zip(*weights, strict=True))
    return call_if_fit(ops.packed_epilogue, x, codes, scales, inputs, epilogue, **norm)


def is_dequantised(at: Cursor, node: Node) -> bool:
    """Whether the node is a constant that takes more memory than the codes that it comes from."""
    if is_dequantised not in at.memo:
        from_codes = at.memo[is_dequantised] = set()
        for each in filter(at.graph.is_constant, at.graph.graph.nodes):
            if _holds_codes(each) or not from_codes.isdisjoint(each.all_input_nodes):
                from_codes.add(each)
    return node in at.memo[is_dequantised] and getattr(at.value(node), "itemsize", 1) > 1


def _holds_codes(node: Node) -> bool:
    value = nodes.value_of(node)
    if not isinstance(value, Tensor):
        return False
    if node.op != "placeholder":  # GPTQ's and AWQ's checkpoints have eight codes in a word.
        return nodes.op_name(node).startswith(_UNPACKS_WORDS) and value.dtype == torch.int32
    parts = parts_of(value)
    narrow = any(part.itemsize == 1 and part.dtype != torch.bool for part in parts)
    return narrow or sum(part.nbytes for part in parts) < value.numel() * value.itemsize


def stays_quantised(at: Cursor, weight: Node) -> str | None:
    """Why no new weight may be made of this one."""
    if is_dequantised(at, weight):
        return f"the weight {weight.name} is quantised, and would be stored unpacked"
    return None
