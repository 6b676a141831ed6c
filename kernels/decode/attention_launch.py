"""Launch the attention of ``attention.py``, and the kernel that adds up its shares."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention.flash import combine_splits
from ..launch import (
    FLOAT32_PRECISION,
    Launch,
    Launcher,
    Passing,
    allocator,
    broadcast_steps,
    ceil_div,
    is_aligned,
    multiprocessors,
    power_of_2,
)
from .attention import decode_attention_kernel
from .overlap import can_overlap

ROWS, WARPS = 16, 4
MOST_SPLITS = 32


class Operands(NamedTuple):
    """The kernel's tensors. Those of heads have four axes, and a last stride of 1."""

    query: Any
    key: Any
    value: Any
    keys: Any
    values: Any
    position: Any
    mask: Any
    after: Any
    last: Any
    cos: Any
    sin: Any
    query_gain: Any
    key_gain: Any
    sinks: Any


def prepare(
    scale: float | None, cap: float | None, norm: str, eps: float, out: Tensor, *tensors: Any
) -> Launcher:
    """``tensors`` are the ``Operands``. ``out`` is contiguous."""
    given, device = Operands(*tensors), out.device
    batch, heads, _, size = map(int, given.query.shape)
    _, key_heads, slots, value_size = map(int, given.values.shape)
    group = heads // key_heads
    padded, value_padded = (max(power_of_2(each), 16) for each in (size, value_size))
    row_bytes = max(padded, value_padded) * out.itemsize
    programs = batch * key_heads * ceil_div(group, ROWS)
    keys = 64 if row_bytes <= 256 and programs >= 64 else 32
    to_fill_device = (4 if programs >= 64 else 2) * multiprocessors(device) // programs
    splits = max(min(to_fill_device, ceil_div(slots, keys), MOST_SPLITS), 1)
    overlap = can_overlap(device)
    is_dense = all(
        is_aligned(each) and each.is_contiguous() and each.shape[3] * each.itemsize % 16 == 0
        for each in (given.keys, given.values)
    )
    mask_batch, mask_head, _, mask_step = _steps(given.mask)
    main = Launch(
        decode_attention_kernel, (batch * key_heads, splits, ceil_div(group, ROWS)),
        size**-0.5 if scale is None else float(scale), float(eps),
        *(step for each in (given.query, given.key, given.value) for step in _steps(each)[:2]),
        *_steps(given.keys)[:3], *_steps(given.values)[:3], mask_batch, mask_head, mask_step,
        *(_steps(each)[0] for each in (given.after, given.last, given.cos, given.sin)),
        slots, key_heads, group, ROWS, size, padded, value_size, value_padded,
        keys, splits, norm, FLOAT32_PRECISION if out.itemsize == 4 else None,
        overlap, 32 * WARPS if is_dense else 0, cap and float(cap), _steps(given.sinks)[1],
        num_warps=WARPS, num_stages=3 if row_bytes <= 512 else 2, launch_pdl=overlap,
    )  # fmt: skip
    if splits == 1:
        return Passing(lambda out, *others: (out, None, *others), main)
    combine = Launch(
        combine_splits, (batch * heads,), 1, heads, splits, *out.stride()[:3],
        value_size, value_padded, power_of_2(splits), True, overlap, launch_pdl=overlap,
    )  # fmt: skip
    new_partial, new_stats = (
        allocator(out.new_empty((batch, heads, splits, width), dtype=torch.float32))
        for width in (value_size, 2)
    )

    def launch(out: Tensor, *others: Any) -> None:
        partial, stats = new_partial(), new_stats()
        main(partial, stats, *others)
        combine(out, partial, stats)

    return launch


def _steps(tensor: Tensor | None) -> tuple[Any, ...]:
    return (0,) * 4 if tensor is None else broadcast_steps(tensor.shape, tensor.stride(), 4)
