"""``hadamard``: an orthogonal map that spreads each term over its block, and is its own inverse."""

from __future__ import annotations

import torch
from torch import Tensor

from fxsurgery.kernels.launch import Launcher, do_nothing
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.preconditions import check_device, check_rows, known

BLOCKS = (2, 4, 8, 16, 32, 64, 128)


def _reference(x: Tensor, block: int) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    values = x.to(wide).unflatten(-1, (x.shape[-1] // block, block)) * block**-0.5
    for _ in range(block.bit_length() - 1):
        even, odd = values[..., 0::2], values[..., 1::2]
        values = torch.cat([even + odd, even - odd], -1)
    return values.flatten(-2).to(x.dtype)


def _check(x: Tensor, block: int) -> str | None:
    if not isinstance(block, int) or block not in BLOCKS:
        return f"block is {block}, not a power of two from 2 to {BLOCKS[-1]}"
    if x.dim() and not known(x.shape[-1] % block == 0):
        return f"rows of {x.shape[-1]} terms are not known to fall into blocks of {block}"
    return check_rows(x=x) or check_device(x)


def _prepare(out: Tensor, x: Tensor, block: int) -> Launcher:
    from fxsurgery.kernels.rowwise import hadamard

    return do_nothing if known(out.numel() == 0) else hadamard.prepare(block, out, x)


hadamard = define_op(
    "hadamard",
    _reference,
    check=_check,
    outputs=lambda x: x.new_empty(x.shape),
    prepare=_prepare,
    kernel_file="rowwise/hadamard.py",
)
