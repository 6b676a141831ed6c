"""Attention of one query in each row, over the keys between two bounds that lie in memory.

A program takes the query heads that share a key head, and an equal share of the keys within the
bounds, so the time follows their number and not the cache's size. With a ``position`` it first
applies the heads' norms and RoPE, and the first share takes the new key and value from registers
and writes them to the cache. No program reads that slot, so none waits for the write.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from ..attention.flash import absorb, exponent_base, quick_tanh
from .norm import with_gain
from .overlap import prefetch

# fmt: off


@triton.jit
def decode_attention_kernel(
    out, stats, query, key, value, keys, values, position, mask, after, last,
    cos, sin, query_gain, key_gain, sinks, scale, eps,
    query_batch, query_head, key_batch, key_head, value_batch, value_head,
    keys_batch, keys_head, keys_row, values_batch, values_head, values_row,
    mask_batch, mask_head, mask_step, after_batch, last_batch, cos_batch, sin_batch,
    SLOTS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_PADDED: tl.constexpr,
    KEYS: tl.constexpr, SPLITS: tl.constexpr, NORM: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr, THREADS: tl.constexpr, CAP: tl.constexpr, SINK_STEP: tl.constexpr,
):
    """HEADS counts key heads. With ``stats``, ``out`` takes each share's sums, undivided."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    batch, head = (tl.program_id(0) // HEADS).to(tl.int64), (tl.program_id(0) % HEADS).to(tl.int64)
    keys += batch * keys_batch + head * keys_head
    values += batch * values_batch + head * values_head
    if OVERLAP:
        if THREADS > 0:  # The bounds may be stale here, which at worst fetches the wrong tile.
            _, _, start, end = _share(after, last, batch * after_batch, batch * last_batch,
                                      SLOTS, KEYS, SPLITS)
            is_first = (tl.arange(0, THREADS) == 0) & (start < end)
            count = tl.where(is_first, tl.minimum(end - start, KEYS), 0)
            count *= keys.dtype.element_ty.primitive_bitwidth // 8
            start += tl.zeros((THREADS,), tl.int32)
            prefetch(keys + start.to(tl.int64) * SIZE, count * SIZE)
            prefetch(values + start.to(tl.int64) * VALUE_SIZE, count * VALUE_SIZE)
        tl.extra.cuda.gdc_wait()

    first, stop, start, end = _share(after, last, batch * after_batch, batch * last_batch,
                                     SLOTS, KEYS, SPLITS)
    members = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    heads = head * GROUP + tl.minimum(members, GROUP - 1)
    features, value_features = tl.arange(0, PADDED)[None, :], tl.arange(0, VALUE_PADDED)[None, :]
    in_key, in_value = features < SIZE, value_features < VALUE_SIZE
    if cos is not None:
        cos += batch * cos_batch
        sin += batch * sin_batch
    if mask is not None:
        mask += batch * mask_batch + heads * mask_head
    queries = _head(query + batch * query_batch + heads * query_head, query_gain, cos, sin, eps,
                    SIZE, PADDED, NORM)
    scale = tl.cast(scale, tl.float32)
    acc = tl.zeros((ROWS, VALUE_PADDED), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)

    slot = -1
    if position is not None:
        given = tl.load(position)
        fits = (given >= 0) & (given < SLOTS)
        slot = tl.where(fits, given, 0).to(tl.int32)
        if tl.program_id(1) == 0:
            here = tl.zeros((1, 1), tl.int64)
            new_key = _head(key + batch * key_batch + head * key_head + here, key_gain, cos, sin,
                            eps, SIZE, PADDED, NORM)
            new_value = tl.load(value + batch * value_batch + head * value_head + value_features,
                                in_value, 0.0)
            writes = fits & (tl.program_id(2) == 0)
            # Without the comparisons, the interpreter of Triton 3.9 makes integers of these masks.
            tl.store(keys + slot.to(tl.int64) * keys_row + features, new_key,
                     (in_key & writes) != 0)
            tl.store(values + slot.to(tl.int64) * values_row + value_features, new_value,
                     (in_value & writes) != 0)
            score = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1)[:, None] * scale
            score = _capped(score, CAP, queries.dtype)
            within = ((slot >= first) & (slot < stop) & (here == 0)) != 0
            row_max = tl.reshape(_masked(score, mask, slot + here, mask_step, within), (ROWS,))
            # The weight of the one key so far. A slot outside the cache must not go unnoticed.
            row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0 + 0.0 * row_max)
            row_sum = tl.where(fits, row_sum, float("nan"))
            acc = row_sum[:, None] * new_value.to(tl.float32)

    for tile in range(start, end, KEYS):
        slots = tile + tl.arange(0, KEYS)
        stored = (slots < end) & (slots != slot)
        wide = slots.to(tl.int64)[:, None]
        old_keys = tl.load(keys + wide * keys_row + features, stored[:, None] & in_key, 0.0)
        old_values = tl.load(values + wide * values_row + value_features,
                             stored[:, None] & in_value, 0.0)
        scores = tl.dot(queries, old_keys.T, input_precision=PRECISION) * scale
        scores = _capped(scores, CAP, queries.dtype)
        scores = _masked(scores, mask, slots[None, :], mask_step, stored[None, :])
        acc, row_sum, row_max = absorb(acc, row_sum, row_max, scores, old_values, scale, True,
                                       PRECISION)

    if sinks is not None:  # One more key without a value, which the first share takes.
        sink = tl.reshape(tl.load(sinks + heads * SINK_STEP), (ROWS,)).to(tl.float32)
        sink = tl.where(tl.program_id(1) == 0, sink, -float("inf"))
        top = tl.maximum(row_max, sink)
        decay = tl.exp(row_max - exponent_base(top))
        row_sum = row_sum * decay + tl.exp(sink - exponent_base(top))
        acc, row_max = acc * decay[:, None], top

    place = (batch * (HEADS * GROUP) + heads) * SPLITS + tl.program_id(1)
    if stats is not None:
        tl.store(stats + place * 2, row_max[:, None], members < GROUP)
        tl.store(stats + place * 2 + 1, row_sum[:, None], members < GROUP)
    else:
        acc *= 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)[:, None]
    tl.store(out + place * VALUE_SIZE + value_features, acc.to(out.dtype.element_ty),
             (members < GROUP) & in_value)


@triton.jit
def _share(after, last, after_place, last_place,
           SLOTS: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr):
    """The range of all keys within the bounds, and this program's part of it."""
    first, stop = 0, SLOTS
    if after is not None:
        bound = tl.load(after + after_place, volatile=True)
        first = (tl.minimum(tl.maximum(bound, -1), SLOTS - 1) + 1).to(tl.int32)
    if last is not None:
        bound = tl.load(last + last_place, volatile=True)
        stop = (tl.minimum(tl.maximum(bound, -1), SLOTS - 1) + 1).to(tl.int32)
    each = tl.cdiv(tl.maximum(stop - first, 0), KEYS * SPLITS) * KEYS
    start = first + tl.program_id(1) * each
    return first, stop, start, tl.minimum(start + each, stop)


@triton.jit
def _capped(scores, CAP: tl.constexpr, dtype: tl.constexpr):
    if CAP is not None:
        scores = quick_tanh(scores * (1.0 / CAP), dtype) * CAP
    return scores


@triton.jit
def _masked(scores, mask, slots, step, visible):
    if mask is not None:
        given = tl.load(mask + slots.to(tl.int64) * step, visible, 0)
        if mask.dtype.element_ty.is_floating():
            scores += given.to(tl.float32)
        else:
            visible = given != 0
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _head(source, gain, cos, sin, eps,
          SIZE: tl.constexpr, PADDED: tl.constexpr, NORM: tl.constexpr):
    """Heads after their norm and RoPE. ``source`` has a pointer for each."""
    dtype: tl.constexpr = source.dtype.element_ty
    features = tl.arange(0, PADDED)[None, :]
    inside = features < SIZE
    partners = (features + SIZE // 2) % SIZE
    x = tl.load(source + features, inside, 0.0)
    turned = tl.load(source + partners, inside, 0.0) if cos is not None else x
    if NORM != "none":
        wide = x.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / SIZE + tl.cast(eps, tl.float32))
        x = with_gain(wide * factor, gain, features, inside, NORM, dtype).to(dtype)
        turned = turned.to(tl.float32) * factor
        turned = with_gain(turned, gain, partners, inside, NORM, dtype).to(dtype)
    if cos is not None:
        straight = x.to(tl.float32) * tl.load(cos + features, inside, 0.0).to(tl.float32)
        across = turned.to(tl.float32) * tl.load(sin + features, inside, 0.0).to(tl.float32)
        across = tl.where(features < SIZE // 2, -across, across).to(dtype).to(tl.float32)
        x = (straight.to(dtype).to(tl.float32) + across).to(dtype)
    return x
