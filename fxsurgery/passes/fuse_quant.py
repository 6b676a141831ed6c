"""A quantisation joins the kernel that computes its input."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxsurgery import ops
from fxsurgery.ir.custom_op import CustomOp
from fxsurgery.ops.preconditions import known
from fxsurgery.passes.recognize.gates import read_gate
from fxsurgery.passes.recognize.norms import AddNorm, read_add_norm, read_norm
from fxsurgery.passes.recognize.quantizers import QUANTIZERS, quantized_value, read_quantization
from fxsurgery.passes.recognize.reading import call_if_fit
from fxsurgery.passes.recognize.serving import OUR_OPS, serving_rules
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, require, rule


class _Output(NamedTuple):
    """Which result an old node gets, and in what form. A size of None is the input's."""

    role: str
    shape: tuple[int | None, ...]
    dtype: torch.dtype


def fused(
    op: CustomOp,
    tensors: Sequence[Any],
    scale: Tensor | float | None,
    options: Sequence[Any],
    outputs: Sequence[_Output],
    may_store: bool,
) -> list[Tensor]:
    x = tensors[0]
    if isinstance(scale, int | float):
        scale = torch.full((), scale, dtype=torch.float32, device=x.device)
        scale = precomputed(scale, "scale") if may_store else scale
    values = call_if_fit(op, *tensors, scale, *options)
    by_role = dict(zip(("codes", "scale", "sum"), values, strict=False))
    found = []
    for role, sizes, dtype in outputs:
        shape = [x.shape[axis] if size is None else size for axis, size in enumerate(sizes)]
        value = x.new_zeros(shape, dtype=dtype) if role == "zero" else by_role[role]
        if _sizes(value, x) != sizes:
            value = value.reshape(shape)
        found.append(value if value.dtype == dtype else value.to(dtype))
    return found


def _sizes(value: Tensor, x: Tensor) -> tuple[int | None, ...]:
    """The shape without its dynamic sizes, which a replacement must read from its inputs."""

    def spelled(axis: int, size: Any) -> int | None:
        if isinstance(size, int):
            return size
        return None if axis < x.dim() and known(size == x.shape[axis]) else -1

    return tuple(spelled(axis, size) for axis, size in enumerate(value.shape))


def _quantizers(at: Cursor) -> dict[Node, list[Node]]:
    """For each value, the nodes that quantise it: torchao has one for each linear that reads it."""
    if _quantizers not in at.memo:
        found = at.memo[_quantizers] = defaultdict(list)
        for node in sorted(node for name in QUANTIZERS for node in at.graph.calls_of(name)):
            if (x := quantized_value(at, node)) is not None:
                found[x].append(node)
    return at.memo[_quantizers]


def _propose(
    at: Cursor,
    x: Node,
    op: CustomOp,
    tensors: Sequence[Any],
    options: Sequence[Any],
    sums: Sequence[Node],
    by_max: bool,
) -> Proposal | None:
    first, *others = (read_quantization(at, node, x) for node in _quantizers(at)[x])
    if any(each.by_max for each in (first, *others)) != by_max:
        return None
    require(
        all((other.scheme, other.scale) == (first.scheme, first.scale) for other in others),
        f"{x.name} is quantised in more than one way, so it would be computed twice",
    )
    roles = {node: role for each in (first, *others) for node, role in each.outputs.items()}
    roles.update(dict.fromkeys(sums, "sum"))
    outputs = [
        _Output(role, _sizes(at.value(node), at.value(x)), at.value(node).dtype)
        for node, role in roles.items()
    ]
    arguments = (op, tensors, first.scale, (*options, str(first.scheme)), outputs)
    may_store = at.graph.weights is not None
    return at.replace(fused, *arguments, may_store, outputs=list(roles), exclusive=True)


def _fusion(read: Callable[[Cursor, Node], Any], op: CustomOp, tensors: int, by_max: bool) -> Rule:
    """``read`` gives the operator's arguments, of which the first ``tensors`` precede the scale."""

    @rule(root=QUANTIZERS, name=op.name.partition("::")[2] + "_by_max" * by_max)
    def fuse(at: Cursor) -> Proposal | None:
        if by_max and not at.graph.calls_of("max"):
            return None
        x = quantized_value(at, at.node)
        if x is None or (found := read(at, x)) is None:
            return None
        *args, sums = found if isinstance(found, AddNorm) else (*found, ())
        return _propose(at, x, op, args[:tensors], args[tensors:], sums, by_max)

    return fuse


_FUSIONS = tuple(
    _fusion(read, op, tensors, by_max)
    for by_max in (False, True)
    for read, op, tensors in (
        (read_gate, ops.gated_quantize, 2),
        (read_add_norm, ops.add_rms_norm_quantize, 3),
        (read_norm, ops.rms_norm_quantize, 2),
    )
)


@make_pass
def fuse_quant(serving_ops: Sequence[Any] = OUR_OPS) -> list[Rule]:
    """Fuse each FP8 or int8 quantisation into the gated activation or RMSNorm before it.

    ``serving_ops`` names a serving engine's ``silu_and_mul``, ``static_scaled_fp8_quant`` and
    ``silu_and_mul_quant``.
    """
    return [*_FUSIONS, *serving_rules(serving_ops)]
