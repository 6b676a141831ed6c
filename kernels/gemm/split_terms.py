"""A product with too few tiles to fill the GPU, whose programs share out the terms (split K).

One launch leaves each share's sum in float32. A second adds those up, always in the same order,
and applies the epilogue.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..decode.overlap import can_overlap
from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Launcher,
    Passing,
    ThroughScratch,
    ceil_div,
    multiprocessors,
)
from .generated import load_with
from .matmul import load_tile, load_weight, read_input, store_output

_ROWS, _COLUMNS, _TERM_BYTES = 64, 64, 128
_MOST_ROWS, _MOST_SHARES, _LEAST_BYTES_OF_A_SHARE = 128, 16, 2048
_FINISHED_ROWS, _FINISHED_COLUMNS = 4, 128

_ENTRY = """

from fxsurgery.kernels.gemm.split_terms import finish


@triton.jit(do_not_specialize=["rows"])
def finish_epilogue(sums, {outputs}{inputs}{steps}rows, columns, {declared}):
    finish(
        epilogue, {kinds}, {parts}, sums, ({outputs}), ({inputs}), ({steps}),
        rows, columns, {options},
    )
"""


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def sum_shares(
    sums, x, weight, rows, columns, terms, tiles_of_a_share, x_step, weight_step, weight_term_step,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
    PRECISION: tl.constexpr, FAST: tl.constexpr,
):
    row, column, share = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS, tl.program_id(2)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tiles_of_a_share):
        term = (share * tiles_of_a_share + index) * TERMS
        left = load_tile(x, x_step, row, term, rows, terms, ROWS, TERMS)
        right = load_weight(weight, weight_step, weight_term_step, column, term, columns, terms,
                            1, COLUMNS, TERMS, False)
        total = tl.dot(left, right, total, PRECISION, max_num_imprecise_acc=None if FAST else TERMS)
    store_output(sums + share * rows * columns, total, row, column, rows, columns, columns)


@triton.jit
def finish(
    epilogue: tl.constexpr, KINDS: tl.constexpr, PARTS: tl.constexpr,
    sums, outputs, inputs, input_steps, rows, columns,
    SHARES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row, column, width = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS, PARTS * columns
    values = ()
    for part in tl.static_range(PARTS):
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for share in tl.static_range(SHARES):
            start = sums + share * rows * width + part * columns
            total += load_tile(start, width, row, column, rows, columns, ROWS, COLUMNS)
        values += (total,)
    for i in tl.static_range(len(inputs)):
        values += (read_input(inputs[i], KINDS[i], input_steps[i], row, column, rows, columns,
                              ROWS, COLUMNS).to(tl.float32),)
    results = epilogue(*values)
    for i in tl.static_range(len(outputs)):
        store_output(outputs[i], results[i], row, column, rows, columns, columns)
# fmt: on


def shares_for(x: Tensor, weight: Tensor) -> int:
    """1 unless the tiles would leave three quarters of the GPU idle, and the terms are many."""
    rows, (channels, terms) = x.shape[0], weight.shape
    if not all(type(size) is int for size in (rows, channels, terms)) or rows > _MOST_ROWS:
        return 1
    room = multiprocessors(x.device) // (ceil_div(rows, _ROWS) * ceil_div(channels, _COLUMNS))
    most = min(terms * x.itemsize // _LEAST_BYTES_OF_A_SHARE, _MOST_SHARES)
    return min(room, most) if room >= 4 and most >= 4 else 1


def prepare(
    shares: int,
    outputs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    inputs: Sequence[Tensor],
    kinds: tuple[str, ...],
    source: str,
    fast: bool,
) -> Launcher:
    """A ``Launcher`` as that of ``gemm_launch.prepare``."""
    rows, (channels, terms) = x.shape[0], weight.shape
    depth = _TERM_BYTES // x.itemsize
    summing = Launch(
        sum_shares, (ceil_div(channels, _COLUMNS), ceil_div(rows, _ROWS), shares),
        rows, channels, terms, ceil_div(terms, depth * shares), x.stride(0), *weight.stride(),
        _ROWS, _COLUMNS, depth, FLOAT32_PRECISION if x.dtype == torch.float32 else None, fast,
        num_warps=4, num_stages=5,
    )  # fmt: skip
    sums = x.new_empty((shares, rows, channels), dtype=torch.float32)
    steps = [each.stride(0) if each.dim() == 2 else 0 for each in inputs]
    finish_sums = finishing(sums, outputs, steps, kinds, source)
    return ThroughScratch(
        sums,
        Passing(lambda sums, x, weight, *_: (sums, x, weight), summing),
        Passing(lambda sums, x, weight, *others: (sums, *others), finish_sums),
    )


def finishing(
    sums: Tensor,
    outputs: Sequence[Tensor],
    steps: Sequence[int],
    kinds: tuple[str, ...],
    source: str,
) -> Launch:
    """Takes the sums of the shares, the outputs, and inputs whose rows are ``steps`` apart."""
    (shares, rows, channels), columns = sums.shape, outputs[0].shape[1]
    counts = {"outputs": len(outputs), "inputs": len(kinds), "steps": len(kinds)}
    fixed, overlap = {"kinds": kinds, "parts": channels // columns}, can_overlap(sums.device)
    return Launch(
        load_with(source, _ENTRY, "SHARES ROWS COLUMNS OVERLAP", counts, **fixed).finish_epilogue,
        (ceil_div(columns, _FINISHED_COLUMNS), ceil_div(rows, _FINISHED_ROWS)),
        *steps, rows, columns, shares, _FINISHED_ROWS, _FINISHED_COLUMNS, overlap,
        num_warps=4, launch_pdl=overlap,
    )  # fmt: skip
