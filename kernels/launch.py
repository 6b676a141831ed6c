"""The one place where kernels are launched, and what launchers ask about the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

Plan = TypeVar("Plan")
Sizes = Sequence[Any]  # of int, or of SymInt while tracing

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


class Launch:
    """A kernel with everything fixed but its tensors, which come first in its signature."""

    def __init__(self, kernel: Any, grid: Sizes, *scalars: Any, **options: Any) -> None:
        self.kernel, self.scalars, self.options = kernel, scalars, options
        self.grid = (*grid, 1, 1)[:3]
        self._runners: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Any) -> None:
        if _TRACING.get():
            # Inductor would take other options for arguments of the kernel.
            options = {k: v for k, v in self.options.items() if k in ("num_warps", "num_stages")}
            torch.library.wrap_triton(self.kernel)[self.grid](*tensors, *self.scalars, **options)
            return
        device = tensors[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(*tensors)
            return
        arguments, kinds = list(tensors), [device]
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor):
                arguments[index] = address = tensor.data_ptr()
                kinds += (index, tensor.dtype, address % 16)
        # Triton specialises on no more than this, and takes several times as long to find it out.
        key = tuple(kinds)
        if runner := self._runners.get(key):
            runner(*arguments, *self.scalars)
        elif compiled := self.kernel[self.grid](*tensors, *self.scalars, **self.options):
            self._runners[key] = compiled[self.grid]  # the interpreter returns nothing


def remembered(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Cache a function from sizes and options to launches. Symbolic sizes bypass the cache."""
    cached = functools.lru_cache(maxsize=1024)(plan)
    return functools.wraps(plan)(lambda *args: (plan if _TRACING.get() else cached)(*args))


def broadcast_steps(shape: Sizes, strides: Sizes, rank: int) -> tuple[Any, ...]:
    """The strides of a tensor broadcast to ``rank`` dimensions."""
    steps = [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(steps)) + tuple(steps)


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


def ceil_div(size: Any, step: Any) -> Any:
    return (size + step - 1) // step


def power_of_2(size: int) -> int:
    """The least power of two that is at least ``size``."""
    return 1 << max(int(size) - 1, 0).bit_length()
