"""Launch the Triton product of ``matmul.py`` around a generated epilogue."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Launcher,
    Passing,
    ceil_div,
    describing,
    is_aligned,
    is_hopper,
    is_tracing,
    multiprocessors,
)
from . import split_terms
from .gemm_tiles import hopper_tile, portable_tile
from .generated import load_with

# Triton takes no descriptor inside a tuple, so each epilogue gets a kernel with a parameter for
# each tensor.
_ENTRY = """

from fxsurgery.kernels.gemm.matmul import multiply


@triton.jit(do_not_specialize=["rows"])
def linear_epilogue(x, weight, {outputs}{inputs}{steps}{sizes}, {declared}):
    multiply(
        epilogue, {kinds}, {parts}, x, weight, ({outputs}), ({inputs}), ({steps}),
        {sizes}, {options},
    )
"""
_SIZES = "rows, columns, terms, x_step, weight_step, weight_term_step"
_OPTIONS = "ROWS COLUMNS TERMS PIECES PERSISTENT PRECISION FAST TRANSPOSED"


def prepare(
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: tuple[str, ...],
    gated: bool,
    source: str,
    fast_accum: bool = True,
) -> Launcher:
    """A ``Launcher`` of x, the weight, the contiguous [M, N] outputs and the inputs, in that order.

    The last stride of ``x`` and of each input is 1.
    """
    (rows, columns), parts = outputs[0].shape, 1 + gated
    fast = fast_accum or x.itemsize > 1
    if (shares := split_terms.shares_for(x, weight)) > 1:
        return split_terms.prepare(shares, outputs, x, weight, inputs, kinds, source, fast)
    transposed = weight.stride(1) != 1 and not gated and x.itemsize == 2
    stored = weight.t() if transposed else weight
    matrices, blocks = [*outputs, *inputs], {}
    may_use_tma = is_hopper(x.device) and not is_tracing() and x.itemsize < 4
    if may_use_tma and _suits_tma(x) and _suits_tma(stored):
        by_tma = [each.dim() == 2 and _suits_tma(each) for each in matrices]
        # What goes by pointer changes its layout in shared memory, as float32.
        staged = [
            each.itemsize if tma else 4 * (each.dim() == 2)
            for each, tma in zip(matrices, by_tma, strict=True)
        ]
        read, written = sum(staged[len(outputs) :]), sum(staged[: len(outputs)])
        tile = hopper_tile(rows, columns, parts, multiprocessors(x.device), fast, read, written)
        width, depth = tile.columns // parts, tile.term_bytes // x.itemsize
        block = [depth, width] if transposed else [width, depth]
        if gated:
            stored, block = weight.unflatten(0, (2, columns)), [2, *block]
        blocks = {0: [tile.rows, depth], 1: block}
        blocks |= {at: [tile.rows, tile.piece] for at, tma in enumerate(by_tma, 2) if tma}
    else:
        tile = portable_tile(known(rows <= 64), x.itemsize)

    width = tile.columns // parts
    programs = ceil_div(rows, tile.rows) * ceil_div(columns, width)
    counts = {"outputs": len(outputs), "inputs": len(kinds), "steps": len(kinds)}
    entry = load_with(source, _ENTRY, _OPTIONS, counts, kinds=kinds, parts=parts, sizes=_SIZES)
    launch = Launch(
        entry.linear_epilogue,
        (min(programs, multiprocessors(x.device)) if tile.persistent else programs,),
        *(each.stride(0) if each.dim() == 2 else 0 for each in inputs),
        rows, columns, x.shape[1], x.stride(0), *weight.stride(),
        tile.rows, width, tile.term_bytes // x.itemsize, max(width // tile.piece, 1),
        tile.persistent, FLOAT32_PRECISION if x.dtype == torch.float32 else None, fast, transposed,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return Passing(describing((x, stored, *matrices), blocks), launch)


def _suits_tma(matrix: Tensor) -> bool:
    step = matrix.stride(0) * matrix.itemsize
    dense = matrix.stride(1) == 1 and step > 0 and step % 16 == 0 and matrix.shape[1] > 0
    return dense and matrix.dtype != torch.bool and is_aligned(matrix)
