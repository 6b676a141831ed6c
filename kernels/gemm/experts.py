"""A mixture of experts in four launches, with nothing for the host to wait for.

A pair is one token with one of its experts. ``route`` lists the pairs expert by expert. The two
products are launched for the most tiles that any routing could need, and each program looks up
its expert. The first gathers its rows as it loads them, and the second scatters them back.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..launch import FLOAT32_PRECISION, Launch, Launcher, allocator, ceil_div, is_hopper, power_of_2
from .generated import load_with
from .matmul import split_columns
from .unpacking import Layout, load_blocks, terms_of, weights_of

# Inductor takes no function as a kernel's argument, so each activation gets a kernel.
_ENTRY = """

from fxsurgery.kernels.gemm.experts import grouped_matmul


@triton.jit
def grouped_activation({operands}, {declared}):
    grouped_matmul({operands}, {options}, epilogue)
"""
_OPERANDS = "out, x, weight, scales, bias, order, spans, x_step, expert_step, step, term_step"
_OPTIONS = "EXPERTS PADDED CHOSEN WIDTH DEPTH PARTS INTERLEAVED ROWS COLUMNS TERMS PRECISION"
_OPTIONS += " BLOCKS GROUPS HALVES"

# fmt: off


@triton.jit(do_not_specialize=["pair_count"])
def route(order, spans, choices, pair_count, BLOCK: tl.constexpr):
    """``spans`` gets each expert's first place in ``order``, and its number of pairs."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        earlier += (tl.load(choices + pairs, pairs < pair_count, 2**30) < expert).to(tl.int32)
    first = tl.sum(earlier, 0)
    place = first
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mine = (tl.load(choices + pairs, pairs < pair_count, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(mine, 0) - 1, pairs, mine != 0)
        place += tl.sum(mine, 0)
    tl.store(spans + 2 * expert, first)
    tl.store(spans + 2 * expert + 1, place - first)


@triton.jit
def grouped_matmul(
    out, x, weight, scales, bias, order, spans, x_step, expert_step, step, term_step,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCKS: tl.constexpr, GROUPS: tl.constexpr, HALVES: tl.constexpr, ACTIVATION: tl.constexpr,
):
    """With an activation, from tokens to the pairs in order. Without, from there to the pairs.

    One product gives all the activation's ``PARTS``. With ``scales``, the weight is packed.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, experts = tl.program_id(0) // ACROSS, tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(spans + 2 * experts + 1, experts < EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert < EXPERTS:
        first, count = tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1)
        own = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        # Rows and columns past the end repeat others, so that only the terms need a mask.
        places = first + tl.minimum(own, count - 1)
        pairs = tl.load(order + places)
        read = places if ACTIVATION is None else pairs // CHOSEN
        starts = x + read.to(tl.int64)[:, None] * x_step
        column, slots = tl.program_id(0) % ACROSS * COLUMNS, tl.arange(0, PARTS * COLUMNS)
        if INTERLEAVED:
            channels = (2 * column + slots) % (2 * WIDTH)
        else:
            channels = (column + slots % COLUMNS) % WIDTH + slots // COLUMNS * WIDTH
        RUN: tl.constexpr = min(WIDTH & -WIDTH, 16)  # Triton loses sight of these in the remainder.
        channels = tl.max_contiguous(tl.multiple_of(channels, RUN), RUN)
        in_stack = expert * (PARTS * WIDTH) + channels
        total = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
        if scales is None:
            terms = tl.arange(0, TERMS)
            left = starts + terms[None, :]
            right = weight + expert.to(tl.int64) * expert_step
            right += terms.to(tl.int64)[:, None] * term_step + channels.to(tl.int64)[None, :] * step
            for start in range(0, DEPTH, TERMS):
                inside = (start + terms < DEPTH) | (DEPTH % TERMS == 0)
                rows = tl.load(left, inside[None, :], 0.0)
                total = tl.dot(rows, tl.load(right, inside[:, None], 0.0), total, PRECISION)
                left += TERMS
                right += TERMS * term_step
        else:
            COUNT: tl.constexpr = TERMS // (16 * HALVES)
            for start in range(0, BLOCKS, COUNT):
                steps, scale = load_blocks(weight, scales, in_stack, start, COUNT, BLOCKS, GROUPS)
                for half in tl.static_range(HALVES):
                    terms = terms_of(start, half, HALVES, COUNT)
                    rows = tl.load(starts + terms, terms < DEPTH, 0.0)
                    unpacked = weights_of(steps, scale, half, rows.dtype)
                    total = tl.dot(rows, unpacked.T, total, PRECISION)
        if bias is not None:
            total += tl.load(bias + in_stack).to(tl.float32)[None, :]
        if ACTIVATION is not None:
            if INTERLEAVED:
                parts = total.reshape(ROWS, COLUMNS, 2).split()
            else:
                parts = split_columns(total, PARTS)
            total = ACTIVATION(*parts)[0]
        written, columns = pairs if ACTIVATION is None else places, column + tl.arange(0, COLUMNS)
        targets = out + written.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        inside = (own < count)[:, None] & (columns < WIDTH)[None, :]
        tl.store(targets, total.to(out.dtype.element_ty), inside)


@triton.jit
def weighted_sum(
    out, results, choices, weights,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for index in tl.static_range(CHOSEN):
        pair = token * CHOSEN + index
        expert = tl.load(choices + pair)
        values = tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
        exists = (expert >= 0) & (expert < EXPERTS)
        total += tl.where(exists, values * tl.load(weights + pair).to(tl.float32), float("nan"))
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
# fmt: on


class Tile(NamedTuple):
    rows: int
    columns: int
    term_bytes: int
    warps: int
    stages: int


def choose_tile(pairs: Any, experts: int, gated: bool, is_large: bool) -> Tile:
    if known(pairs <= 16 * experts):  # Reading the weights takes all the time.
        return Tile(16, 32, 512 if is_large else 256, 4, 3)
    if known(pairs <= 96 * experts) or not is_large:
        return Tile(64, 64 if gated else 128, 128, 4, 3)
    return Tile(128, 128 if gated else 256, 128, 8, 4)


def prepare(source: str, interleaved: bool, out: Tensor, x: Tensor, *others: Any) -> Launcher:
    """The others are both stacks, the choices, their weights, both scales and both biases.

    Scales and biases may be None. All are contiguous, except stacks that are not packed.
    ``source`` defines the activation as an ``epilogue``.
    """
    gate_up, down, choices, _, *scales, _, _ = others
    experts, width, inner = int(down.shape[0]), int(down.shape[1]), int(gate_up.shape[1])
    first_kernel, parts = _with_activation(source)
    tokens, chosen, inner = x.shape[0], int(choices.shape[1]), inner // parts
    pairs, is_large = tokens * chosen, is_hopper(x.device) and x.itemsize == 2

    def product(is_first: bool) -> Launch:
        weight, own_scales = (gate_up, scales[0]) if is_first else (down, scales[1])
        columns, depth, count = (inner, width, parts) if is_first else (width, inner, 1)
        tile = choose_tile(pairs, experts, count == 2, is_large and own_scales is None)
        layout = Layout(0, 0, 0) if own_scales is None else Layout.of(weight, own_scales)
        tiles = pairs // tile.rows + (pairs if known(pairs < experts) else experts)
        return Launch(
            first_kernel if is_first else grouped_matmul,
            (tiles * ceil_div(columns, tile.columns),),
            x.stride(0) if is_first else inner, *weight.stride(),
            experts, power_of_2(experts), chosen, columns, depth, count, interleaved and is_first,
            tile.rows, tile.columns, tile.term_bytes // x.itemsize,
            FLOAT32_PRECISION if x.itemsize == 4 else None, *layout, *[None] * (not is_first),
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    routing = Launch(route, (experts,), pairs, 128 if known(pairs <= 128) else 4096)
    first, second = product(True), product(False)
    adding = Launch(weighted_sum, (tokens, ceil_div(width, 1024)), experts, chosen, width, 1024)
    scratch = [x.new_empty(size, dtype=torch.int32) for size in (pairs, 2 * experts)]
    allocators = list(map(allocator, [*scratch, *(x.new_empty(pairs, n) for n in (inner, width))]))

    def launch(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> None:
        order, spans, hidden, results = (new() for new in allocators)
        choices, weights, *scales_and_biases = others
        routing(order, spans, choices)
        first(hidden, x, gate_up, *scales_and_biases[::2], order, spans)
        second(results, hidden, down, *scales_and_biases[1::2], order, spans)
        adding(out, results, choices, weights)

    return launch


@functools.cache
def _with_activation(source: str) -> tuple[Any, int]:
    """The kernel of the first product, and how many values its activation takes."""
    module = load_with(source, _ENTRY, _OPTIONS, {}, operands=_OPERANDS)
    return module.grouped_activation, len(module.epilogue.arg_names)
