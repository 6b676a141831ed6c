"""How a quantised weight is stored, and ``dequantize``, which gives it back.

``codes`` is [..., channels, bytes], in blocks of 16 bytes. Its dtype is the format: int8, FP8 e4m3,
or uint8 for int4, where byte ``i`` of a block has term ``i`` in its low half and term ``16 + i`` in
its high one. ``scales`` is [..., channels, groups, 1], or for int4 [..., channels, groups, 2] with
a whole zero point from 0 to 15 after each scale. It has the weight's dtype. A weight is
``(code - zero) * scale``, and terms past the weight's width are padding.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsurgery.kernels.launch import Launcher, do_nothing, rearranging
from fxsurgery.ops.definition import define_op
from fxsurgery.ops.preconditions import ADA, AMPERE, check_device, check_floats, known, same_shape

BLOCK_BYTES = 16
GROUPS = (32, 64, 128)
CODES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}


class Packed(NamedTuple):
    """A quantised weight, as tensors or as their nodes."""

    codes: Any
    scales: Any


def terms_in(codes: Tensor) -> Any:
    return codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)


def unpacked(codes: Tensor, scales: Tensor, width: Any) -> Tensor:
    """The weight in float32, or in float64 if the scales are."""
    wide = torch.promote_types(scales.dtype, torch.float32)
    scales = scales.to(wide)
    if codes.dtype == torch.uint8:
        blocks = codes.unflatten(-1, (-1, BLOCK_BYTES))
        steps = torch.cat([blocks & 15, blocks // 16], -1).to(wide).flatten(-2)
        steps = steps.unflatten(-1, (scales.shape[-2], -1)) - scales[..., 1:]
    else:
        steps = codes.to(wide).unflatten(-1, (scales.shape[-2], -1))
    return (steps * scales[..., :1]).flatten(-2)[..., :width]


def check_packed(codes: Tensor, scales: Tensor, width: Any, rank: int | None = None) -> str | None:
    if codes.dtype not in CODES.values():
        return f"the codes are {codes.dtype}, not int8, FP8 e4m3, or uint8 for int4"
    shapes = f"codes {list(codes.shape)} and scales {list(scales.shape)}"
    if codes.dim() < 2 or codes.dim() != (rank or codes.dim()) or scales.dim() != codes.dim() + 1:
        return f"{shapes} have the wrong number of axes"
    groups, terms = scales.shape[-2], terms_in(codes)
    expected = (*codes.shape[:-1], groups, 2 if codes.dtype == torch.uint8 else 1)
    grouped = known(groups == 1) or any(known(groups * size == terms) for size in GROUPS)
    if not (
        same_shape(scales.shape, expected) and grouped and known(codes.shape[-1] % BLOCK_BYTES == 0)
    ):
        return f"{shapes} are not one packed weight"
    if not (known(width > 0) and known(width <= terms)):
        return f"the codes hold {terms} terms for each channel, where {width} are needed"
    needs = ADA if codes.dtype == torch.float8_e4m3fn else AMPERE
    return check_floats(scales=scales) or check_device(codes, scales, needs=needs)


def _reference(codes: Tensor, scales: Tensor, width: int) -> Tensor:
    return unpacked(codes, scales, width).to(scales.dtype)


def prepare_dequantize(out: Tensor, codes: Tensor, scales: Tensor) -> Launcher:
    from fxsurgery.kernels.gemm import unpacking

    def arrange(out: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        return out.flatten(0, -2), codes.contiguous(), scales.contiguous()

    if out.numel() == 0:
        return do_nothing
    return rearranging(arrange, unpacking.prepare, out, codes, scales)


dequantize = define_op(
    "dequantize",
    _reference,
    check=lambda codes, scales, width: check_packed(codes, scales, width),
    outputs=lambda scales, width: scales.new_empty((*scales.shape[:-2], width)),
    prepare=prepare_dequantize,
    kernel_file="gemm/unpacking.py",
)
