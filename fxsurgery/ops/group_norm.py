"""GroupNorm with the SiLU after it, as the convolutional blocks of diffusion models have them."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fxsurgery.kernels.launch import Launcher
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.operands import Bias, Weight
from fxsurgery.ops.preconditions import check_device, check_floats, known, same_shape


def _reference(
    x: Tensor, weight: Weight | None, bias: Bias | None, groups: int, eps: float
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias = (None if vector is None else vector.to(wide) for vector in (weight, bias))
    return F.silu(torch.group_norm(x.to(wide), groups, weight, bias, eps).to(x.dtype))


def _check(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> str | None:
    if x.dim() < 2:
        return f"x has shape {list(x.shape)}, and no axis of channels after the batch"
    if not (isinstance(groups, int) and groups > 0 and known(x.shape[1] % groups == 0)):
        return f"the {x.shape[1]} channels are not known to fall into {groups} groups"
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and not same_shape(vector.shape, x.shape[1:2]):
            return f"the {name} has shape {list(vector.shape)}, not [{x.shape[1]}]"
    if not (isinstance(eps, int | float) and math.isfinite(eps)):
        return f"eps is {eps}, not a finite constant"
    return check_floats(x=x, weight=weight, bias=bias) or check_device(x, weight, bias)


def _outputs(x: Tensor) -> Tensor:
    """Channels stay last if they are."""
    if x.dim() > 2 and known(x.stride(1) == 1) and not known(x.shape[1] == 1):
        return x.new_empty(x.movedim(1, -1).shape).movedim(-1, 1)
    return x.new_empty(x.shape)


def _prepare(
    out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Launcher:
    from fxsurgery.kernels.rowwise import group_norm

    return group_norm.prepare(groups, eps, out, x, weight, bias)


group_norm_silu = define_op(
    "group_norm_silu",
    _reference,
    check=_check,
    outputs=_outputs,
    prepare=_prepare,
    kernel_file="rowwise/group_norm.py",
)
