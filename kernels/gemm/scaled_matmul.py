"""``(codes @ weight_codes.T) * scale * weight_scale + bias`` for FP8 and int8 codes.

On Hopper, aligned FP8 products with a bfloat16 result go to ``torch._scaled_mm``. The Triton
kernel takes everything that it would refuse: int8, other results, any size and any strides.
It takes small products too, since it costs the host a fifth as much.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..launch import (
    Launch,
    Launcher,
    ceil_div,
    do_nothing,
    is_aligned,
    is_hopper,
    is_tracing,
    rearranging,
)

# Rows, columns and terms of a tile, warps, stages.
HOPPER_TILE = (128, 128, 128, 8, 3)
PORTABLE_TILE = (64, 128, 64, 4, 3)
# Up to this many terms in a sum and elements in the result, a call of cuBLAS takes the host
# longer than the Triton kernel takes the GPU.
SMALL_TERMS, SMALL_OUTPUT = 512, 2**18


# fmt: off
@triton.jit(do_not_specialize=["row_count"])
def scaled_matmul_kernel(
    out, a, a_scale, b, b_scale, bias, row_count, column_count, term_count,
    a_row_step, a_step, b_row_step, b_step, a_scale_step, b_scale_step, bias_step,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, FAST: tl.constexpr,
):
    # fmt: on
    # Programs sweep bands of 8 row tiles, so that neighbours share operands in L2.
    per_band = 8 * tl.cdiv(column_count, COLUMNS)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(row_count, ROWS) - band * 8, 8)
    rows = (band * 8 + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_rows, in_columns = rows < row_count, columns < column_count

    a += rows * a_row_step
    b += columns * b_row_step
    sum_dtype: tl.constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((ROWS, COLUMNS), sum_dtype)
    for start in range(0, term_count, TERMS):
        terms = (start + tl.arange(0, TERMS)).to(tl.int64)
        across, down = terms[None, :], terms[:, None]
        left = tl.load(a + across * a_step, in_rows & (across < term_count), 0.0)
        right = tl.load(b + down * b_step, in_columns & (down < term_count), 0.0)
        total = tl.dot(
            left, right, total, max_num_imprecise_acc=None if FAST else TERMS, out_dtype=sum_dtype
        )

    result = total.to(tl.float32) * tl.load(a_scale + rows * a_scale_step, in_rows)
    result *= tl.load(b_scale + columns * b_scale_step, in_columns)
    if bias is not None:
        result += tl.load(bias + columns * bias_step, in_columns).to(tl.float32)
    out += rows * column_count + columns
    tl.store(out, result.to(out.dtype.element_ty), in_rows & in_columns)


def prepare(fast_accum: bool, out: Tensor, *operands: Any) -> Launcher:
    """The operands are the codes, their scale, the weight, its scale and the bias."""
    if out.numel() == 0:
        return do_nothing
    matrices = _as_matrices(out, *operands)[1:]
    if out.dtype == torch.bfloat16 and _suits_scaled_mm(*matrices):
        return _scaled_mm(fast_accum, *matrices)
    prepare_kernel = functools.partial(_prepare_kernel, fast_accum)
    return rearranging(_as_matrices, prepare_kernel, out, *operands)


def _as_matrices(
    out: Tensor, codes: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Any
) -> tuple[Any, ...]:
    codes = codes.reshape(math.prod(codes.shape[:-1]), codes.shape[-1])
    return out, codes, scale.reshape(-1, 1), weight, weight_scale.reshape(1, -1), bias


def _prepare_kernel(
    fast_accum: bool,
    out: Tensor,
    codes: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
) -> Launcher:
    (rows, terms), columns = codes.shape, weight.shape[0]
    *tile, warps, stages = HOPPER_TILE if is_hopper(out.device) else PORTABLE_TILE
    return Launch(
        scaled_matmul_kernel, (ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]),),
        rows, columns, terms, *codes.stride(), *weight.stride(),
        scale.expand(rows, 1).stride(0), weight_scale.expand(1, columns).stride(1),
        0 if bias is None else bias.stride(0), *tile, fast_accum,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _scaled_mm(
    fast_accum: bool,
    codes: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    _: Tensor | None,
) -> Launcher:
    (rows, terms), columns = codes.shape, weight.shape[0]
    # It takes one scale for each matrix, or one for each row and each column.
    down, across = (rows, columns) if scale.numel() > 1 or weight_scale.numel() > 1 else (1, 1)
    are_dense = _is_dense(scale, down, 1) and _is_dense(weight_scale, 1, across)

    def launch(out: Tensor, *operands: Any) -> None:
        codes, scale, weight, weight_scale, bias = operands
        scale, weight_scale = scale.reshape(-1, 1), weight_scale.reshape(1, -1)
        if not are_dense:
            scale = scale.expand(down, 1).clone()
            weight_scale = weight_scale.expand(1, across).clone()
        factors = codes.reshape(rows, terms), weight.t(), scale, weight_scale
        given = (*factors, bias, None, torch.bfloat16, fast_accum)
        if is_tracing():  # A compiler removes the copy, and need not know the out= form.
            out.copy_(torch._scaled_mm(*given).view(out.shape))
        else:
            torch._scaled_mm(*given, out=out.view(rows, columns))

    return launch


def _suits_scaled_mm(
    codes: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> bool:
    columns, terms = weight.shape
    return (
        codes.dtype == torch.float8_e4m3fn
        and is_hopper(codes.device)
        and terms > 0
        and not (known(terms <= SMALL_TERMS) and known(codes.shape[0] * columns <= SMALL_OUTPUT))
        and terms % 16 == columns % 16 == 0
        and codes.stride() == weight.stride() == (terms, 1)
        and all(map(is_aligned, (codes, scale, weight, weight_scale)))
        and (bias is None or (bias.dtype == torch.bfloat16 and bias.stride() == (1,)))
        and (bias is None or is_aligned(bias))
    )


def _is_dense(scale: Tensor, *shape: int) -> bool:
    return scale.shape == shape and scale.is_contiguous()
