"""Rotary position embedding: ``rope`` in the rotate-half convention, and the wider ``rotary``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxsurgery.kernels.launch import Launcher, rearranging
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.layout import empty_in_order_of
from fxsurgery.ops.norms import Gain, rms_norm
from fxsurgery.ops.preconditions import broadcasts_to, check_device, check_rows, known

MAX_HEAD_SIZE = 1024


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def _check(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if reason := check_rows(x=x) or check_rows(cos=cos, sin=sin):
        return reason
    if cos.dtype != x.dtype:
        return f"x is {x.dtype} but cos and sin are {cos.dtype}"
    if x.dim() > 4:
        return f"x has {x.dim()} dimensions; the kernel takes up to 4"
    size = x.shape[-1]
    if not (known(size % 2 == 0) and known(size <= MAX_HEAD_SIZE)):
        return f"head size {size} is not known to be even and at most {MAX_HEAD_SIZE}"
    if not broadcasts_to(cos.shape, x.shape):
        return f"cos and sin {list(cos.shape)} do not broadcast to x {list(x.shape)}"
    return check_device(x, cos, sin)


def _prepare(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Launcher:
    from fxsurgery.kernels.rowwise import rope

    return rope.prepare(rope.Turning(), [out], [x], cos, sin)


rope = define_op(
    "rope",
    _reference,
    check=_check,
    outputs=lambda x: empty_in_order_of(x, x.shape[-1]),
    prepare=_prepare,
    kernel_file="rowwise/rope.py",
)


def _rotary_reference(
    heads: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    gains: Sequence[Tensor],
    interleaved: bool = False,
    wide: bool = False,
    norm: Gain = "after_cast",
    eps: float = 0.0,
) -> list[Tensor]:
    results = []
    for index, given in enumerate(heads):
        normed = rms_norm.reference(given, gains[index], eps, norm) if gains else given
        x, rest = normed[..., : cos.shape[-1]], normed[..., cos.shape[-1] :]
        x = x.to(torch.promote_types(x.dtype, torch.float32)) if wide else x
        if interleaved:
            x = x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin
        else:
            x = _reference(x, cos, sin)
        results.append(torch.cat((x.to(given.dtype), rest), -1))
    return results


def _check_rotary(
    heads: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    gains: Sequence[Tensor],
    wide: bool,
    norm: str,
    eps: float,
) -> str | None:
    if len(heads) not in (1, 2) or len(gains) not in (0, len(heads)):
        return (
            f"{len(heads)} tensors have {len(gains)} gains; it takes one or two, with all or none"
        )
    if reason := check_rows(cos=cos, sin=sin) or check_rows(x=heads[0]):
        return reason
    width, size = cos.shape[-1], heads[0].shape[-1]
    if not (known(width >= 2) and known(width <= size) and known(size <= MAX_HEAD_SIZE)):
        return f"{width} angles do not fit a head of {size}, which may be up to {MAX_HEAD_SIZE}"
    for index, x in enumerate(heads):
        if (x.dtype, x.dim()) != (heads[0].dtype, heads[0].dim()) or not known(x.shape[-1] == size):
            return "the two tensors differ in dtype, rank or head size"
        angles = cos.new_empty((), dtype=x.dtype).expand(cos.shape) if wide else cos
        if reason := _check(x[..., :width], angles, angles):
            return reason
        if gains and (reason := rms_norm.unfit(x, gains[index], eps, norm)):
            return reason
    return None


def _rotary_outputs(heads: Sequence[Tensor]) -> list[Tensor]:
    """Both in the memory order of the first, so that they share their walk over cos and sin."""
    return [empty_in_order_of(heads[0], heads[0].shape[-1], x.shape[:-1]) for x in heads]


def _prepare_rotary(*outs: Tensor, heads: Sequence[Tensor], **named: Any) -> Launcher:
    from fxsurgery.kernels.rowwise import rope

    how = rope.Turning(*map(named.__getitem__, rope.Turning._fields))
    given, gains = (*outs, *heads, named["cos"], named["sin"]), named["gains"]

    def arrange(*tensors: Tensor) -> tuple[Tensor, ...]:
        return *tensors[: len(given)], *(gain.contiguous() for gain in tensors[len(given) :])

    return rearranging(
        arrange, lambda *_: rope.prepare(how, outs, heads, *given[-2:]), *given, *gains
    )


rotary = define_op(
    "rotary",
    _rotary_reference,
    check=_check_rotary,
    outputs=_rotary_outputs,
    prepare=_prepare_rotary,
    kernel_file="rowwise/rope.py",
)
