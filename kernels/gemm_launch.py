"""Launch the Triton product of ``gemm.py`` around a generated epilogue."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known
from triton.tools.tensor_descriptor import TensorDescriptor

from .gemm_tiles import Tile, hopper_tile, portable_tile
from .generated import load
from .launch import Launch, ceil_div, is_aligned, is_hopper, is_tracing, multiprocessors, remembered

FLOAT32_PRECISION = "bf16x6"

# Triton takes no descriptor inside a tuple, so each epilogue gets a kernel with a parameter for
# each tensor. The first is unused: Launch asks it for the device, which a descriptor cannot tell.
_ENTRY = """

from fxsurgery.kernels.gemm import multiply


@triton.jit(do_not_specialize=["rows"])
def linear_epilogue(located, x, weight, {outputs}{inputs}{steps}{sizes}, {declared}):
    multiply(
        epilogue, {kinds}, {parts}, x, weight, ({outputs}), ({inputs}), ({steps}),
        {sizes}, {options},
    )
"""
_SIZES = "rows, columns, terms, x_step, weight_step, weight_term_step"
_OPTIONS = ("ROWS", "COLUMNS", "TERMS", "PIECES", "PERSISTENT", "PRECISION", "FAST", "TRANSPOSED")


def gemm(
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
    fast_accum: bool = True,
) -> None:
    """Fill the contiguous [M, N] outputs. The last stride of ``x`` and of each input is 1."""
    (rows, columns), parts = outputs[0].shape, 1 + gated
    fast = fast_accum or x.itemsize > 1
    transposed = weight.stride(1) != 1 and not gated and x.itemsize == 2
    stored = weight.t() if transposed else weight
    tensors: list[Any] = [x, weight, *outputs, *inputs]
    may_use_tma = is_hopper(x.device) and not is_tracing() and x.itemsize < 4
    if may_use_tma and _suits_tma(x) and _suits_tma(stored):
        by_tma = [each.dim() == 2 and _suits_tma(each) for each in tensors[2:]]
        # What goes by pointer changes its layout in shared memory, as float32.
        staged = [
            each.itemsize if tma else 4 * (each.dim() == 2)
            for each, tma in zip(tensors[2:], by_tma, strict=True)
        ]
        read, written = sum(staged[len(outputs) :]), sum(staged[: len(outputs)])
        tile = _hopper_tile(rows, columns, parts, multiprocessors(x.device), fast, read, written)
        width, depth = tile.columns // parts, tile.term_bytes // x.itemsize
        block = [depth, width] if transposed else [width, depth]
        if gated:
            stored, block = weight.unflatten(0, (2, columns)), [2, *block]
        tensors[0] = TensorDescriptor.from_tensor(x, [tile.rows, depth])
        tensors[1] = TensorDescriptor.from_tensor(stored, block)
        for index, tma in enumerate(by_tma, 2):
            if tma:
                piece = [tile.rows, tile.piece]
                tensors[index] = TensorDescriptor.from_tensor(tensors[index], piece)
    else:
        tile = portable_tile(known(rows <= 64), x.itemsize)

    steps = [each.stride(0) if each.dim() == 2 else 0 for each in inputs]
    sizes = (*steps, rows, columns, x.shape[1], x.stride(0), *weight.stride())
    kernel = _entry(source, kinds, len(outputs), parts)
    described = tuple([each.base.dtype for each in tensors if type(each) is TensorDescriptor])
    _plan(kernel, sizes, tile, parts, fast, transposed, x.dtype, x.device, described)(x, *tensors)


_hopper_tile = remembered(hopper_tile)


@functools.cache
def _entry(source: str, kinds: tuple[str, ...], outputs: int, parts: int) -> Any:
    def names(prefix: str, count: int) -> str:
        return "".join(f"{prefix}{index}, " for index in range(count))

    entry = _ENTRY.format(
        outputs=names("output", outputs),
        inputs=names("input", len(kinds)),
        steps=names("step", len(kinds)),
        kinds=kinds,
        parts=parts,
        sizes=_SIZES,
        options=", ".join(_OPTIONS),
        declared=", ".join(f"{option}: tl.constexpr" for option in _OPTIONS),
    )
    return load(source + entry).linear_epilogue


@remembered
def _plan(
    kernel: Any,
    sizes: tuple[Any, ...],
    tile: Tile,
    parts: int,
    fast: bool,
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
    described: tuple[torch.dtype, ...],  # Only a key: a Launch does not tell descriptors apart.
) -> Launch:
    (rows, columns), width = sizes[-6:-4], tile.columns // parts
    programs = ceil_div(rows, tile.rows) * ceil_div(columns, width)
    return Launch(
        kernel, (min(programs, multiprocessors(device)) if tile.persistent else programs,), *sizes,
        tile.rows, width, tile.term_bytes // dtype.itemsize, max(width // tile.piece, 1),
        tile.persistent, FLOAT32_PRECISION if dtype == torch.float32 else None, fast, transposed,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _suits_tma(matrix: Tensor) -> bool:
    step = matrix.stride(0) * matrix.itemsize
    dense = matrix.stride(1) == 1 and step > 0 and step % 16 == 0 and matrix.shape[1] > 0
    return dense and matrix.dtype != torch.bool and is_aligned(matrix)
