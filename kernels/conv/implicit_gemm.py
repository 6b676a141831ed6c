"""A convolution as a matrix product whose rows are gathered from the image as they are needed.

A row is one position of the result. Its terms are the window's lines, columns and channels in that
order, as in the weight, so a tile of terms may span several taps and few channels waste nothing.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from ..gemm.matmul import load_weight, read_input, store_output


# fmt: off
@triton.jit
def convolve(
    epilogue: tl.constexpr, KINDS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    x, weight, outputs, inputs, input_steps,
    samples, height, width, out_height, out_width, sample_step, line_step, column_step,
    channel_step, UNIT: tl.constexpr,
    GROUPS: tl.constexpr, CHANNELS: tl.constexpr, FILTERS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
    BY_PARTS: tl.constexpr,
):
    # fmt: on
    """``DOWN`` and ``ACROSS`` are each an ``Axis``. Channels and filters are those of a group."""
    ALL_TERMS: tl.constexpr = DOWN[0] * ACROSS[0] * CHANNELS
    IN_GROUP: tl.constexpr = (FILTERS + COLUMNS - 1) // COLUMNS
    # Where terms are gathered one by one, their places should be known when compiling.
    IS_SHORT: tl.constexpr = CHANNELS % 2 == 1 and ALL_TERMS <= 8 * TERMS
    UNROLL: tl.constexpr = (ALL_TERMS + TERMS - 1) // TERMS if IS_SHORT else 1
    rows, tile = samples * out_height * out_width, tl.program_id(0)
    top, group = tile // (GROUPS * IN_GROUP) * ROWS, tile // IN_GROUP % GROUPS
    first, end = group * FILTERS + tile % IN_GROUP * COLUMNS, (group + 1) * FILTERS

    row = tl.minimum(top + tl.arange(0, ROWS), rows - 1)[:, None]
    line = row // out_width % out_height * DOWN[1] - DOWN[2]
    column = row % out_width * ACROSS[1] - ACROSS[2]
    corner = (row // out_width // out_height).to(tl.int64) * sample_step
    corner += line.to(tl.int64) * line_step + column.to(tl.int64) * column_step
    x += corner * UNIT + group.to(tl.int64) * CHANNELS * channel_step

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, ALL_TERMS, TERMS, loop_unroll_factor=UNROLL):
        term = start + tl.arange(0, TERMS)[None, :]
        tap, channel = term // CHANNELS, term % CHANNELS
        down, across = tap // ACROSS[0] * DOWN[3], tap % ACROSS[0] * ACROSS[3]
        inside = within(line + down, height) & within(column + across, width)
        inside &= tap < DOWN[0] * ACROSS[0]
        offset = down.to(tl.int64) * line_step + across.to(tl.int64) * column_step
        left = tl.load(x + (offset * UNIT + channel.to(tl.int64) * channel_step), inside, 0.0)
        right = load_weight(
            weight, ALL_TERMS, 1, first, start, end, ALL_TERMS, 1, COLUMNS, TERMS, False
        )
        if BY_PARTS:  # Triton would fold a plain sum back into the product.
            total = tl.fma(tl.dot(left, right, None, PRECISION), 1.0, total)
        else:
            total = tl.dot(left, right, total, PRECISION)

    values = (total,)
    for i in tl.static_range(len(inputs)):
        read = read_input(inputs[i], KINDS[i], input_steps[i], top, first, rows, end, ROWS, COLUMNS)
        values += (read.to(tl.float32),)
    results = epilogue(*values)
    for i in tl.static_range(len(outputs)):
        store_output(outputs[i], results[i], top, first, rows, end, GROUPS * FILTERS)


@triton.jit
def within(place, size):
    """One comparison: as an unsigned number, a negative place is past the end."""
    return place.to(tl.uint32) < tl.cast(size, tl.uint32)
