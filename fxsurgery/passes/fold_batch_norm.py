"""A batch norm with fixed statistics becomes part of the convolution or linear before it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxsurgery.ir import nodes
from fxsurgery.ops.preconditions import same_shape
from fxsurgery.passes.recognize.linears import as_given, check_linear, read_linear
from fxsurgery.passes.recognize.packed import stays_quantised
from fxsurgery.passes.recognize.reading import dtype_of, factors, is_tensor, results
from fxsurgery.rewrite import Cursor, Proposal, Rule, make_pass, precomputed, require, rule

_NORMS = ("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training")
_CONVOLUTIONS = (
    *("conv1d", "conv2d", "conv3d", "convolution"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
)


class _Norm(NamedTuple):
    """Without statistics it is only a scale and a shift, of any rank."""

    weight: Any
    bias: Any
    running_mean: Any = None
    running_var: Any = None
    eps: float = 0.0


def _folded(
    weight: Tensor, bias: Tensor | None, norm: _Norm, groups: int | None
) -> tuple[Tensor, Tensor]:
    """``groups`` is given for a transposed convolution, whose weight is [in, out / groups, ...]."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    if norm.running_var is None:
        scale, mean = norm.weight.flatten().to(wide), 0
    else:
        scale, mean = (norm.running_var.to(wide) + norm.eps).rsqrt(), norm.running_mean.to(wide)
        scale = scale if norm.weight is None else scale * norm.weight
    shift = ((0 if bias is None else bias.to(wide)) - mean) * scale
    shift = shift if norm.bias is None else shift + norm.bias.flatten()
    if groups is not None:
        scale = scale.view(groups, -1).repeat_interleave(weight.shape[0] // groups, 0)
    scale = scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))
    return (weight.to(wide) * scale).to(weight.dtype), shift.to(weight.dtype)


def _convolution(op: Any, named: Mapping[str, Any], norm: _Norm, groups: int | None) -> Tensor:
    weight, bias = _folded(named["weight"], named["bias"], norm, groups)
    # The weight keeps its order in memory, since a channels-last one chooses the kernel.
    order = nodes.dense_order(named["weight"]) or tuple(range(weight.dim()))
    if list(order) == sorted(order):
        weight = precomputed(weight, "folded_weight")
    else:
        weight = precomputed(weight.permute(order), "folded_weight").movedim(sorted(order), order)
    args, kwargs = nodes.as_call(
        op, {**named, "weight": weight, "bias": precomputed(bias, "folded_bias")}
    )
    result: Tensor = op(*args, **kwargs)
    return result


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, flattened: bool, norm: _Norm
) -> Tensor:
    weight, bias = _folded(weight.t() if transposed else weight, bias, norm, None)
    stored = precomputed(weight, "folded_weight"), precomputed(bias, "folded_bias")
    return as_given(F.linear(x, *stored), flattened)


def _require_finite(
    at: Cursor, weight: Node, bias: Node | None, norm: _Norm, groups: int | None, transposed: bool
) -> None:
    """A small variance can take a float16 weight past its range, where the norm's result is not."""

    def real(argument: Any) -> Any:
        return at.graph.constant(argument) if isinstance(argument, Node) else argument

    matrix, offset, statistics = real(weight), real(bias), _Norm(*map(real, norm))
    if matrix.dtype == torch.float16 and not matrix.is_meta:
        folded = _folded(matrix.t() if transposed else matrix, offset, statistics, groups)
        finite = all(bool(each.isfinite().all()) for each in folded)
        require(finite, "the folded weight would overflow float16")


@rule(root=_NORMS)
def batch_norm(at: Cursor) -> Proposal | None:
    """Into a convolution of any kind, or a linear."""
    source, outputs = at.graph.source(at.args["input"]), [at.node]
    is_convolution = at.graph.call(source).name in _CONVOLUTIONS
    linear = None if is_convolution else read_linear(at, source)
    if not (is_convolution or linear):
        return None
    norm = _Norm(*map(at.args.__getitem__, _Norm._fields))
    require(not at.args.get("training"), "it normalises with the statistics of each batch")
    if isinstance(at.value(at.node), tuple | list):  # Lowered, it returns statistics too.
        used = any(node.users for index in (1, 2) for node in results(at.node, index))
        require(not used, "its saved statistics are used")
        outputs = results(at.node, 0)
    if linear:
        rank = at.value(source).dim()
        reason = check_linear(at, source, linear) or stays_quantised(at, linear.weight)
        require(not reason, str(reason))
        require(rank == 2, "it normalises the second axis, and the linear makes the last")
        _require_finite(at, linear.weight, linear.bias, norm, None, linear.transposed)
        return at.replace(_linear, *linear, norm, outputs=outputs, exclusive=True)
    return _into_convolution(at, source, norm, outputs)


@rule(root="add")
def frozen_batch_norm(at: Cursor) -> Proposal | None:
    """``convolution(x) * scale + shift``, as the backbones of detectors spell it."""
    args = at.graph.call(at.node).args
    if args["alpha"] != 1:
        return None
    for product, shift in ((args["self"], args["other"]), (args["other"], args["self"])):
        for source, scale in factors(at, product):
            is_convolution = at.graph.call(source).name in _CONVOLUTIONS
            if is_convolution and all(_is_per_channel(at, x, source) for x in (scale, shift)):
                return _into_convolution(at, source, _Norm(scale, shift), [at.node])
    return None


def _is_per_channel(at: Cursor, operand: Any, result: Node) -> bool:
    """A constant with a number for each channel of the result, and in its dtype."""
    if not (is_tensor(operand) and at.graph.is_constant(operand)):
        return False
    _, channels, *space = at.value(result).shape
    shape, wanted = at.value(operand).shape, (channels, *[1] * len(space))
    fits = same_shape(shape, wanted) or same_shape(shape, (1, *wanted))
    return fits and dtype_of(operand) == dtype_of(result)


def _into_convolution(at: Cursor, source: Node, norm: _Norm, outputs: list[Node]) -> Proposal:
    named = nodes.arguments(source)
    require(not (reason := stays_quantised(at, named["weight"])), str(reason))
    is_batched = at.value(source).dim() == at.value(named["weight"]).dim()
    require(is_batched, "the convolution has no batch axis")
    transposed = named.get("transposed") or "transpose" in nodes.op_name(source)
    groups = named["groups"] if transposed else None
    _require_finite(at, named["weight"], named["bias"], norm, groups, False)
    op = nodes.operator_of(source)
    return at.replace(_convolution, op, named, norm, groups, outputs=outputs, exclusive=True)


@make_pass
def fold_batch_norm() -> list[Rule]:
    """Fold each batch norm into the convolution or linear before it. Each site gets new weights."""
    return [batch_norm, frozen_batch_norm]
