"""The one place where kernels are launched, and what launchers ask about the device.

A launcher's ``prepare`` decides everything that follows from its operands' sizes, strides, dtypes
and alignment, and returns a ``Fill``. That takes any tensors which agree with them in all four, and
reads only their addresses, so a call costs the host little more than the launch itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Fill = Callable[..., None]
Sizes = Sequence[Any]  # of int, or of SymInt while tracing

# Six bfloat16 products stand for one of float32: as accurate, and on the tensor cores.
FLOAT32_PRECISION = "bf16x6"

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


def current_stream(device: int) -> int:
    # The public way builds an object, which takes a few microseconds.
    return torch._C._cuda_getCurrentRawStream(device)


class Launch:
    """A kernel with everything fixed but its tensors, which come first in its signature.

    It keeps the code that Triton chose for the first call, so dtypes and alignment must not change.
    """

    def __init__(self, kernel: Any, grid: Sizes, *scalars: Any, **options: Any) -> None:
        self.kernel, self.scalars, self.options = kernel, scalars, options
        self.grid = (*grid, 1, 1)[:3]
        self._again: Fill | None = None

    def __call__(self, *tensors: Any) -> None:
        if self._again is not None:
            self._again(tensors)
        elif _TRACING.get():
            # Inductor would take other options for arguments of the kernel.
            options = {k: v for k, v in self.options.items() if k in ("num_warps", "num_stages")}
            torch.library.wrap_triton(self.kernel)[self.grid](*tensors, *self.scalars, **options)
        elif compiled := self.kernel[self.grid](*tensors, *self.scalars, **self.options):
            self._again = self._repeater(compiled, tensors)  # The interpreter returns nothing.

    def _repeater(self, compiled: Any, example: Sequence[Any]) -> Fill:
        from triton import knobs

        grid, scalars, device = self.grid, self.scalars, torch.cuda.current_device()
        run, watched, runtime = compiled.run, compiled[grid], knobs.runtime
        unwatched = (compiled.function, compiled.packed_metadata, None, None, None)
        # Given a tensor and not its address, Triton asks the driver whose memory it is.
        pointers = [index for index, each in enumerate(example) if isinstance(each, Tensor)]

        def again(tensors: Sequence[Any]) -> None:
            arguments = [*tensors, *scalars]
            for index in pointers:
                arguments[index] = arguments[index].data_ptr()
            hook = runtime.launch_enter_hook
            if getattr(hook, "calls", hook):  # A profiler such as Proton is listening.
                watched(*arguments)
            else:
                run(*grid, current_stream(device), *unwatched, *arguments)

        return again


def do_nothing(*_: Any) -> None:
    """The ``Fill`` of an empty result."""


def rearranging(
    arrange: Callable[..., Sequence[Any]], prepare: Callable[..., Fill], *tensors: Any
) -> Fill:
    """Prepare for ``arrange(*tensors)``. Where that gives views, later calls need not make them."""
    arranged = arrange(*tensors)
    fill = prepare(*arranged)
    if not _TRACING.get() and all(
        new is old or new.data_ptr() == old.data_ptr()
        for new, old in zip(arranged, tensors, strict=True)
    ):
        return fill
    return lambda *given: fill(*arrange(*given))


def allocator(example: Tensor) -> Callable[[], Tensor]:
    """Makes new tensors with the sizes, strides, dtype and device of ``example``."""
    layout = tuple(example.shape), example.stride()
    # In deterministic mode PyTorch fills new memory, which the shortcut would not.
    if example.is_cuda and not (_TRACING.get() or torch.are_deterministic_algorithms_enabled()):
        # As Inductor's own code does: it passes by the dispatcher, and uses the current device.
        guards: Any = torch._C._dynamo.guards
        return functools.partial(guards._empty_strided_cuda, *layout, example.dtype)
    return functools.partial(
        torch.empty_strided, *layout, dtype=example.dtype, device=example.device
    )


def filling(example: Tensor, fill: Fill) -> Callable[..., Tensor]:
    """A function of the operands that returns a new tensor like ``example``, filled."""
    new = allocator(example)

    def run(*operands: Any) -> Tensor:
        fill(out := new(), *operands)
        return out

    return run


def through_dense(prepare: Callable[..., Fill], out: Tensor, *operands: Any) -> Fill:
    """Fill a contiguous tensor in place of ``out``, and copy that."""
    dense = out.new_empty(out.shape)
    run = filling(dense, prepare(dense, *operands))

    def fill(out: Tensor, *operands: Any) -> None:
        out.copy_(run(*operands))

    return fill


def describer(example: Tensor, block: Sequence[int]) -> Callable[[Tensor], Any]:
    """Makes TMA descriptors that read a tensor's memory as ``example`` reads its own."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    fields = {**vars(TensorDescriptor.from_tensor(example, list(block))), "base": None}

    def describe(tensor: Tensor) -> Any:
        descriptor = object.__new__(TensorDescriptor)  # Its checks have passed on the example.
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return describe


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
