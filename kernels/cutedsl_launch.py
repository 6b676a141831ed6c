"""Compiles and launches the CuTeDSL product. CuTeDSL is imported only when it is needed."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .cutedsl_plan import HALVES, ROWS, Plan, Signature, choose_plan
from .generated import load
from .launch import ceil_div, is_hopper, multiprocessors

_STORABLE = (*HALVES, torch.float32, torch.bool)


@functools.cache
def _is_installed() -> bool:
    # NVIDIA's older Python interface is also called cutlass.
    return all(map(importlib.util.find_spec, ("cutlass", "cutlass.cute")))


def unfit(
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
    signature = _signature(x, inputs, kinds, out_dtypes, gated)
    for dtype in (*signature.input_dtypes, *out_dtypes):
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


def gemm(
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: Sequence[str],
    gated: bool,
    source: str,
) -> None:
    """Fill ``outputs`` with the function ``epilogue`` of ``source``, applied to ``x @ weight.T``.

    ``unfit`` must have accepted the arguments, no size may be 0, and every row must be dense and
    start on a 16-byte boundary. A gated weight is its two halves, one above the other.
    """
    signature = _signature(x, inputs, kinds, [output.dtype for output in outputs], gated)
    _launcher(signature, source, x.device)(outputs, x, weight, inputs)


def _signature(
    x: Tensor,
    inputs: Sequence[Tensor],
    kinds: Sequence[str],
    out_dtypes: Sequence[torch.dtype],
    gated: bool,
) -> Signature:
    dtypes = tuple([tensor.dtype for tensor in inputs])
    return Signature(x.dtype, gated, tuple(kinds), dtypes, tuple(out_dtypes))


class _Words:
    """Integers as one argument of a compiled function, far cheaper than a CuTe tensor each."""

    def __init__(self, values: Sequence[int]) -> None:
        self.array = (ctypes.c_int64 * len(values))(*values)

    def __c_pointers__(self) -> list[int]:
        start = ctypes.addressof(self.array)
        return list(range(start, start + 8 * len(self.array), 8))

    def __get_mlir_types__(self) -> list[Any]:
        from cutlass import Int64

        return [Int64.mlir_type] * len(self.array)

    def __new_from_mlir_values__(self, values: Sequence[Any]) -> list[Any]:
        from cutlass import Int64

        return [Int64(value) for value in values]


def compile_plan(plan: Plan, source: str) -> Any:
    """CuTeDSL's compiled function. Recent releases need no GPU for this."""
    import cutlass.cute as cute
    from cuda.bindings.driver import CUstream

    from .cutedsl_gemm import launch

    tensors = 1 + plan.halves + len(plan.signature.kinds) + len(plan.signature.output_dtypes)
    words = _Words([0] * (4 + 2 * tensors))
    return cute.compile(launch, plan, load(source).epilogue, words, CUstream(0))


@functools.cache
def _launcher(signature: Signature, source: str, device: torch.device) -> Callable[..., None]:
    return launcher(choose_plan(signature), source, device)


def launcher(plan: Plan, source: str, device: torch.device) -> Callable[..., None]:
    from cuda.bindings.driver import CUstream

    run, gated = compile_plan(plan, source).to(device.index), plan.signature.gated
    rows, columns = ROWS * plan.cluster[0], plan.width * plan.cluster[1]
    most = multiprocessors(device) // plan.blocks

    def launch(
        outputs: Sequence[Tensor], x: Tensor, weight: Tensor, inputs: Sequence[Tensor]
    ) -> None:
        (m, k), n = x.shape, outputs[0].shape[1]
        start, stride = weight.data_ptr(), weight.stride(0)
        words = [min(most, ceil_div(m, rows) * ceil_div(n, columns)), m, n, k]
        # A lone row's stride can be anything, and TMA would still check it.
        words += (x.data_ptr(), x.stride(0) if m > 1 else k, start, stride)
        if gated:
            words += (start + n * stride * weight.itemsize, stride)
        for tensor in (*inputs, *outputs):
            words += (tensor.data_ptr(), tensor.stride(0) if m > 1 else n)
        # The public way to the stream builds an object, which takes a few microseconds.
        run(_Words(words), CUstream(torch._C._cuda_getCurrentRawStream(device.index)))

    return launch
