"""The one place where kernels are launched, and what launchers ask about the device.

A kernel's ``prepare`` decides everything that follows from its operands' sizes, strides, dtypes
and alignment, and returns a ``Launcher``. That takes any tensors which agree with them in all four,
and reads only their addresses. Bound to some addresses (``bind``), it is one call into C.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Launcher = Callable[..., None]
Bound = Callable[[], object]
Sizes = Sequence[Any]  # of int, or of SymInt while tracing

# Six bfloat16 products stand for one of float32: as accurate, and on the tensor cores.
FLOAT32_PRECISION = "bf16x6"

STALE = object()

_LAST_RELEASE_FOR_GLUON = (3, 9)
_THREAD = threading.local()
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


def is_profiled() -> bool:
    """Whether a profiler such as Proton is listening to Triton's launches."""
    knobs = sys.modules.get("triton.knobs")
    hook = knobs and knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


class Launch:
    """A kernel with everything fixed but its tensors, which come first in its signature.

    It keeps the code that Triton chose for the first call, so dtypes and alignment must not change.
    """

    def __init__(self, kernel: Any, grid: Sizes, *scalars: Any, **options: Any) -> None:
        self.kernel, self.scalars, self.options = kernel, scalars, options
        self.grid = (*grid, 1, 1)[:3]
        self._compiled: Any = None

    def __call__(self, *tensors: Any) -> None:
        if self._compiled is not None and not is_profiled():
            self._compiled.run(*self._arguments(tensors))
        elif _TRACING.get():
            # Inductor would take other options for arguments of the kernel.
            options = {k: v for k, v in self.options.items() if k in ("num_warps", "num_stages")}
            torch.library.wrap_triton(self.kernel)[self.grid](*tensors, *self.scalars, **options)
        elif compiled := self.kernel[self.grid](*tensors, *self.scalars, **self.options):
            self._device = torch.cuda.current_device()  # The interpreter returns nothing.
            self._compiled = compiled

    def bind(self, *tensors: Any) -> Bound | None:
        if self._compiled is None:
            return None
        return _innermost_call(self._compiled.run, self._arguments(tensors))

    def _arguments(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        compiled = self._compiled
        return (
            *self.grid, current_stream(self._device), compiled.function, compiled.packed_metadata,
            None, None, None,
            # Given a tensor and not its address, Triton asks the driver whose memory it is.
            *[each.data_ptr() if isinstance(each, Tensor) else each for each in tensors],
            *self.scalars,
        )  # fmt: skip


def _innermost_call(launcher: Any, arguments: Sequence[Any]) -> Bound | None:
    """The call into C that Triton's Python launcher would make, with TMA descriptors encoded.

    Its arguments differ between releases, so a copy of the launcher is run and its call caught.
    """
    per_launch_state = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if any(getattr(launcher, name, 0) for name in per_launch_state):
        return None
    caught: list[Bound] = []

    def catching(function: Any) -> Launcher:
        return lambda *args: caught.append(functools.partial(function, *args))

    spy, launch = copy.copy(launcher), getattr(launcher, "launch", None)
    if isinstance(launch, types.BuiltinFunctionType):
        spy.launch = catching(launch)
    elif isinstance(launch, types.FunctionType) and "launcher" in launch.__code__.co_freevars:
        cells = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))
        cells["launcher"] = types.CellType(catching(cells["launcher"].cell_contents))
        closure = tuple(cells.values())
        spy.launch = types.FunctionType(launch.__code__, launch.__globals__, closure=closure)
    else:
        return None
    spy(*arguments)
    return caught[0]


def bind(launcher: Launcher, *tensors: Any) -> Bound | None:
    """What a launcher that has run would do with these addresses, on the current stream.

    The result holds no tensor, and returns ``STALE`` if the launcher must be called after all.
    It is None where the launcher also calls PyTorch.
    """
    return launcher.bind(*tensors) if hasattr(launcher, "bind") else None


class Passing:
    """A launcher that gets ``arrange(*tensors)``: some of them, views of them or descriptors."""

    def __init__(self, arrange: Callable[..., Sequence[Any]], launcher: Launcher) -> None:
        self._arrange, self._launcher = arrange, launcher

    def __call__(self, *tensors: Any) -> None:
        self._launcher(*self._arrange(*tensors))

    def bind(self, *tensors: Any) -> Bound | None:
        return bind(self._launcher, *self._arrange(*tensors))


class ThroughScratch:
    """Launchers in turn, which take a new tensor like ``example`` before the given ones."""

    def __init__(self, example: Tensor, *launchers: Launcher) -> None:
        self._new, self._launchers = allocator(example), launchers

    def __call__(self, *tensors: Any) -> None:
        scratch = self._new()
        for launcher in self._launchers:
            launcher(scratch, *tensors)

    def bind(self, *tensors: Any) -> Bound | None:
        """The allocator is likely to give the same address each time."""
        new, scratch = self._new, self._new()
        bound = (bind(launcher, scratch, *tensors) for launcher in self._launchers)
        launches, address = list(filter(None, bound)), scratch.data_ptr()

        def launch() -> object:
            held = new()
            if held.data_ptr() != address or any(each() is STALE for each in launches):
                return STALE
            return None

        return launch if len(launches) == len(self._launchers) else None


def do_nothing(*_: Any) -> None:
    """The ``Launcher`` of an empty result."""


def rearranging(
    arrange: Callable[..., Sequence[Any]], prepare: Callable[..., Launcher], *tensors: Any
) -> Launcher:
    """Prepare for ``arrange(*tensors)``. Where that gives views, later calls need not make them."""
    arranged = arrange(*tensors)
    launcher = prepare(*arranged)
    if not _TRACING.get() and all(
        new is old or new.data_ptr() == old.data_ptr()
        for new, old in zip(arranged, tensors, strict=True)
    ):
        return launcher
    return lambda *given: launcher(*arrange(*given))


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


def through_dense(prepare: Callable[..., Launcher], out: Tensor, *operands: Any) -> Launcher:
    """Write a contiguous tensor in place of ``out``, and copy that."""
    example = out.new_empty(out.shape)
    new, launcher = allocator(example), prepare(example, *operands)

    def launch(out: Tensor, *operands: Any) -> None:
        launcher(dense := new(), *operands)
        out.copy_(dense)

    return launch


def _descriptor_factory(
    example: Tensor, block: Sequence[int], for_gluon: bool
) -> Callable[[Tensor], Any]:
    """Makes TMA descriptors that read a tensor's memory as ``example`` reads its own."""
    if for_gluon:
        from .gluon import descriptor_of

        first = descriptor_of(example, list(block))
    else:
        from triton.tools.tensor_descriptor import TensorDescriptor

        first = TensorDescriptor.from_tensor(example, list(block))
    kind, fields = type(first), {**vars(first), "base": None}

    def describe(tensor: Tensor) -> Any:
        if tensor.is_cuda and not hasattr(_THREAD, "has_context"):
            # Encoding a descriptor needs a context, which only a runtime call gives a new thread.
            _THREAD.has_context = torch.cuda.mem_get_info(tensor.device)
        descriptor = object.__new__(kind)  # Its checks have passed on the example.
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return describe


def describing(
    examples: Sequence[Tensor], blocks: Mapping[int, Sequence[int]], for_gluon: bool = False
) -> Callable[..., list[Any]]:
    """Puts a TMA descriptor in place of each tensor that has a block."""
    makers = {at: _descriptor_factory(examples[at], each, for_gluon) for at, each in blocks.items()}

    def described(*tensors: Any) -> list[Any]:
        given = list(tensors)
        for at, make in makers.items():
            given[at] = make(given[at])
        return given

    return described


def broadcast_steps(shape: Sizes, strides: Sizes, rank: int) -> tuple[Any, ...]:
    """The strides of a tensor broadcast to ``rank`` dimensions."""
    steps = [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
    return (0,) * (rank - len(steps)) + tuple(steps)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def can_use_gluon(device: torch.device) -> bool:
    """Gluon still changes, so later releases of Triton than we test get the plain kernels."""
    import triton

    release = tuple(map(int, triton.__version__.split(".")[:2]))
    return is_hopper(device) and not is_tracing() and release <= _LAST_RELEASE_FOR_GLUON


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
