"""Plans the launches of flash attention: tiles, TMA, mask survey, and split keys for decoding."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .attention import attention_kernel, combine_splits, survey_mask
from .attention_tiles import Tiles, Work, choose_tiles
from .launch import ceil_div, is_aligned, is_hopper, is_tracing, launch, multiprocessors, power_of_2

MOST_DECODE_QUERIES = 16
MOST_SPLITS = 32
LEAST_KEYS_IN_SPLIT = 256
LEAST_KEYS_TO_SURVEY = 512
PROGRAMS_PER_MULTIPROCESSOR = 2
L2_BYTES_FOR_KEYS = 16 << 20
FLOAT32_PRECISION = "tf32x3"


def attend(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> None:
    """Fill ``out``, whose last dimension is contiguous. Operands have one rank, of 2 or more."""
    if out.numel() == 0:
        return
    if key.shape[-2] == 0:
        out.zero_()
        return
    if mask is not None:
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    if query.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]:
        _attend(out, query, key, value, mask, is_causal, scale)
        return

    batch = query.shape[:-3]

    def rank_4(tensor: Tensor) -> Tensor:
        matrices = (1, *tensor.shape)[-3:]
        return tensor.expand(*batch, *matrices).reshape(math.prod(batch), *matrices)

    # Several batch dimensions of a permuted result may not merge into one.
    dense = out if query.dim() <= 4 or out.is_contiguous() else out.new_empty(out.shape)
    mask = None if mask is None else rank_4(mask)
    _attend(rank_4(dense), rank_4(query), rank_4(key), rank_4(value), mask, is_causal, scale)
    if dense is not out:
        out.copy_(dense)


def _attend(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> None:
    batch, heads, queries, size = query.shape
    _, key_heads, keys, value_size = value.shape
    size, value_size, group = int(size), int(value_size), int(heads // key_heads)
    padded, value_padded = max(power_of_2(size), 16), max(power_of_2(value_size), 16)
    work = _classify(queries, keys, mask, is_causal)
    hopper = is_hopper(out.device)
    tiles = choose_tiles(work, max(padded, value_padded), query.itemsize, hopper)
    pack = group if work == "decode" else 1
    programs = batch * (heads // pack) * ceil_div(queries * pack, tiles.rows)

    scale = size**-0.5 if scale is None else float(scale)
    # A scale moves outside the maximum only if it is positive, and no mask is added to the scores.
    natural = not 1e-30 < scale < 1e30 or (mask is not None and mask.dtype != torch.bool)
    mask_steps = (0, 0, 0, 0) if mask is None else _broadcast_steps(mask)
    one_mask_row = bool(mask_steps[2] == 0 and (pack == 1 or mask_steps[1] == 0))
    survey, survey_steps = None, (0, 0, 0)
    if mask is not None and work == "surveyed":
        survey, survey_steps = _survey(mask, mask_steps, tiles)

    target, target_steps, partial_stats = out, (*out.stride()[:3], 0), None
    splits, split_tiles = _splits(work, programs, keys, tiles, out.device)
    if splits > 1:
        target = out.new_empty((batch, heads, queries, splits, value_size), dtype=torch.float32)
        target_steps = target.stride()[:4]
        partial_stats = target.new_empty((batch, heads, queries, splits, 2))

    band = 1
    if isinstance(keys, int) and work != "decode":
        band = (
            min(L2_BYTES_FOR_KEYS // (keys * (size + value_size) * key.itemsize) * group, 64) or 1
        )
    sources: tuple[Any, ...] = (key, value)
    tma = hopper and work != "decode" and _suits_tma(key) and _suits_tma(value)
    if tma:
        sources = (
            TensorDescriptor.from_tensor(key, [1, 1, tiles.keys, padded]),
            TensorDescriptor.from_tensor(value, [1, 1, tiles.keys, value_padded]),
        )
    launch(
        attention_kernel, (programs, splits),
        target, query, *sources, mask, survey, partial_stats,
        queries, keys, heads // pack, band, split_tiles,
        scale if natural else scale * math.log2(math.e),
        *target_steps, *query.stride(), *key.stride(), *value.stride(),
        *mask_steps, 0 if mask is None else keys, *survey_steps,
        size, padded, value_size, value_padded, group, pack, tiles.rows, tiles.keys,
        is_causal, one_mask_row, natural,
        tma, FLOAT32_PRECISION if query.itemsize == 4 else None, tiles.masked_stages,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip
    if splits > 1:
        launch(
            combine_splits, (batch * heads * queries,),
            out, target, partial_stats, queries, heads, splits, *out.stride()[:3],
            value_size, value_padded, MOST_SPLITS, natural,
        )  # fmt: skip


def _classify(queries: Any, keys: Any, mask: Tensor | None, is_causal: bool) -> Work:
    # A symbolic length is never compared, since the program must hold for all its values.
    if isinstance(queries, int) and queries <= MOST_DECODE_QUERIES:
        return "decode"
    if mask is None:
        return "causal" if is_causal else "full"
    is_long = not isinstance(keys, int) or keys >= LEAST_KEYS_TO_SURVEY
    return "surveyed" if mask.dtype == torch.bool and is_long else "masked"


def _broadcast_steps(tensor: Tensor) -> tuple[Any, ...]:
    """Strides, with 0 for a size of 1: its stride is arbitrary, and would recompile the kernel."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(0 if size == 1 else step for size, step in pairs)


def _survey(mask: Tensor, steps: tuple[Any, ...], tiles: Tiles) -> tuple[Tensor, tuple[Any, ...]]:
    batch, heads, rows = (1 if steps[dim] == 0 else mask.shape[dim] for dim in range(3))
    keys, row_tiles = mask.shape[3], ceil_div(rows, tiles.rows)
    survey = mask.new_zeros((batch, heads, row_tiles, 5), dtype=torch.int32)
    launch(
        survey_mask, (batch * heads * row_tiles * ceil_div(keys, tiles.keys),),
        survey, mask, rows, keys, heads, *steps, 1 if steps[2] == 0 else tiles.rows, tiles.keys,
    )  # fmt: skip
    return survey, tuple(0 if steps[dim] == 0 else survey.stride(dim) for dim in range(3))


def _splits(
    work: Work, programs: Any, keys: Any, tiles: Tiles, device: torch.device
) -> tuple[int, int]:
    """Among how many programs the keys are divided, and how many tiles each one takes."""
    if work != "decode" or not (isinstance(programs, int) and isinstance(keys, int)):
        return 1, 0
    to_fill_device = PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device) // programs
    wanted = max(min(to_fill_device, keys // LEAST_KEYS_IN_SPLIT, MOST_SPLITS), 1)
    key_tiles = ceil_div(keys, tiles.keys)
    each = ceil_div(key_tiles, wanted)
    return ceil_div(key_tiles, each), each


def _suits_tma(tensor: Tensor) -> bool:
    if is_tracing() or tensor.itemsize != 2:
        return False
    *outer, last = tensor.stride()
    return last == 1 and is_aligned(tensor) and all(step and step % 8 == 0 for step in outer)
