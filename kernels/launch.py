"""The one place where kernels are launched, and what launchers ask about the device."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_TRACING: ContextVar[bool] = ContextVar("tracing_kernels", default=False)


@contextmanager
def traceable() -> Iterator[None]:
    """Inside this, launchers take their portable path and PyTorch's tracers see each launch."""
    token = _TRACING.set(True)
    try:
        yield
    finally:
        _TRACING.reset(token)


def is_tracing() -> bool:
    return _TRACING.get()


def launch(kernel: Any, grid: tuple[Any, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Run ``kernel`` on the device of its first argument."""
    if _TRACING.get():
        # Inductor would take other options for arguments of the kernel.
        options = {name: options[name] for name in ("num_warps", "num_stages") if name in options}
        torch.library.wrap_triton(kernel)[grid](first, *args, **options)
    elif first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](first, *args, **options)
    else:
        kernel[grid](first, *args, **options)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 8  # Triton's interpreter: enough for work to be split as on a GPU
    return torch.cuda.get_device_properties(device).multi_processor_count


def is_aligned(tensor: Tensor) -> bool:
    """Whether the first element lies on a 16-byte boundary."""
    if _TRACING.get():
        return tensor.storage_offset() * tensor.itemsize % 16 == 0
    return tensor.data_ptr() % 16 == 0


# Triton's own cdiv and next_power_of_2 cost a microsecond each, and refuse symbolic sizes.
def ceil_div(size: Any, step: Any) -> Any:
    return (size + step - 1) // step


def power_of_2(size: int) -> int:
    """The least power of two that is at least ``size``."""
    return 1 << max(int(size) - 1, 0).bit_length()
