"""Flash attention without a mask tensor on Hopper, in Gluon, with specialised warps.

One warp streams keys and values through two rings by TMA. Each of two warpgroups has 64 queries.
It starts one key tile's scores and the last tile's values together, and takes the softmax while the
values are still being multiplied. The result leaves through the queries' buffer.

A ring is its buffers, and for each a barrier that says that it is full and one that it is empty.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ..gluon import barrier, load_by_tma, store_by_tma
from .flash import exponent_base, place_in_grid, quick_tanh

# fmt: off


@gluon.jit(do_not_specialize=["query_count", "key_count", "head_count", "band"])
def specialized_attention(
    out, query, key, value, sinks,
    query_count, key_count, head_count, band, scale, before_cap, sink_step,
    GROUP: gl.constexpr, BEHIND: gl.constexpr, AHEAD: gl.constexpr, CAPPED: gl.constexpr,
):
    """A tile has the sizes of the descriptors."""
    KEYS: gl.constexpr = key.block_shape[2]
    batch, head, tile = place_in_grid(gl.cdiv(query_count, 128), band, head_count)
    first, end = gl.to_tensor(0), gl.cdiv(key_count, KEYS)  # Key tiles, and at least one.
    if AHEAD is not None:
        end = gl.minimum(end, (tile * 128 + 127 + AHEAD) // KEYS + 1)
    if BEHIND is not None:
        first = gl.minimum(gl.maximum(tile * 128 - BEHIND, 0) // KEYS, end - 1)
    sink = gl.to_tensor(-float("inf"))
    if sinks is not None:
        sink = gl.load(sinks + head * sink_step).to(gl.float32) * 1.4426950408889634

    rings = (_ring(query, 1), _ring(key, 2), _ring(value, 2))
    hopper.fence_async_shared()
    work = (batch, head, tile * 128, first, end)
    scoring = (gl.to_tensor(key_count), scale, before_cap, sink)
    gl.warp_specialize([
        (_consume, (out, rings, work, scoring, gl.constexpr(0), BEHIND, AHEAD, CAPPED)),
        (_consume, (out, rings, work, scoring, gl.constexpr(1), BEHIND, AHEAD, CAPPED)),
        (_produce, (query, key, value, rings, work, GROUP)),
    ], [4, 1], [232, 40])


@gluon.jit
def _ring(source, READERS: gl.constexpr):
    buffers = gl.allocate_shared_memory(
        source.dtype, [2, 1, 1, source.block_shape[2], source.block_shape[3]], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(2):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), READERS)
    return buffers, full, empty


@gluon.jit
def _fill(ring, count, source, batch, head, row):
    """Load the ring's ``count``-th tile. A new barrier's phase before the first counts as over."""
    buffers, full, empty = ring
    mbarrier.wait(empty.index(count % 2), count // 2 & 1 ^ 1)
    mbarrier.expect(full.index(count % 2), source.block_type.nbytes)
    load_by_tma(source, [batch, head, row, 0], full.index(count % 2), buffers.index(count % 2))


@gluon.jit
def _filled(ring, count):
    mbarrier.wait(ring[1].index(count % 2), count // 2 & 1)
    return ring[0].index(count % 2).reshape([ring[0].shape[3], ring[0].shape[4]])


@gluon.jit
def _release(ring, count):
    barrier()
    mbarrier.arrive(ring[2].index(count % 2))


@gluon.jit
def _produce(query, key, value, rings, work, GROUP: gl.constexpr):
    KEYS: gl.constexpr = key.block_shape[2]
    batch, head, row, first, end = work
    _fill(rings[0], 0, query, batch, head, row)
    _fill(rings[1], 0, key, batch, head // GROUP, first * KEYS)
    _fill(rings[0], 1, query, batch, head, row + 64)
    for index in range(first, end):
        if index + 1 < end:
            _fill(rings[1], index + 1 - first, key, batch, head // GROUP, (index + 1) * KEYS)
        _fill(rings[2], index - first, value, batch, head // GROUP, index * KEYS)


@gluon.jit
def _consume(
    out, rings, work, scoring,
    OWN: gl.constexpr, BEHIND: gl.constexpr, AHEAD: gl.constexpr, CAPPED: gl.constexpr,
):
    KEYS: gl.constexpr = rings[1][0].shape[3]
    WIDTH: gl.constexpr = rings[2][0].shape[4]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    batch, head, row, first, end = work
    row += 64 * OWN
    # A sink is one more key without a value.
    row_max = gl.zeros((64,), gl.float32, gl.SliceLayout(1, SCORES)) + scoring[3]
    row_sum = gl.where(row_max == -float("inf"), 0.0, 1.0 + 0.0 * row_max)
    blank = gl.zeros((64, KEYS), gl.float32, SCORES)
    total = gl.zeros((64, WIDTH), gl.float32, SUMS)

    queries, keys = _filled(rings[0], OWN), _filled(rings[1], 0).permute((1, 0))
    scores = hopper.warpgroup_mma(queries, keys, blank, use_acc=False, is_async=True)
    scores = hopper.warpgroup_mma_wait(0, (scores,))
    _release(rings[1], 0)
    scores, row_max, row_sum, decay = _softmax(
        scores, row_max, row_sum, row, first * KEYS, scoring, BEHIND, AHEAD, CAPPED, out.dtype)
    weights = gl.convert_layout(scores.to(out.dtype), LEFT)
    for count in range(1, end - first):
        later = _filled(rings[1], count).permute((1, 0))
        started = hopper.warpgroup_mma(queries, later, blank, use_acc=False, is_async=True)
        total = _by_row(total, decay)
        adding = hopper.warpgroup_mma(weights, _filled(rings[2], count - 1), total, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, (started,))
        _release(rings[1], count)
        scores, row_max, row_sum, decay = _softmax(
            scores, row_max, row_sum, row, (first + count) * KEYS, scoring,
            BEHIND, AHEAD, CAPPED, out.dtype)
        _filled(rings[2], count - 1)  # Its loop keeps ptxas from waiting before the softmax.
        total, scores = hopper.warpgroup_mma_wait(0, (adding, scores))
        _release(rings[2], count - 1)
        weights = gl.convert_layout(scores.to(out.dtype), LEFT)
    total = _by_row(total, decay)
    last = hopper.warpgroup_mma(weights, _filled(rings[2], end - first - 1), total, is_async=True)
    factor = 1.0 / gl.where(row_sum == 0.0, 1.0, row_sum)
    total = hopper.warpgroup_mma_wait(0, (last,))

    queries.store(_by_row(total, factor).to(out.dtype))
    hopper.fence_async_shared()
    barrier()
    store_by_tma(out, [batch, head, row, 0], rings[0][0].index(OWN))
    tma.store_wait(0)


@gluon.jit
def _by_row(total, factors):
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def _softmax(
    scores, row_max, row_sum, row, start, scoring,
    BEHIND: gl.constexpr, AHEAD: gl.constexpr, CAPPED: gl.constexpr, dtype: gl.constexpr,
):
    """One step of the online softmax. The last result scales what was summed before."""
    KEYS: gl.constexpr = scores.shape[1]
    key_count, scale, before_cap, _ = scoring
    if CAPPED:
        scores = quick_tanh(scores * before_cap, dtype)
    at_edge = start + KEYS > key_count
    if AHEAD is not None:
        at_edge |= start + KEYS - 1 > row + AHEAD
    if BEHIND is not None:
        at_edge |= start < row + 63 - BEHIND
    if at_edge:
        positions = row - start + gl.arange(0, 64, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))[None, :]
        last = key_count - 1 - start
        if AHEAD is not None:
            last = gl.minimum(positions + AHEAD, last)
        visible = columns <= last
        if BEHIND is not None:
            visible = visible & (columns >= positions - BEHIND)
        scores = gl.where(visible, scores, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    base = exponent_base(new_max)
    weights, decay = gl.exp2(gl.fma(scores, scale, -base[:, None])), gl.exp2(row_max - base)
    return weights, new_max, row_sum * decay + gl.sum(weights, 1), decay
