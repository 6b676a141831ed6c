"""From the sizes of an attention to its launches: tiles, TMA, mask survey and split keys."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Sizes,
    broadcast_steps,
    ceil_div,
    is_tracing,
    power_of_2,
)
from .attention_tiles import Tiles, Work, choose_tiles
from .flash import attention_kernel, combine_splits, survey_mask

MOST_DECODE_QUERIES = 16
MOST_SPLITS = 32
LEAST_KEYS_IN_SPLIT = 256
LEAST_KEYS_TO_SURVEY = 512
LEAST_KEYS_TO_SPECIALIZE = 768
PROGRAMS_PER_MULTIPROCESSOR = 2
L2_BYTES_FOR_KEYS = 16 << 20


class MaskLayout(NamedTuple):
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype


class Scoring(NamedTuple):
    """A query sees keys up to so far ``behind`` and ``ahead`` of it. Causal is ``ahead=0``."""

    behind: int | None
    ahead: int | None
    scale: float | None
    cap: float | None


class Problem(NamedTuple):
    query_shape: Sizes
    value_shape: Sizes
    out_steps: Sizes
    query_steps: Sizes
    key_steps: Sizes
    value_steps: Sizes
    mask: MaskLayout | None
    scoring: Scoring
    sink_step: int
    dtype: torch.dtype
    hopper: bool
    multiprocessors: int
    aligned: bool  # key and value start on 16-byte boundaries
    gluon: bool  # it can run, and the query starts on such a boundary too


class Plan(NamedTuple):
    main: Launch
    tma_blocks: dict[int, list[int]]  # by the place of out, query, key and value
    survey: Launch | None = None
    survey_size: int = 0
    combine: Launch | None = None
    partial_shape: Sizes = ()
    is_specialized: bool = False


def plan_attention(problem: Problem) -> Plan:
    batch, heads, queries, size = problem.query_shape
    _, key_heads, keys, value_size = problem.value_shape
    mask, itemsize = problem.mask, problem.dtype.itemsize
    size, value_size, group = int(size), int(value_size), int(heads // key_heads)
    padded, value_padded = max(power_of_2(size), 16), max(power_of_2(value_size), 16)
    work = _classify(queries, keys, mask)
    tiles = choose_tiles(work, max(padded, value_padded), itemsize, problem.hopper)
    pack = group if work == "decode" else 1
    programs = batch * (heads // pack) * ceil_div(queries * pack, tiles.rows)

    behind, ahead, scale, cap = problem.scoring
    scale, before_cap = size**-0.5 if scale is None else float(scale), 0.0
    if cap is not None:  # The kernel scales what tanh gives.
        scale, before_cap = float(cap), scale / cap
    # A scale moves outside the maximum only if it is positive, and no mask is added to the scores.
    natural = not 1e-30 < scale < 1e30 or (mask is not None and mask.dtype != torch.bool)
    mask_steps = (0,) * 4 if mask is None else broadcast_steps(mask.shape, mask.strides, 4)
    one_mask_row = bool(mask_steps[2] == 0 and (pack == 1 or mask_steps[1] == 0))
    survey, survey_size, survey_steps = (
        _survey((batch, heads, queries), keys, mask_steps, tiles)
        if work == "surveyed"
        else (None, 0, (0, 0, 0))
    )

    splits, split_tiles = _splits(work, programs, keys, tiles, problem.multiprocessors)
    partial_shape = (batch, heads, queries, splits, value_size)
    out_steps, combine = (*problem.out_steps[:3], 0), None
    overlap = splits > 1 and problem.hopper and not is_tracing()
    if splits > 1:
        combine = Launch(
            combine_splits, (batch * heads * queries,), queries, heads, splits, *out_steps[:3],
            value_size, value_padded, MOST_SPLITS, natural, overlap, launch_pdl=overlap,
        )  # fmt: skip
        out_steps = _dense_steps(partial_shape)

    band = 1
    if isinstance(keys, int) and work != "decode":
        band = min(L2_BYTES_FOR_KEYS // (keys * (size + value_size) * itemsize) * group, 64) or 1
    tma = work != "decode" and _suits_tma(problem, problem.key_steps, problem.value_steps)
    factor = scale if natural else scale * math.log2(math.e)
    if tma and not natural and padded == value_padded >= 128 and _suits_specialized(problem):
        from .specialized import specialized_attention

        main = Launch(
            specialized_attention, (batch * heads * ceil_div(queries, 128),),
            queries, keys, heads, band, factor, before_cap, problem.sink_step,
            group, behind, ahead, cap is not None, num_warps=4, maxnreg=168,
        )  # fmt: skip
        heights = (64, 64, 16384 // padded, 16384 // padded)
        blocks = {place: [1, 1, height, padded] for place, height in enumerate(heights)}
        return Plan(main, blocks, is_specialized=True)
    main = Launch(
        attention_kernel, (programs, splits), queries, keys, heads // pack, band, split_tiles,
        factor, before_cap, problem.sink_step,
        *out_steps, *problem.query_steps, *problem.key_steps, *problem.value_steps,
        *mask_steps, 0 if mask is None else keys, *survey_steps,
        size, padded, value_size, value_padded, group, pack, tiles.rows, tiles.keys,
        behind, ahead, cap is not None, one_mask_row, natural,
        tma, FLOAT32_PRECISION if itemsize == 4 else None, tiles.masked_stages, overlap,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    blocks = {2: [1, 1, tiles.keys, padded], 3: [1, 1, tiles.keys, value_padded]} if tma else {}
    return Plan(main, blocks, survey, survey_size, combine, partial_shape)


def _classify(queries: Any, keys: Any, mask: MaskLayout | None) -> Work:
    # A symbolic length is never compared, since the program must hold for all its values.
    if isinstance(queries, int) and queries <= MOST_DECODE_QUERIES:
        return "decode"
    if mask is None:
        return "unmasked"
    is_long = not isinstance(keys, int) or keys >= LEAST_KEYS_TO_SURVEY
    return "surveyed" if mask.dtype == torch.bool and is_long else "masked"


def _dense_steps(shape: Sizes) -> tuple[Any, ...]:
    """The strides of a contiguous tensor, less the last."""
    return tuple(math.prod(shape[dim:]) for dim in range(1, len(shape)))


def _survey(sizes: Sizes, keys: Any, steps: Sizes, tiles: Tiles) -> tuple[Launch, int, Sizes]:
    """The launch, and its result's size and strides. What the mask broadcasts is read once."""
    batch, heads, rows = (1 if steps[dim] == 0 else sizes[dim] for dim in range(3))
    shape = (batch, heads, ceil_div(rows, tiles.rows), 5)
    launch = Launch(
        survey_mask, (math.prod(shape[:3]) * ceil_div(keys, tiles.keys),),
        rows, keys, heads, *steps, 1 if steps[2] == 0 else tiles.rows, tiles.keys,
    )  # fmt: skip
    strides = [0 if steps[dim] == 0 else step for dim, step in enumerate(_dense_steps(shape))]
    return launch, math.prod(shape), strides


def _splits(
    work: Work, programs: Any, keys: Any, tiles: Tiles, multiprocessors: int
) -> tuple[int, int]:
    """Among how many programs the keys are divided, and how many tiles each one takes."""
    if work != "decode" or not (isinstance(programs, int) and isinstance(keys, int)):
        return 1, 0
    to_fill_device = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // programs
    wanted = max(min(to_fill_device, keys // LEAST_KEYS_IN_SPLIT, MOST_SPLITS), 1)
    key_tiles = ceil_div(keys, tiles.keys)
    each = ceil_div(key_tiles, wanted)
    return ceil_div(key_tiles, each), each


def _suits_tma(problem: Problem, *strides: Sizes) -> bool:
    if is_tracing() or not (problem.hopper and problem.aligned and problem.dtype.itemsize == 2):
        return False
    return all(steps[3] == 1 and all(s and s % 8 == 0 for s in steps[:3]) for steps in strides)


def _suits_specialized(problem: Problem) -> bool:
    """Its tiles are large and one runs at a time, so a query must see many keys."""
    (behind, ahead, *_), seen = problem.scoring, problem.value_shape[2]
    if behind is not None and ahead is not None:
        seen = min(seen, behind + ahead + 1)
    return (
        (problem.gluon and problem.mask is None)
        and (problem.query_shape[2] >= 128 and seen >= LEAST_KEYS_TO_SPECIALIZE)
        and _suits_tma(problem, problem.query_steps, problem.out_steps)
    )
