"""Rows times one to three packed weights, with a norm before and a generated epilogue after.

A program reads the codes of COLUMNS channels once. One input row is multiplied element by element,
and each block's sum is scaled. More rows go through the tensor cores: by ``slices.py`` if there
are SLICES, and otherwise as scaled weights, in tiles of ROWS.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from ..gemm.matmul import read_input, store_output
from ..gemm.unpacking import load_blocks, terms_of, weights_of
from .nibbles import block_sums, lifted
from .norm import normed_terms, statistics
from .overlap import prefetch
from .slices import slice_inputs, slice_sums

# fmt: off


@triton.jit
def multiply_packed(
    epilogue: tl.constexpr, KINDS: tl.constexpr, PARTS: tl.constexpr, HEIGHTS: tl.constexpr,
    x, gain, shift, codes, scales, outputs, inputs, rows, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, X_STEP: tl.constexpr, NORM: tl.constexpr,
    BLOCKS: tl.constexpr, GROUPS: tl.constexpr, HALVES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr, STAGES: tl.constexpr,
    SPAN: tl.constexpr, PRECISION: tl.constexpr, OVERLAP: tl.constexpr, AHEAD: tl.constexpr,
    THREADS: tl.constexpr, BY_WORDS: tl.constexpr, SLICES: tl.constexpr,
):
    """The product is ``rows`` x WIDTH, over DEPTH terms. AHEAD bytes a channel are prefetched."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    # Tiles of rows come first in the grid, so that those of one weight tile meet in L2.
    across = 1 if ROWS <= 16 else tl.cdiv(rows, ROWS)
    row, first = tl.program_id(0) % across * ROWS, tl.program_id(0) // across * COLUMNS
    own_codes, own_scales, offset, height = codes[0], scales[0], 0, HEIGHTS[0]
    for i in tl.static_range(1, len(HEIGHTS)):
        is_later = first >= tl.cdiv(height, COLUMNS) * COLUMNS
        first -= tl.where(is_later, tl.cdiv(height, COLUMNS) * COLUMNS, 0)
        offset += tl.where(is_later, height, 0)
        own_codes = tl.where(is_later, codes[i], own_codes)
        own_scales = tl.where(is_later, scales[i], own_scales)
        height = tl.where(is_later, HEIGHTS[i], height)
    # The second part of a gated product is the next weight, or the lower half of the only one.
    LOWER: tl.constexpr = WIDTH if len(codes) == 1 else 0
    if OVERLAP:
        if AHEAD > 0:
            lines = first + tl.arange(0, THREADS)
            counts = tl.where((lines < first + COLUMNS) & (lines < height), AHEAD, 0)
            prefetch(own_codes + lines.to(tl.int64) * (BLOCKS * 16), counts)
            if PARTS == 2:
                prefetch(codes[-1] + (lines + LOWER).to(tl.int64) * (BLOCKS * 16), counts)
        tl.extra.cuda.gdc_wait()

    # Rows and channels past the end repeat the last, so that only the terms need a mask.
    x += tl.minimum(row + tl.arange(0, ROWS), rows - 1).to(tl.int64) * X_STEP
    channels = tl.minimum(first + tl.arange(0, COLUMNS), height - 1)
    lower = channels + LOWER
    WHOLE: tl.constexpr = DEPTH == BLOCKS * 16 * HALVES and BLOCKS % (SLICES * COUNT) == 0
    if SLICES > 1:
        total = tl.zeros((SLICES, COLUMNS, ROWS), tl.float32)
        second = total
        for start in tl.range(0, BLOCKS, SLICES * COUNT, num_stages=STAGES):
            starts = start + COUNT * tl.arange(0, SLICES)[:, None, None]
            given = slice_inputs(x[None, None, :], starts, DEPTH, HALVES, COUNT, WHOLE, BY_WORDS)
            total += slice_sums(own_codes, own_scales, channels, starts, given,
                                COUNT, BLOCKS, GROUPS, WHOLE)
            if PARTS == 2:
                second += slice_sums(codes[-1], scales[-1], lower, starts, given,
                                     COUNT, BLOCKS, GROUPS, WHOLE)
        total, second = tl.sum(total, 0), tl.sum(second, 0)
    else:
        x = x[:, None]
        mean, factor = statistics(x, eps, DEPTH, SPAN, NORM)
        total = tl.zeros((COLUMNS, COUNT if ROWS == 1 else ROWS), tl.float32)
        second = total
        for start in tl.range(0, BLOCKS, COUNT, num_stages=STAGES):
            values = ()
            for half in tl.static_range(HALVES):
                terms = terms_of(start, half, HALVES, COUNT)
                inside = (terms < DEPTH) | WHOLE
                values += (normed_terms(x, gain, shift, terms, inside, mean, factor, NORM),)
            if BY_WORDS:
                given = lifted(values)
                total += block_sums(own_codes, own_scales, first, start, *given,
                                    COLUMNS, COUNT, BLOCKS, GROUPS)
                if PARTS == 2:
                    second += block_sums(codes[-1], scales[-1], first + LOWER, start, *given,
                                         COLUMNS, COUNT, BLOCKS, GROUPS)
            else:
                read = load_blocks(own_codes, own_scales, channels, start, COUNT, BLOCKS, GROUPS)
                total = _added(total, *read, values, PRECISION)
                if PARTS == 2:
                    read = load_blocks(codes[-1], scales[-1], lower, start, COUNT, BLOCKS, GROUPS)
                    second = _added(second, *read, values, PRECISION)

    operands = (_as_rows(total, ROWS),)
    if PARTS == 2:
        operands += (_as_rows(second, ROWS),)
    column, end = offset + first, offset + height
    for i in tl.static_range(len(inputs)):
        operands += (read_input(inputs[i], KINDS[i], WIDTH, row, column, rows, end, ROWS, COLUMNS)
                     .to(tl.float32),)
    results = epilogue(*operands)
    for i in tl.static_range(len(outputs)):
        store_output(outputs[i], results[i], row, column, rows, end, WIDTH)


@triton.jit
def _added(total, steps, scale, values, PRECISION: tl.constexpr):
    if values[0].shape[0] == 1:
        # A thread holds whole blocks, so these sums stay in its registers.
        COUNT: tl.constexpr = total.shape[1]
        products = steps[0] * values[0].to(tl.float32).reshape(1, COUNT, 16)
        if len(steps) == 2:
            products += steps[1] * (0.0625 * values[1].to(tl.float32)).reshape(1, COUNT, 16)
        return total + tl.sum(products, 2) * tl.sum(scale, 2)
    else:
        for half in tl.static_range(len(steps)):
            weights = weights_of(steps, scale, half, values[half].dtype)
            total = tl.dot(weights, values[half].T, total, PRECISION)
        return total


@triton.jit
def _as_rows(total, ROWS: tl.constexpr):
    return tl.sum(total, 1)[None, :] if ROWS == 1 else total.T
