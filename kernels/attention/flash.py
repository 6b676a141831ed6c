"""Flash attention, forward only.

A program takes ROWS queries of one head and walks over tiles of KEYS keys with an online softmax
in base 2. Its key tiles lie in four ranges::

    0 ... first ... clear_first ... clear_end ... end ...
    skipped   | masked |    clear     | masked |   skipped

Clear tiles run in a loop with no masking at all. The ranges come from the band around the diagonal,
the end of the keys, and what ``survey_mask`` found in a boolean mask.

With few queries, a tile's rows are filled with the PACK query heads that share a key head, and the
keys are split among programs whose partial sums ``combine_splits`` adds up.

With TMA, keys and values are tensor descriptors; otherwise they are pointers with any strides.
"""

# Triton gives annotations a meaning of its own, so kernels leave their tensors unannotated.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from triton.language.extra import libdevice

# fmt: off


@triton.jit
def _load_keys(
    source, batch, head, start, key_count, key_step, step,
    KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TMA: tl.constexpr, AT_EDGE: tl.constexpr,
):
    if TMA:
        tile = source.load([batch, head, start, 0]).reshape(KEYS, PADDED)
    else:
        keys = start + tl.arange(0, KEYS)[:, None]
        features = tl.arange(0, PADDED)[None, :]
        pointers = source + keys.to(tl.int64) * key_step + features.to(tl.int64) * step
        if AT_EDGE:
            tile = tl.load(pointers, (keys < key_count) & (features < SIZE), 0.0)
        elif SIZE < PADDED:
            tile = tl.load(pointers, features < SIZE, 0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def quick_tanh(x, dtype: tl.constexpr):
    if dtype == tl.bfloat16:  # One instruction, right to 11 bits, where eager keeps 8.
        return tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        return libdevice.tanh(x)


@triton.jit
def exponent_base(row_max):
    # A row that has seen no key yet would compute -inf - -inf.
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def absorb(
    acc, row_sum, row_max, scores, values, scale, NATURAL: tl.constexpr, PRECISION: tl.constexpr
):
    """One step of the online softmax."""
    if NATURAL:
        # Scores are scaled already. Subtract first: finfo.min * log2(e) would overflow.
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = exponent_base(new_max)
        weights = tl.exp2((scores - base[:, None]) * 1.4426950408889634)
        decay = tl.exp2((row_max - base) * 1.4426950408889634)
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        base = exponent_base(new_max)
        weights = tl.exp2(scores * scale - base[:, None])
        decay = tl.exp2(row_max - base)
    row_sum = row_sum * decay + tl.sum(weights, 1)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], PRECISION)
    return acc, row_sum, new_max


@triton.jit
def place_in_grid(tiles, band, head_count):
    """The batch, the head and the tile of queries of this program.

    A band of heads whose keys fit in L2 runs together, the longest causal tiles first.
    """
    band_start = tl.program_id(0) // (band * tiles) * band
    band_size = tl.minimum(band, tl.num_programs(0) // tiles - band_start)
    place = tl.program_id(0) % (band * tiles)
    head = band_start + place % band_size
    return head // head_count, head % head_count, tiles - 1 - place // band_size


@triton.jit(do_not_specialize=[
    "query_count", "key_count", "head_count", "band", "split_tiles",
    "survey_batch", "survey_head", "survey_tile",
])
def attention_kernel(
    out, query, key, value, mask, sinks, survey, partial_stats,
    query_count, key_count, head_count, band, split_tiles, scale, before_cap, sink_step,
    out_batch, out_head, out_row, out_split,
    query_batch, query_head, query_row, query_step,
    key_batch, key_head, key_row, key_step,
    value_batch, value_head, value_row, value_step,
    mask_batch, mask_head, mask_row, mask_step, mask_width,
    survey_batch, survey_head, survey_tile,
    SIZE: tl.constexpr, PADDED: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_PADDED: tl.constexpr,
    GROUP: tl.constexpr, PACK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BEHIND: tl.constexpr, AHEAD: tl.constexpr, CAPPED: tl.constexpr,
    ONE_MASK_ROW: tl.constexpr, NATURAL: tl.constexpr,
    TMA: tl.constexpr, PRECISION: tl.constexpr, MASKED_STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """``head_count`` counts packs of heads. NATURAL: the scale is applied before the maximum."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()  # combine_splits gets ready while this runs
    batch, pack, tile = place_in_grid(tl.cdiv(query_count * PACK, ROWS), band, head_count)
    first_head = pack * PACK
    shared_head = first_head // GROUP

    wide_batch = batch.to(tl.int64)
    rows = tile * ROWS + tl.arange(0, ROWS)[:, None]
    positions = rows // PACK
    heads = (first_head + rows % PACK if PACK > 1 else first_head).to(tl.int64)
    in_rows = positions < query_count
    features = tl.arange(0, PADDED)[None, :]
    query += wide_batch * query_batch + heads * query_head + positions.to(tl.int64) * query_row
    queries = tl.load(query + features.to(tl.int64) * query_step, in_rows & (features < SIZE), 0.0)
    if not TMA:
        key += wide_batch * key_batch + shared_head.to(tl.int64) * key_head
        value += wide_batch * value_batch + shared_head.to(tl.int64) * value_head

    first, end = 0, tl.cdiv(key_count, KEYS)
    clear_first, clear_end = 0, key_count // KEYS
    first_position = tile * ROWS // PACK
    last_position = tl.minimum((tile * ROWS + ROWS - 1) // PACK, query_count - 1)
    if AHEAD is not None:
        end = tl.minimum(end, (last_position + AHEAD) // KEYS + 1)
        clear_end = tl.minimum(clear_end, (first_position + AHEAD + 1) // KEYS)
    if mask is not None:
        mask += wide_batch * mask_batch
        if ONE_MASK_ROW:
            mask += first_head.to(tl.int64) * mask_head
        else:
            mask += heads * mask_head + positions.to(tl.int64) * mask_row
    if survey is not None:
        survey += wide_batch * survey_batch + first_head.to(tl.int64) * survey_head
        survey += tile * survey_tile
        key_tiles = tl.cdiv(key_count, KEYS)
        first, end = key_tiles - tl.load(survey), tl.minimum(end, tl.load(survey + 1))
        clear_first, last_clear = key_tiles - tl.load(survey + 2), tl.load(survey + 3)
        unbroken = last_clear - clear_first == tl.load(survey + 4)
        clear_end = tl.where(unbroken, tl.minimum(clear_end, last_clear), 0)
    if BEHIND is not None:
        first = tl.maximum(first, tl.maximum(first_position - BEHIND, 0) // KEYS)
        clear_first = tl.maximum(clear_first, tl.cdiv(tl.maximum(last_position - BEHIND, 0), KEYS))
    if partial_stats is not None:
        first = tl.maximum(first, tl.program_id(1) * split_tiles)
        end = tl.minimum(end, (tl.program_id(1) + 1) * split_tiles)
    clear_first = tl.maximum(clear_first, first)
    clear_count = 0

    scale = tl.cast(scale, tl.float32)
    acc = tl.zeros((ROWS, VALUE_PADDED), tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    if sinks is not None:  # One more key without a value, which the first split takes.
        sink = tl.load(sinks + tl.where(in_rows, heads, 0) * sink_step).to(tl.float32)
        sink = tl.reshape(sink if NATURAL else sink * 1.4426950408889634, (ROWS,))
        row_max = tl.where(tl.program_id(1) == 0, sink, row_max)
        row_sum = tl.where(row_max == -float("inf"), 0.0, 1.0 + 0.0 * row_max)
    if mask is None or survey is not None:
        clear_count = tl.maximum(tl.minimum(clear_end, end) - clear_first, 0)
        for index in range(clear_first, clear_first + clear_count):
            start = index * KEYS
            keys = _load_keys(key, batch, shared_head, start, key_count, key_row, key_step,
                              KEYS, SIZE, PADDED, TMA, False)
            scores = tl.dot(queries, keys.T, input_precision=PRECISION)
            if CAPPED:
                scores = quick_tanh(scores * tl.cast(before_cap, tl.float32), queries.dtype)
            if NATURAL:
                scores *= scale
            values = _load_keys(value, batch, shared_head, start, key_count, value_row, value_step,
                                KEYS, VALUE_SIZE, VALUE_PADDED, TMA, False)
            acc, row_sum, row_max = absorb(acc, row_sum, row_max, scores, values, scale,
                                           NATURAL, PRECISION)

    for index in tl.range(first, end - clear_count, num_stages=MASKED_STAGES):
        start = tl.where(index < clear_first, index, index + clear_count) * KEYS
        columns = start + tl.arange(0, KEYS)[None, :]
        keys = _load_keys(key, batch, shared_head, start, key_count, key_row, key_step,
                          KEYS, SIZE, PADDED, TMA, True)
        scores = tl.dot(queries, keys.T, input_precision=PRECISION)
        if CAPPED:
            scores = quick_tanh(scores * tl.cast(before_cap, tl.float32), queries.dtype)
        if NATURAL:
            scores *= scale
        if mask is not None:
            in_mask = columns < mask_width if ONE_MASK_ROW else in_rows & (columns < mask_width)
            given = tl.load(mask + columns.to(tl.int64) * mask_step, in_mask, 0)
            if mask.dtype.element_ty.is_floating():
                scores += given.to(tl.float32)
                visible = columns < key_count
            else:
                visible = given != 0
        else:
            visible = columns < key_count
        if AHEAD is not None:
            visible = visible & (columns <= positions + AHEAD)
        if BEHIND is not None:
            visible = visible & (columns >= positions - BEHIND)
        scores = tl.where(visible, scores, -float("inf"))
        values = _load_keys(value, batch, shared_head, start, key_count, value_row, value_step,
                            KEYS, VALUE_SIZE, VALUE_PADDED, TMA, True)
        acc, row_sum, row_max = absorb(acc, row_sum, row_max, scores, values, scale,
                                       NATURAL, PRECISION)

    place_out = wide_batch * out_batch + heads * out_head + positions.to(tl.int64) * out_row
    if partial_stats is not None:
        place_out += tl.program_id(1) * out_split
        partial_stats += place_out // VALUE_SIZE * 2
        tl.store(partial_stats, row_max[:, None], in_rows)
        tl.store(partial_stats + 1, row_sum[:, None], in_rows)
    else:
        acc *= 1.0 / tl.where(row_sum == 0.0, 1.0, row_sum)[:, None]
    features = tl.arange(0, VALUE_PADDED)[None, :]
    tl.store(out + place_out + features, acc.to(out.dtype.element_ty),
             in_rows & (features < VALUE_SIZE))


@triton.jit(do_not_specialize=["query_count", "head_count", "split_count"])
def combine_splits(
    out, partial, partial_stats, query_count, head_count, split_count,
    out_batch, out_head, out_row,
    SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr, NATURAL: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """One output row from ``partial`` [batch, head, query, split, SIZE], row maxima and sums."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    in_splits = tl.arange(0, SPLITS) < split_count
    splits = row * split_count + tl.arange(0, SPLITS)
    features = tl.arange(0, PADDED)
    row_maxima = tl.load(partial_stats + splits * 2, in_splits, -float("inf"))
    row_sums = tl.load(partial_stats + splits * 2 + 1, in_splits, 0.0)
    parts = tl.load(partial + splits[:, None] * SIZE + features[None, :],
                    in_splits[:, None] & (features[None, :] < SIZE), 0.0)
    gaps = row_maxima - exponent_base(tl.max(row_maxima, 0))
    decay = tl.exp2(gaps * 1.4426950408889634 if NATURAL else gaps)
    row_sum = tl.sum(row_sums * decay, 0)
    acc = tl.sum(parts * decay[:, None], 0) / tl.where(row_sum == 0.0, 1.0, row_sum)
    head = row // query_count
    out += head // head_count * out_batch + head % head_count * out_head
    tl.store(out + row % query_count * out_row + features, acc.to(out.dtype.element_ty),
             features < SIZE)


@triton.jit(do_not_specialize=["row_count", "head_count"])
def survey_mask(
    survey, mask, row_count, key_count, head_count, mask_batch, mask_head, mask_row, mask_step,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    """Gather, into five zeroed integers for each row of tiles, where a boolean mask is true.

    They are the first tile with any true entry (counted from the right) and the end of those
    tiles, the same two for tiles that are all true, and the number of these.
    """
    key_tiles, row_tiles = tl.cdiv(key_count, KEYS), tl.cdiv(row_count, ROWS)
    strip, index = (tl.program_id(0) // key_tiles).to(tl.int64), tl.program_id(0) % key_tiles
    head = strip // row_tiles
    rows = strip % row_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    columns = index * KEYS + tl.arange(0, KEYS)[None, :]
    mask += head // head_count * mask_batch + head % head_count * mask_head + rows * mask_row
    inside = (rows < row_count) & (columns < key_count)
    given = tl.load(mask + columns.to(tl.int64) * mask_step, inside, 0)
    true_count = tl.sum((given != 0).to(tl.int32))
    survey += strip * 5
    if true_count > 0:
        tl.atomic_max(survey, key_tiles - index, sem="relaxed")
        tl.atomic_max(survey + 1, index + 1, sem="relaxed")
    if true_count == tl.minimum(row_count - strip % row_tiles * ROWS, ROWS) * KEYS:
        tl.atomic_max(survey + 2, key_tiles - index, sem="relaxed")
        tl.atomic_max(survey + 3, index + 1, sem="relaxed")
        tl.atomic_add(survey + 4, 1, sem="relaxed")
