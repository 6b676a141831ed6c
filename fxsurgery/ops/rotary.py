"""``rope``: rotary position embedding in the rotate-half convention."""

from __future__ import annotations

import torch
from torch import Tensor

from fxsurgery.kernels.launch import filling
from fxsurgery.ops.launching import Run, define_builtin
from fxsurgery.ops.layout import empty_in_order_of
from fxsurgery.ops.preconditions import broadcasts_to, device_unfit, known, rows_unfit

MAX_HEAD_SIZE = 1024


def rope_unfit(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """Why ``rope`` cannot take these operands, or None if it can."""
    if reason := rows_unfit(x=x) or rows_unfit(cos=cos, sin=sin):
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
    return device_unfit(x, cos, sin)


def _reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def _fake(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return empty_in_order_of(x, x.shape[-1])


def _prepare(x: Tensor, cos: Tensor, sin: Tensor) -> Run:
    from fxsurgery.kernels import rope

    out = _fake(x, cos, sin)
    return filling(out, rope.prepare(out, x, cos, sin))


rope = define_builtin(
    "rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    reference=_reference,
    unfit=rope_unfit,
    prepare=_prepare,
    fake=_fake,
    kernel_file="rope.py",
)
