"""16-bit rows times packed weights on Hopper, in Gluon.

WGMMA takes its left operand from registers, so the product is made transposed: codes come through
a ring of stages by TMA, and are unpacked in the very registers that the tensor cores read. While
they multiply one run of 64 terms, the next is unpacked. A weight is rounded as ``dequantize`` does.

A program has CHANNELS of a weight, or half as many of each part of a gated one, for ROWS rows and
a share of the terms, which is so many ``steps`` long.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..decode.overlap import prefetch
from ..gluon import barrier, load_by_tma

# fmt: off


@gluon.jit
def multiply_mixed(
    epilogue: gl.constexpr, KINDS: gl.constexpr, PARTS: gl.constexpr, HEIGHTS: gl.constexpr,
    x, codes, scales, outputs, inputs, rows, steps,
    WIDTH: gl.constexpr, GROUPS: gl.constexpr, GROUP: gl.constexpr, STAGES: gl.constexpr,
    AHEAD: gl.constexpr,
):
    """A tile has the sizes of the descriptors. Shares are stored one under another.

    With AHEAD, a channel's scales fill whole lines of 16 bytes, and are prefetched.
    """
    ROWS: gl.constexpr = x.block_shape[0]
    TERMS: gl.constexpr = x.block_shape[1]
    COLUMNS: gl.constexpr = codes[0].block_shape[0]
    CHANNELS: gl.constexpr = PARTS * COLUMNS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, ROWS, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    tl.extra.cuda.gdc_launch_dependents()

    # Tiles of rows come first in the grid, so that those of one weight tile meet in L2.
    across = gl.cdiv(rows, ROWS)
    row, first = gl.program_id(0) % across * ROWS, gl.program_id(0) // across * COLUMNS
    which, own_scales, offset, height = 0, scales[0], 0, HEIGHTS[0]
    for i in gl.static_range(1, len(HEIGHTS)):
        is_later = first >= gl.cdiv(height, COLUMNS) * COLUMNS
        first -= gl.where(is_later, gl.cdiv(height, COLUMNS) * COLUMNS, 0)
        offset += gl.where(is_later, height, 0)
        which = gl.where(is_later, i, which)
        own_scales = gl.where(is_later, scales[i], own_scales)
        height = gl.where(is_later, HEIGHTS[i], height)
    # The second part of a gated product is the next weight, or the lower half of the only one.
    LOWER: gl.constexpr = WIDTH if len(codes) == 1 else 0
    PER_CHANNEL: gl.constexpr = GROUPS * (TERMS // codes[0].block_shape[1])
    if AHEAD:
        BY_THREAD: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        lines = gl.arange(0, 32 * gl.num_warps(), BY_THREAD)
        wanted = (lines < COLUMNS) & (first + lines < height) & (gl.program_id(1) == 0)
        counts = gl.where(wanted, 2 * PER_CHANNEL, 0)
        lines = (first + lines).to(gl.int64)
        prefetch(own_scales + lines * PER_CHANNEL, counts)
        if PARTS == 2:
            prefetch(scales[len(scales) - 1] + (lines + LOWER) * PER_CHANNEL, counts)
    places = gl.arange(0, CHANNELS, gl.SliceLayout(1, LEFT))
    channels = gl.minimum(first + places % COLUMNS, height - 1).to(gl.int64)
    own_scales += channels * PER_CHANNEL
    if PARTS == 2:
        lower_scales = scales[len(scales) - 1] + (channels + LOWER) * PER_CHANNEL
        own_scales = gl.where(places < COLUMNS, own_scales, lower_scales)

    # Codes are in registers as soon as their step starts, so they need a stage less.
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, TERMS], x.layout),
        gl.allocate_shared_memory(
            codes[0].dtype, [STAGES - 1, CHANNELS, codes[0].block_shape[1]], codes[0].layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for i in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(i), 1)
    hopper.fence_async_shared()
    start = gl.program_id(1) * steps
    tl.extra.cuda.gdc_wait()

    for i in gl.static_range(STAGES - 1):
        _fill(ring, i, x, codes, which, row, first, start, steps, PARTS, LOWER)
    grids = _grids(own_scales, start, GROUPS, GROUP, TERMS, PER_CHANNEL > GROUPS)
    total = gl.zeros((CHANNELS, ROWS), gl.float32, SUMS)
    for step in range(gl.maximum(steps, 1)):  # Were it possibly empty, ptxas would not overlap.
        later_grids = _grids(own_scales, start + step + 1, GROUPS, GROUP, TERMS,
                             PER_CHANNEL > GROUPS)
        stage = step % STAGES
        mbarrier.wait(ring[2].index(stage), step // STAGES & 1)
        pieces = _split(ring[1].index(step % (STAGES - 1)).load(LEFT), TERMS // 32)
        for run in gl.static_range(TERMS // 64):
            weights = _beside(
                _unpacked(pieces[2 * run], grids[64 * run // GROUP], x.dtype),
                _unpacked(pieces[2 * run + 1], grids[(64 * run + 32) // GROUP], x.dtype),
            )
            right = ring[0].index(stage).slice(64 * run, 64, 1).permute((1, 0))
            total = hopper.warpgroup_mma(weights, right, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, (total,))
            if run == 0:  # The step before is done with its stage.
                barrier()
                _fill(ring, step + (STAGES - 1), x, codes, which, row, first, start, steps,
                      PARTS, LOWER)
        grids = later_grids
    total = hopper.warpgroup_mma_wait(0, (total,))
    barrier()
    for i in gl.static_range(STAGES):
        mbarrier.invalidate(ring[2].index(i))
    _finish(epilogue, KINDS, PARTS, total, outputs, inputs, row, offset + first, rows,
            offset + height, WIDTH)


@gluon.jit
def _fill(ring, step, x, codes, which, row, first, start, steps,
          PARTS: gl.constexpr, LOWER: gl.constexpr):
    COLUMNS: gl.constexpr = codes[0].block_shape[0]
    BYTES: gl.constexpr = codes[0].block_shape[1]
    stage, wanted = step % ring[0].shape[0], step < steps
    landed, place = ring[2].index(stage), ring[1].index(step % ring[1].shape[0])
    term, byte = (start + step) * x.block_shape[1], (start + step) * BYTES
    mbarrier.expect(landed, x.block_type.nbytes + PARTS * COLUMNS * BYTES, wanted)
    if PARTS == 2:
        load_by_tma(codes[0], [first, byte], landed, place.slice(0, COLUMNS), wanted)
        load_by_tma(codes[len(codes) - 1], [first + LOWER, byte], landed,
                    place.slice(COLUMNS, COLUMNS), wanted)
    else:
        for i in gl.static_range(len(codes)):
            load_by_tma(codes[i], [first, byte], landed, place, wanted & (which == i))
    load_by_tma(x, [row, term], landed, ring[0].index(stage), wanted)


@gluon.jit
def _grids(scales, step, GROUPS: gl.constexpr, GROUP: gl.constexpr, TERMS: gl.constexpr,
           WITH_ZEROS: gl.constexpr):
    """The scales of a step's groups. One with its zero point is a word."""
    if WITH_ZEROS:
        scales = scales.to(gl.pointer_type(gl.int32))
    grids = ()
    for group in gl.static_range(TERMS // GROUP):
        grids += (gl.load(scales + gl.minimum(step * (TERMS // GROUP) + group, GROUPS - 1)),)
    return grids


@gluon.constexpr_function
def _unpacking(codes, dtype):
    """PTX for two bytes. A code goes into the mantissa of the power of two whose last bit is 1."""
    kind, units = ("bf16x2", 0x43004300) if dtype.is_bf16() else ("f16x2", 0x64006400)
    start = "{ .reg .b32 a, b; cvt.u32.u16 a, $%d; prmt.b32 a, a, 0, 0x4140; "
    if codes.is_uint8():
        return start % 2 + (
            f"shr.b32 b, a, 4; lop3.b32 a, a, 0xF000F, {units}, 0xEA; "
            f"lop3.b32 b, b, 0xF000F, {units}, 0xEA; sub.rn.{kind} a, a, $4; "
            f"sub.rn.{kind} b, b, $4; mul.rn.{kind} a, a, $3; mul.rn.{kind} $1, b, $3; "
            "mov.b32 $0, a; }"
        )
    if codes.is_int8():  # The sign bit stands for -128.
        return start % 1 + (
            f"lop3.b32 b, a, 0x800080, {units}, 0xEA; lop3.b32 a, a, 0x7F007F, {units}, 0xEA; "
            f"sub.rn.{kind} a, a, b; mul.rn.{kind} $0, a, $2; }}"
        )
    widened = "{ .reg .b32 a, b; .reg .b16 c, d; cvt.rn.f16x2.e4m3x2 a, $1; "
    if dtype.is_bf16():
        widened += "mov.b32 {c, d}, a; cvt.f32.f16 a, c; cvt.f32.f16 b, d; "
        widened += "prmt.b32 a, a, b, 0x7632;"
    return widened + f" mul.rn.{kind} $0, a, $2; }}"


@gluon.jit
def _unpacked(codes, grid, dtype: gl.constexpr):
    """32 terms. The code is not pure, so it stays after the wait that frees its registers."""
    PTX: gl.constexpr = _unpacking(codes.dtype, dtype)
    codes = gl.convert_layout(codes, grid.type.layout.parent, assert_trivial=True)
    if codes.dtype == gl.uint8:
        scale = grid.to(gl.int16).to(dtype, bitcast=True)
        zero = (grid >> 16).to(gl.int16).to(dtype, bitcast=True)
        zero = (zero + (128.0 if dtype == gl.bfloat16 else 1024.0)).to(dtype)
        operands = [codes, scale[:, None], zero[:, None]]
        low, high = gl.inline_asm_elementwise(
            PTX, "=r,=r,h,r,r", operands, (scale.dtype, scale.dtype), False, 2)
        return _beside(low, high)
    else:
        return gl.inline_asm_elementwise(PTX, "=r,h,r", [codes, grid[:, None]], grid.dtype,
                                         False, 2)


@gluon.jit
def _beside(left, right):
    both = gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return gl.convert_layout(both, left.type.layout, assert_trivial=True)


@gluon.jit
def _split(tile, COUNT: gl.constexpr):
    """``COUNT`` pieces of columns. Each thread keeps its own registers, so nothing moves."""
    if COUNT == 1:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _split(left, COUNT // 2) + _split(right, COUNT // 2)


@gluon.jit
def _finish(
    epilogue: gl.constexpr, KINDS: gl.constexpr, PARTS: gl.constexpr,
    total, outputs, inputs, row, column, rows, end, WIDTH: gl.constexpr,
):
    """Turn the sums to rows by channels, in pieces of up to 64 rows, and apply the epilogue."""
    COLUMNS: gl.constexpr = total.shape[0] // PARTS
    ROWS: gl.constexpr = min(total.shape[1], 64)
    EACH: gl.constexpr = 8 if ROWS > 16 else 4
    LANES: gl.constexpr = min(COLUMNS // EACH, 32)
    TILE: gl.constexpr = gl.BlockedLayout([1, EACH], [32 // LANES, LANES], [gl.num_warps(), 1],
                                          [1, 0])
    PAIRS: gl.constexpr = gl.BlockedLayout([1, EACH, 2], [32 // LANES, LANES, 1],
                                           [gl.num_warps(), 1, 1], [2, 1, 0])
    pieces = _split(total, total.shape[1] // ROWS)
    across = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, TILE))[None, :]
    for piece in gl.static_range(len(pieces)):
        down = row + piece * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, TILE))[:, None]
        inside, places = (down < rows) & (across < end), down.to(gl.int64) * WIDTH + across
        if PARTS == 2:
            pairs = pieces[piece].reshape(2, COLUMNS, ROWS).permute(2, 1, 0)
            upper, lower = gl.convert_layout(pairs, PAIRS).split()
            values = (gl.convert_layout(upper, TILE), gl.convert_layout(lower, TILE))
        else:
            values = (gl.convert_layout(pieces[piece].permute(1, 0), TILE),)
        for i in gl.static_range(len(inputs)):
            values += (_read(inputs[i], KINDS[i], places, down, across, rows, end).to(gl.float32),)
        results = epilogue(*values)
        places += gl.program_id(1).to(gl.int64) * rows * WIDTH
        for i in gl.static_range(len(outputs)):
            gl.store(outputs[i] + places, results[i].to(outputs[i].dtype.element_ty), inside)


@gluon.jit
def _read(source, KIND: gl.constexpr, places, down, across, rows, end):
    if KIND == "tile":
        return gl.load(source + places, (down < rows) & (across < end), 0.0)
    elif KIND == "row":
        return gl.load(source + across, across < end, 0.0)
    elif KIND == "column":
        return gl.load(source + down, down < rows, 0.0)
    else:
        return gl.load(source)
