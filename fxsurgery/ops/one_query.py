"""Attention of one query in each row, over the keys ``after`` one slot and up to the ``last``.

``append_and_attend`` first gives the query and a new key their norms and RoPE, and writes the key
and its value to the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fxsurgery.inspection.flops import attention_flops
from fxsurgery.ir import shims
from fxsurgery.kernels.launch import Launcher, Passing, do_nothing, rearranging
from fxsurgery.ops.band_attention import structured_attention
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.norms import Gain, rms_norm
from fxsurgery.ops.operands import Mask, Written
from fxsurgery.ops.preconditions import broadcasts_to, check_choice, check_device, known, same_shape
from fxsurgery.ops.rotation import rope
from fxsurgery.ops.sdpa import attend

Norm = Literal["none", Gain]


def _reference(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask | None = None,
    after: Tensor | None = None,
    last: Tensor | None = None,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    slots = torch.arange(keys.shape[2], device=query.device)
    if last is not None and type(last) is Tensor and last.is_cpu and not shims.is_intercepted():
        end = max(int(last.max()) + 1, 1) if last.numel() else 1  # Here the bound can be read.
        slots, keys, values = slots[:end], keys[:, :, :end], values[:, :, :end]
        mask = mask[..., :end] if mask is not None and mask.dim() else mask
    bounds = [slots > after] if after is not None else []
    for within in bounds + ([slots <= last] if last is not None else []):
        if mask is None or mask.dtype == torch.bool:
            mask = within if mask is None else mask & within
        else:
            mask = torch.where(within, mask, -math.inf)
    return attend(query, keys, values, mask, None, None, scale, cap, sinks)


def _appending_reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Written,
    values: Written,
    position: Tensor,
    mask: Mask | None = None,
    after: Tensor | None = None,
    last: Tensor | None = None,
    scale: float | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    norm: Norm = "none",
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    eps: float = 0.0,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if norm != "none":
        query = rms_norm.reference(query, query_gain, eps, norm)
        key = rms_norm.reference(key, key_gain, eps, norm)
    if cos is not None:
        query, key = rope.reference(query, cos, sin), rope.reference(key, cos, sin)
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    return _reference(query, keys, values, mask, after, last, scale, cap, sinks)


def _check(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    after: Tensor | None,
    last: Tensor | None,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> str | None:
    if query.dim() != 4 or not known(query.shape[2] == 1):
        return f"the query is {list(query.shape)}, not [batch, heads, 1, size]"
    if reason := structured_attention.unfit(
        query, keys, values, mask, None, None, scale, cap, sinks
    ):
        return reason
    if not same_shape((query.shape[0],) * 2, (keys.shape[0], values.shape[0])):
        return "the query, the keys and the values differ in their batch"
    if not (known(keys.shape[2] > 0) and known(keys.shape[2] < 2**30)):
        return f"there are {keys.shape[2]} keys; the kernel takes from 1 to 2^30"
    for bound in (each for each in (after, last) if each is not None):
        if bound.dtype != torch.int64 or not broadcasts_to(bound.shape, (query.shape[0], 1, 1, 1)):
            return f"a bound is {bound.dtype} {list(bound.shape)}, not int64 [batch, 1, 1, 1]"
    return check_device(query, after, last)


def _check_appending(**named: Any) -> str | None:
    query, position, cos, sin, norm = map(named.get, ("query", "position", "cos", "sin", "norm"))
    assert query is not None and position is not None
    shared = ("query", "keys", "values", "mask", "after", "last", "scale", "cap", "sinks")
    if reason := _check(*map(named.__getitem__, shared)):
        return reason
    for new, cache in ((named["key"], named["keys"]), (named["value"], named["values"])):
        wanted = [*cache.shape[:2], 1, cache.shape[3]]
        if new.dtype != cache.dtype or not same_shape(new.shape, wanted):
            return (
                f"a new key or value is {new.dtype} {list(new.shape)}, not {cache.dtype} {wanted}"
            )
        if not known(cache.stride(3) == 1):
            return "the elements of a head do not lie side by side in the cache"
    if position.dtype != torch.int64 or not same_shape(position.shape, [1]):
        return f"the position is {position.dtype} {list(position.shape)}, not int64 [1]"
    if cos is not None and sin is not None:
        one_for_all_heads = (query.shape[0], 1, 1, query.shape[3])
        if not (broadcasts_to(cos.shape, one_for_all_heads) and cos.shape[-1:] == query.shape[3:]):
            return f"cos is {list(cos.shape)}, not {list(one_for_all_heads)}"
        reason = rope.unfit(query, cos, sin)
    elif cos is not sin:
        return "cos and sin go together"
    reason = reason or check_choice("norm", str(norm), get_args(Norm))
    for gain in (named["query_gain"], named["key_gain"]):
        if norm != "none":
            reason = reason or rms_norm.unfit(query, gain, named["eps"], norm)
        elif gain is not None:
            return "norm='none' takes no gain"
    return reason or check_device(query, named["key"], named["value"], position)


def _launcher(out: Tensor, tensors: Sequence[Any], *options: Any) -> Launcher:
    from fxsurgery.kernels.decode import attention_launch

    def arrange(out: Tensor, *tensors: Any) -> tuple[Any, ...]:
        given = attention_launch.Operands(*tensors)
        strided = {
            name: each.contiguous()
            for name, each in given._asdict().items()
            if each is not None and each.is_floating_point() and name not in ("mask", "sinks")
            if each.stride(-1) != 1
        }
        return out, *given._replace(**strided)

    if out.numel() == 0:
        return do_nothing
    return rearranging(
        arrange, functools.partial(attention_launch.prepare, *options), out, *tensors
    )


def _prepare(out: Tensor, scale: float | None, cap: float | None, **named: Any) -> Launcher:
    def all_operands(out: Tensor, query: Tensor, keys: Any, values: Any, *rest: Any) -> Any:
        return out, query, None, None, keys, values, None, *rest[:-1], *[None] * 4, rest[-1]

    tensors = all_operands(out, *named.values())[1:]
    return Passing(all_operands, _launcher(out, tensors, scale, cap, "none", 0.0))


def _prepare_appending(
    out: Tensor, scale: float | None, cap: float | None, norm: str, eps: float, **tensors: Any
) -> Launcher:
    return _launcher(out, list(tensors.values()), scale, cap, norm, eps)


def _define(name: str, reference: Any, check: Any, prepare: Any) -> Any:
    return define_op(
        name,
        reference,
        check=check,
        outputs=lambda query, values: query.new_empty((*query.shape[:3], values.shape[3])),
        prepare=prepare,
        flops=lambda query, keys, values: attention_flops(query, keys, values),
        kernel_file="decode/attention.py",
    )


decode_attention = _define("decode_attention", _reference, _check, _prepare)
append_and_attend = _define(
    "append_and_attend", _appending_reference, _check_appending, _prepare_appending
)
