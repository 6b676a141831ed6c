"""``(codes @ weight_codes.T) * scale * weight_scale + bias`` for FP8 and int8 codes.

On Hopper, aligned FP8 products with a bfloat16 result go to ``torch._scaled_mm``. The Triton
kernel takes everything that it would refuse: int8, other results, any size and any strides.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, ceil_div, is_aligned, is_hopper, remembered

# Rows, columns and terms of a tile, warps, stages.
HOPPER_TILE = (128, 128, 128, 8, 3)
PORTABLE_TILE = (64, 128, 64, 4, 3)


# fmt: off
@triton.jit(do_not_specialize=["row_count"])
def scaled_matmul_kernel(
    out, a, b, a_scale, b_scale, bias, row_count, column_count, term_count,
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


def scaled_matmul(
    codes: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    *leading, terms = codes.shape
    rows, columns = math.prod(leading), weight.shape[0]
    if rows == 0 or columns == 0:
        return codes.new_empty((*leading, columns), dtype=out_dtype)
    codes = codes.reshape(rows, terms)
    scale, weight_scale = scale.reshape(-1, 1), weight_scale.reshape(1, -1)
    if out_dtype == torch.bfloat16 and _suits_scaled_mm(codes, scale, weight, weight_scale, bias):
        if scale.numel() > 1 or weight_scale.numel() > 1:
            scale, weight_scale = _dense(scale, rows, 1), _dense(weight_scale, 1, columns)
        out = torch._scaled_mm(
            codes, weight.t(), scale, weight_scale, bias, None, out_dtype, fast_accum
        )
        return out.view(*leading, columns)

    out = codes.new_empty((*leading, columns), dtype=out_dtype)
    steps = (
        *codes.stride(),
        *weight.stride(),
        scale.expand(rows, 1).stride(0),
        weight_scale.expand(1, columns).stride(1),
        0 if bias is None else bias.stride(0),
    )
    launch = _plan(rows, columns, terms, steps, fast_accum, is_hopper(out.device))
    launch(out, codes, weight, scale, weight_scale, bias)
    return out


@remembered
def _plan(
    rows: int, columns: int, terms: int, steps: tuple[int, ...], fast_accum: bool, hopper: bool
) -> Launch:
    *tile, warps, stages = HOPPER_TILE if hopper else PORTABLE_TILE
    return Launch(
        scaled_matmul_kernel, (ceil_div(rows, tile[0]) * ceil_div(columns, tile[1]),),
        rows, columns, terms, *steps, *tile, fast_accum,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _suits_scaled_mm(
    codes: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> bool:
    columns, terms = weight.shape
    return (
        codes.dtype == torch.float8_e4m3fn
        and is_hopper(codes.device)
        and terms > 0
        and terms % 16 == columns % 16 == 0
        and codes.stride() == weight.stride() == (terms, 1)
        and all(map(is_aligned, (codes, scale, weight, weight_scale)))
        and (bias is None or (bias.dtype == torch.bfloat16 and bias.stride() == (1,)))
        and (bias is None or is_aligned(bias))
    )


def _dense(scale: Tensor, *shape: int) -> Tensor:
    return scale if scale.shape == shape and scale.is_contiguous() else scale.expand(shape).clone()
