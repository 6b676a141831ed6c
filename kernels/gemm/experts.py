"""A mixture of gated experts in four launches, with nothing for the host to wait for.

A pair is one token with one of its experts. ``route`` lists the pairs expert by expert. The two
products are launched for the most tiles that any routing could need, and each program looks up
its expert. The first gathers its rows as it loads them, and the second scatters them back.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from ..launch import FLOAT32_PRECISION, Launch, Launcher, allocator, ceil_div, is_hopper, power_of_2
from ..rowwise.rows import activate
from .unpacking import Layout, load_blocks, terms_of, weights_of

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
    out, x, weight, scales, order, spans, x_step, expert_step, step, term_step,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCKS: tl.constexpr, GROUPS: tl.constexpr, HALVES: tl.constexpr,
):
    """With an activation, from tokens to the pairs in order. Without, from there to the pairs.

    With ``scales``, the weight is packed.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, experts = tl.program_id(0) // ACROSS, tl.arange(0, PADDED)
    tiles = tl.cdiv(tl.load(spans + 2 * experts + 1, experts < EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert < EXPERTS:
        first, count = tl.load(spans + 2 * expert), tl.load(spans + 2 * expert + 1)
        own = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        # Rows and columns past the end repeat the last, so that only the terms need a mask.
        places = first + tl.minimum(own, count - 1)
        pairs = tl.load(order + places)
        columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
        read = places if ACTIVATION is None else pairs // CHOSEN
        starts = x + read.to(tl.int64)[:, None] * x_step
        channels = tl.minimum(columns, WIDTH - 1)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = total
        if scales is None:
            terms = tl.arange(0, TERMS)
            left = starts + terms[None, :]
            right = weight + expert.to(tl.int64) * expert_step
            right += terms.to(tl.int64)[:, None] * term_step + channels.to(tl.int64)[None, :] * step
            for start in range(0, DEPTH, TERMS):
                inside = (start + terms < DEPTH) | (DEPTH % TERMS == 0)
                rows = tl.load(left, inside[None, :], 0.0)
                total = tl.dot(rows, tl.load(right, inside[:, None], 0.0), total, PRECISION)
                if ACTIVATION is not None:
                    other = tl.load(right + WIDTH * step, inside[:, None], 0.0)
                    up = tl.dot(rows, other, up, PRECISION)
                left += TERMS
                right += TERMS * term_step
        else:
            COUNT: tl.constexpr = TERMS // (16 * HALVES)
            channels += expert * (WIDTH if ACTIVATION is None else 2 * WIDTH)
            for start in range(0, BLOCKS, COUNT):
                steps, scale = load_blocks(weight, scales, channels, start, COUNT, BLOCKS, GROUPS)
                if ACTIVATION is not None:
                    lower = channels + WIDTH
                    of_up = load_blocks(weight, scales, lower, start, COUNT, BLOCKS, GROUPS)
                for half in tl.static_range(HALVES):
                    terms = terms_of(start, half, HALVES, COUNT)
                    rows = tl.load(starts + terms, terms < DEPTH, 0.0)
                    unpacked = weights_of(steps, scale, half, rows.dtype)
                    total = tl.dot(rows, unpacked.T, total, PRECISION)
                    if ACTIVATION is not None:
                        up = tl.dot(rows, weights_of(*of_up, half, rows.dtype).T, up, PRECISION)
        dtype: tl.constexpr = out.dtype.element_ty
        if ACTIVATION is not None:
            total = activate(total.to(dtype), ACTIVATION).to(tl.float32)
            total *= up.to(dtype).to(tl.float32)
        written = pairs if ACTIVATION is None else places
        targets = out + written.to(tl.int64)[:, None] * WIDTH + columns[None, :]
        tl.store(targets, total.to(dtype), (own < count)[:, None] & (columns < WIDTH)[None, :])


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


def prepare(activation: str, out: Tensor, x: Tensor, *others: Tensor) -> Launcher:
    """The others are both stacks, the choices, their weights, and the scales of packed stacks.

    All are contiguous, except stacks that are not packed.
    """
    gate_up, down, choices, _, *scales = others
    experts, width, inner = int(down.shape[0]), int(down.shape[1]), int(gate_up.shape[1]) // 2
    tokens, chosen = x.shape[0], int(choices.shape[1])
    pairs, is_large = tokens * chosen, is_hopper(x.device) and x.itemsize == 2

    def product(weight: Tensor, x_step: Any, columns: int, activation: str | None) -> Launch:
        gated = activation is not None
        tile = choose_tile(pairs, experts, gated, is_large and not scales)
        layout = Layout.of(weight, scales[not gated]) if scales else Layout(0, 0, 0)
        tiles = pairs // tile.rows + (pairs if known(pairs < experts) else experts)
        return Launch(
            grouped_matmul, (tiles * ceil_div(columns, tile.columns),), x_step, *weight.stride(),
            experts, power_of_2(experts), chosen, columns, width if gated else inner, activation,
            tile.rows, tile.columns, tile.term_bytes // x.itemsize,
            FLOAT32_PRECISION if x.itemsize == 4 else None, *layout,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    routing = Launch(route, (experts,), pairs, 128 if known(pairs <= 128) else 4096)
    first = product(gate_up, x.stride(0), inner, activation)
    second = product(down, inner, width, None)
    adding = Launch(weighted_sum, (tokens, ceil_div(width, 1024)), experts, chosen, width, 1024)
    scratch = [x.new_empty(size, dtype=torch.int32) for size in (pairs, 2 * experts)]
    allocators = list(map(allocator, [*scratch, *(x.new_empty(pairs, n) for n in (inner, width))]))

    def launch(out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *others: Tensor) -> None:
        order, spans, hidden, results = (new() for new in allocators)
        choices, weights, of_gate_up, of_down, *_ = *others, None, None
        routing(order, spans, choices)
        first(hidden, x, gate_up, of_gate_up, order, spans)
        second(results, hidden, down, of_down, order, spans)
        adding(out, results, choices, weights)

    return launch
