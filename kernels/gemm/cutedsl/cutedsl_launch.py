"""Launches the CuTeDSL product. CuTeDSL is imported only when it is needed."""

from __future__ import annotations

import array
import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...launch import Bound, Launcher, current_stream, is_hopper, multiprocessors
from ..generated import load
from .cutedsl_plan import (
    HALVES,
    SHALLOW,
    Plan,
    Signature,
    choose_grid,
    choose_plan,
    fastest_columns,
)

_MANY_ROWS = 1 << 20
_STORABLE = (*HALVES, torch.float32, torch.bool)


@functools.cache
def _is_installed() -> bool:
    # NVIDIA's older Python interface is also called cutlass.
    return all(map(importlib.util.find_spec, ("cutlass", "cutlass.cute")))


def check_operands(
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: Sequence[str],
    out_dtypes: Sequence[torch.dtype],
    gated: bool,
) -> str | None:
    """Why this kernel cannot compute the product, or None. The tensors may be fake."""
    if x.dtype not in HALVES or weight.dtype != x.dtype:
        return f"CuTeDSL multiplies bfloat16 or float16, not {x.dtype} by {weight.dtype}"
    for dtype in (*(tensor.dtype for tensor in inputs), *out_dtypes):
        if dtype not in _STORABLE:
            return f"a CuTeDSL epilogue cannot read or write {dtype}"
    n, k = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    if n % 8 or k % 8:
        return f"CuTeDSL needs N and K to be multiples of 8, and they are {n} and {k}"
    if not _is_installed():
        return "CuTeDSL is not installed: pip install 'fxsurgery[cutedsl]'"
    if torch.cuda.is_available():
        device = x.device if x.is_cuda else torch.device("cuda", torch.cuda.current_device())
        if not is_hopper(device):
            return (
                f"the CuTeDSL kernel needs a Hopper GPU, not {torch.cuda.get_device_name(device)}"
            )
    return None


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: Sequence[str],
    gated: bool,
    source: str,
) -> Launcher:
    """A ``Launcher`` of x, the weight, the outputs and the inputs, in that order.

    It applies the function ``epilogue`` of ``source`` to ``x @ weight.T``. The operands must have
    passed ``check_operands``, no size may be 0, and every row must be dense and start on a 16-byte
    boundary. A gated weight is its two halves, one above the other.
    """
    read, written = (tuple(each.dtype for each in some) for some in (inputs, outputs))
    # Half of 160 is no number of subtiles, and a shallow product is too slow to compile for each M.
    shallow = weight.shape[1] <= SHALLOW
    follows_m = not (gated or shallow)
    m, processors = len(x) if follows_m else _MANY_ROWS, multiprocessors(x.device)
    _, columns = fastest_columns(m, len(weight), follows_m, processors)
    signature = Signature(x.dtype, gated, tuple(kinds), read, written, columns, shallow)
    device = x.device.index
    plan, run = _compiled(signature, source, device)
    (m, k), n = x.shape, outputs[0].shape[1]
    sizes = (*choose_grid(plan, m, n, processors), m, n, k)

    # Each of the kernel's tensors: its place among the arguments, its offset and its row stride.
    # A lone row's stride can be anything, and TMA would still check it.
    layouts = [(0, 0, x.stride(0) if m > 1 else k)]
    for half in range(plan.halves):
        layouts.append((1, half * n * weight.stride(0) * weight.itemsize, weight.stride(0)))
    for place, tensor in (*enumerate(inputs, 2 + len(outputs)), *enumerate(outputs, 2)):
        layouts.append((place, 0, tensor.stride(0) if m > 1 else n))

    return _Launch(run, device, sizes, layouts)


@dataclass(frozen=True)
class _Launch:
    """The kernel takes one table of sizes, addresses and strides."""

    run: Any
    device: int
    sizes: tuple[int, ...]
    layouts: list[tuple[int, int, int]]

    def __call__(self, *tensors: Tensor) -> None:
        self.bind(*tensors)()

    def bind(self, *tensors: Tensor) -> Bound:
        from cuda.bindings.driver import CUstream
        from cutlass import Int64
        from cutlass.cute.runtime import make_ptr

        table = array.array("q", self.sizes)
        for place, offset, stride in self.layouts:
            table.extend((tensors[place].data_ptr() + offset, stride))
        given = make_ptr(Int64, table.buffer_info()[0]), CUstream(current_stream(self.device))
        pointers, adapted = self.run.generate_execution_args(*given)
        # The pointers lead into `kept`. CuTeDSL 4.3 appends to the list that it is given.
        return lambda kept=(table, given, adapted): self.run.run_compiled_program(list(pointers))  # type: ignore[misc]


@functools.cache
def _compiled(signature: Signature, source: str, device: int) -> tuple[Plan, Any]:
    from .cutedsl_cache import load_or_compile

    plan = choose_plan(signature, load(source).SMALL)
    return plan, load_or_compile(plan, source).to(device)
