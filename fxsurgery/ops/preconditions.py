"""Pieces of the operators' checks. Each gives a reason or None, and none adds a shape guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from fxsurgery.errors import SurgeryError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
AMPERE = (8, 0)
ADA = (8, 9)


class OperandError(SurgeryError):
    """An operator was given arguments that it does not support."""


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(known(m == n) for m, n in zip(a, b, strict=True))


def broadcasts_to(shape: Sequence[Any], target: Sequence[Any]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(known(m == 1) or known(m == n) for m, n in pairs)


def check_floats(**tensors: Tensor | None) -> str | None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            return f"{name} is {tensor.dtype}; the kernel takes bfloat16, float16 or float32"
    return None


def check_rows(**tensors: Tensor | None) -> str | None:
    """Floating tensors of one shape and dtype, with a last dimension to work along."""
    (first_name, first), *others = ((n, t) for n, t in tensors.items() if t is not None)
    if first.dim() == 0:
        return f"{first_name} has no dimensions; the kernel works along the last one"
    for name, other in others:
        if other.dtype != first.dtype:
            return f"{first_name} is {first.dtype} but {name} is {other.dtype}"
        if not same_shape(first.shape, other.shape):
            return f"{first_name} has shape {list(first.shape)} but {name} has {list(other.shape)}"
    return check_floats(**{first_name: first})


def check_choice(what: str, given: str, choices: Sequence[str]) -> str | None:
    return None if given in choices else f"{what} is {given!r}; use one of {', '.join(choices)}"


def check_device(*tensors: Tensor | None, needs: tuple[int, int] = AMPERE) -> str | None:
    """One device, and a GPU new enough. A program on the CPU may yet move to this machine's GPU."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        return f"the operands are on different devices: {', '.join(sorted(map(str, devices)))}"
    if not torch.cuda.is_available():
        return None
    if torch.version.hip is not None:
        return "the kernels are written for NVIDIA GPUs, and this is a ROCm build of PyTorch"
    (device,) = devices
    has = torch.cuda.get_device_capability(device if device.type == "cuda" else None)
    if has < needs:
        return (
            f"the kernel needs compute capability {needs[0]}.{needs[1]}; "
            f"this GPU has {has[0]}.{has[1]}"
        )
    return None
