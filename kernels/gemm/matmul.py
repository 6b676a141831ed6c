"""A matrix product that hands each piece of its result to a generated epilogue.

A program takes tiles in turn, in bands of rows so that neighbours share operands in L2. It sums a
whole tile in registers, then finishes it in pieces of columns, which keeps the epilogue's own
values and its staging in shared memory small enough for a tile of 128 x 256.

Each matrix is a TMA descriptor or a pointer, as the launcher sees fit. In the gated form a tile of
the weight is the same rows of both its halves, so one product gives both accumulators.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl


# fmt: off
@triton.jit
def multiply(
    epilogue: tl.constexpr, KINDS: tl.constexpr, PARTS: tl.constexpr,
    x, weight, outputs, inputs, input_steps,
    rows, columns, terms, x_step, weight_step, weight_term_step,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, PIECES: tl.constexpr,
    PERSISTENT: tl.constexpr, PRECISION: tl.constexpr, FAST: tl.constexpr, TRANSPOSED: tl.constexpr,
):
    # fmt: on
    WIDTH: tl.constexpr = COLUMNS // PIECES
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    # The epilogue counts tiles for itself: the loads of the next product then run ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        row, column = _corner(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
        for index in range(tl.cdiv(terms, TERMS)):
            left = load_tile(x, x_step, row, index * TERMS, rows, terms, ROWS, TERMS)
            right = load_weight(
                weight, weight_step, weight_term_step, column, index * TERMS, columns, terms,
                PARTS, COLUMNS, TERMS, TRANSPOSED,
            )  # fmt: skip
            total = tl.dot(
                left, right, total, PRECISION, max_num_imprecise_acc=None if FAST else TERMS
            )

        finished += tl.num_programs(0)
        top, first = _corner(finished, rows, columns, ROWS, COLUMNS)
        pieces = split_columns(total, PARTS * PIECES)
        for piece in tl.static_range(PIECES):
            start = first + piece * WIDTH
            values = ()
            for part in tl.static_range(PARTS):
                values += (pieces[part * PIECES + piece],)
            for i in tl.static_range(len(inputs)):
                values += (
                    read_input(
                        inputs[i], KINDS[i], input_steps[i], top, start, rows, columns, ROWS, WIDTH
                    ).to(tl.float32),
                )
            results = epilogue(*values)
            for i in tl.static_range(len(outputs)):
                store_output(outputs[i], results[i], top, start, rows, columns, columns)


@triton.jit
def _corner(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    BAND: tl.constexpr = 16
    per_band = BAND * tl.cdiv(columns, COLUMNS)
    band, place = tile // per_band, tile % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - band * BAND, BAND)
    return (band * BAND + place % height) * ROWS, place // height * COLUMNS


@triton.jit
def split_columns(total, COUNT: tl.constexpr):
    """``COUNT`` pieces of columns. Each thread keeps its own registers, so nothing moves."""
    if COUNT == 1:
        return (total,)
    else:
        halves = total.reshape(total.shape[0], 2, total.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        return split_columns(left, COUNT // 2) + split_columns(right, COUNT // 2)


@triton.jit
def load_tile(source, step, row, column, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if isinstance(source, tl.tensor_descriptor):
        return source.load([row, column])
    else:
        down = row + tl.arange(0, ROWS)[:, None]
        across = column + tl.arange(0, COLUMNS)[None, :]
        inside = (down < rows) & (across < columns)
        return tl.load(source + down.to(tl.int64) * step + across, inside, 0.0)


# fmt: off
@triton.jit
def load_weight(
    weight, step, term_step, column, term, columns, terms,
    PARTS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, TRANSPOSED: tl.constexpr,
):
    # fmt: on
    """A block of terms by columns, with the parts side by side."""
    if not isinstance(weight, tl.tensor_descriptor):
        places = tl.arange(0, PARTS * COLUMNS)[None, :]
        across, down = column + places % COLUMNS, term + tl.arange(0, TERMS)[:, None]
        inside = (across < columns) & (down < terms)
        across = (across + places // COLUMNS * columns).to(tl.int64)
        return tl.load(weight + across * step + down.to(tl.int64) * term_step, inside, 0.0)
    elif len(weight.block_shape) == 3:
        return weight.load([0, column, term]).reshape(PARTS * COLUMNS, TERMS).T
    elif TRANSPOSED:
        return weight.load([term, column])
    else:
        return weight.load([column, term]).T


# fmt: off
@triton.jit
def read_input(
    source, KIND: tl.constexpr, step, row, column, rows, columns,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    # fmt: on
    if KIND == "tile":
        return load_tile(source, step, row, column, rows, columns, ROWS, COLUMNS)
    elif KIND == "row":
        across = column + tl.arange(0, COLUMNS)
        return tl.load(source + across, across < columns, 0.0)[None, :]
    elif KIND == "column":
        down = row + tl.arange(0, ROWS)
        return tl.load(source + down, down < rows, 0.0)[:, None]
    else:
        return tl.load(source)


@triton.jit
def store_output(output, value, row, column, rows, columns, step):
    if isinstance(output, tl.tensor_descriptor):
        output.store([row, column], value.to(output.dtype))
    else:
        down = row + tl.arange(0, value.shape[0])[:, None]
        across = column + tl.arange(0, value.shape[1])[None, :]
        inside = (down < rows) & (across < columns)
        output += down.to(tl.int64) * step + across
        tl.store(output, value.to(output.dtype.element_ty), inside)
