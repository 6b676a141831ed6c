"""A few rows times one to three weights, with a norm before and a generated epilogue after.

A program reads COLUMNS rows of a weight once. Each takes the norm of the input for itself, which
costs less than another launch. One input row is multiplied element by element; more go through the
tensor cores, padded to 16. All sizes are constants, since a model has few of them.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from ..gemm.matmul import read_input, store_output
from .norm import normed_terms, statistics
from .overlap import prefetch

# fmt: off


@triton.jit
def multiply_rows(
    epilogue: tl.constexpr, KINDS: tl.constexpr, PARTS: tl.constexpr, HEIGHTS: tl.constexpr,
    x, gain, shift, weights, outputs, inputs, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    X_STEP: tl.constexpr, STEP: tl.constexpr, TERM_STEP: tl.constexpr, NORM: tl.constexpr,
    COLUMNS: tl.constexpr, TERMS: tl.constexpr, STAGES: tl.constexpr, SPAN: tl.constexpr,
    PRECISION: tl.constexpr, OVERLAP: tl.constexpr, AHEAD: tl.constexpr, THREADS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """The product is ROWS x WIDTH, over DEPTH terms. AHEAD terms of each row are prefetched.

    With EARLY, the next kernel may start before the last one has ended.
    """
    if OVERLAP and EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    # Which weight this program reads, and where its columns lie in the result.
    weight, first, offset, height = weights[0], tl.program_id(0) * COLUMNS, 0, WIDTH
    if PARTS == 2:
        other = weights[1] if len(weights) == 2 else weight + WIDTH * STEP
    elif len(weights) > 1:
        height = HEIGHTS[0]
        for i in tl.static_range(1, len(weights)):
            is_later = first >= tl.cdiv(height, COLUMNS) * COLUMNS
            first -= tl.where(is_later, tl.cdiv(height, COLUMNS) * COLUMNS, 0)
            offset += tl.where(is_later, height, 0)
            weight = tl.where(is_later, weights[i], weight)
            height = tl.where(is_later, HEIGHTS[i], height)
    if OVERLAP:
        if AHEAD > 0:
            lines = first + tl.arange(0, THREADS)
            wanted = (lines < first + COLUMNS) & (lines < height)
            counts = tl.where(wanted, AHEAD * x.dtype.element_ty.primitive_bitwidth // 8, 0)
            prefetch(weight + lines.to(tl.int64) * STEP, counts)
            if PARTS == 2:
                prefetch(other + lines.to(tl.int64) * STEP, counts)
        tl.extra.cuda.gdc_wait()
        if not EARLY:
            tl.extra.cuda.gdc_launch_dependents()

    PADDED: tl.constexpr = 1 if ROWS == 1 else 16
    # Rows and columns past the end repeat the last, so that only the terms need a mask.
    x += tl.minimum(tl.arange(0, PADDED), ROWS - 1)[:, None] * X_STEP
    places = tl.minimum(first + tl.arange(0, COLUMNS), height - 1).to(tl.int64)[:, None] * STEP
    mean, factor = statistics(x, eps, DEPTH, SPAN, NORM)

    total = tl.zeros((COLUMNS, TERMS // 8 if ROWS == 1 else PADDED), tl.float32)
    second = total
    for start in tl.range(0, DEPTH, TERMS, num_stages=STAGES):
        terms = start + tl.arange(0, TERMS)[None, :]
        inside = (terms < DEPTH) | (DEPTH % TERMS == 0)
        values = normed_terms(x, gain, shift, terms, inside, mean, factor, NORM)
        at = places + terms.to(tl.int64) * TERM_STEP
        total = _added(total, weight + at, inside, values, PRECISION)
        if PARTS == 2:
            second = _added(second, other + at, inside, values, PRECISION)

    operands = (_as_rows(total, ROWS),)
    if PARTS == 2:
        operands += (_as_rows(second, ROWS),)
    column, end = offset + first, offset + height
    for i in tl.static_range(len(inputs)):
        read = read_input(inputs[i], KINDS[i], WIDTH, 0, column, ROWS, end, PADDED, COLUMNS)
        operands += (read.to(tl.float32),)
    results = epilogue(*operands)
    for i in tl.static_range(len(outputs)):
        store_output(outputs[i], results[i], 0, column, ROWS, end, WIDTH)


@triton.jit
def _added(total, pointers, inside, values, PRECISION: tl.constexpr):
    weights = tl.load(pointers, inside, 0.0, eviction_policy="evict_first")
    if values.shape[0] == 1:
        # A thread adds up the eight terms that it has loaded, which saves it registers.
        products = weights.to(tl.float32) * values.to(tl.float32)
        return total + tl.sum(products.reshape(total.shape[0], total.shape[1], 8), 2)
    else:
        return tl.dot(weights, values.T, total, PRECISION)


@triton.jit
def _as_rows(total, ROWS: tl.constexpr):
    return tl.sum(total, 1)[None, :] if ROWS == 1 else total.T
