"""``epilogue(x @ weight.T, ...)`` on Hopper, with the epilogue hidden behind the next product.

One block stays on each multiprocessor and has three warpgroups.

- The producer is one warp. It streams 64 terms at a time of ``x`` and ``weight`` through a ring
  of stages with TMA. The two blocks of a cluster work on tiles one above the other, so each
  loads half of the weights and multicasts it. When M is small they go abreast and share ``x``.
- Two consumers take the block's tiles in turn. Each has a whole accumulator, of 128 x 192, 160 or
  128, so while one runs its epilogue the other keeps the tensor cores busy. A named barrier passes
  the turn as soon as the last WGMMA of a tile is issued.

Stage ``i`` has two mbarriers. ``full`` completes when its bytes have landed. ``empty`` completes
when the four warps that read it have let go, in every block of the cluster, since the next load
writes to them all. The ring runs on from tile to tile, so the block's ``t``-th tile starts at
position ``t * ceil(K / 64)``. Parity tells only adjacent phases apart; the turn keeps a consumer
from waiting further ahead than that.

Tiles go in bands of rows, down the band first, so that the blocks running together read few
distinct rows and weights, and find them in L2.

A gated product stacks rows from both halves of the weight in one stage. One WGMMA makes both
accumulators, and a thread finds matching elements of the two in its own registers.

M, N, K and the strides are arguments. TMA reads zeros beyond the edges and drops writes there,
which also serves the spare block of a cluster when the number of tiles is odd.

``cutedsl_epilogue`` runs the epilogue, ``cutedsl_plan`` lays out shared memory, ``cutedsl_cache``
compiles, and ``cutedsl_launch`` launches. All keep to what CuTeDSL 4.3.5 has.
"""

# CuTeDSL gives annotations a meaning of its own, so traced functions leave most of them out.
# mypy: allow-untyped-defs, allow-incomplete-defs

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int16, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from .cutedsl_epilogue import Work, describe, finish, init_barriers, prepare
from .cutedsl_plan import BAND, CLUSTER, CONSUMERS, ROWS, TERMS, THREADS, WARPS, Plan
from .cutedsl_ptx import ELEMENTS, GLOBAL, K_MAJOR, claim_registers, divide, keep_registers, tma_map

STACKED, ABREAST = (CLUSTER, 1), (1, CLUSTER)  # a cluster's blocks along M and N
TURN = 1  # the first of the named barriers that pass the turn, one for each consumer


class Block(NamedTuple):
    """What every warp of a block knows."""

    plan: Plan
    epilogue: Callable[..., Any]
    m: Int32
    n: Int32
    steps: Int32  # stages in a tile's product
    tiles: Int32  # that this block computes
    cluster: tuple[Int32, Int32]  # blocks along M and N
    place: tuple[Int32, Int32]  # in its cluster
    shared: cute.Pointer
    full: cute.Pointer
    empty: cute.Pointer


@cute.jit
def launch(plan: cutlass.Constexpr, epilogue: cutlass.Constexpr, table, stream: CUstream):
    """``table`` points to integers on the host, which cost far less to pass than tensors.

    They are the two of ``choose_grid``, M, N, K, and an address and a row stride for each tensor.
    """
    clusters, stacked, m, n, k = [Int32(_word(table, index)) for index in (0, 1, 2, 3, 4)]
    x, weights, inputs, outputs = _matrices(plan, m, n, k, table + 5)
    _kernel(
        plan,
        epilogue,
        (stacked, m, n, k),
        [_operand_maps(plan, x, weights, cluster) for cluster in (STACKED, ABREAST)],
        describe(plan, inputs, outputs),
    ).launch(
        grid=(clusters * CLUSTER, 1, 1),
        block=((CONSUMERS + 1) * THREADS, 1, 1),
        cluster=(CLUSTER, 1, 1),
        smem=plan.offsets.end,
        min_blocks_per_mp=1,
        stream=stream,
    )


def _word(table, index: int):
    return cute.make_tensor(table + index, 1)[0]


def _matrices(plan: Plan, m, n, k, table):
    signature = plan.signature
    pairs = ((_word(table, at), _word(table, at + 1)) for at in itertools.count(0, 2))

    def take(dtype, shape):
        address, stride = next(pairs)
        start = cute.make_ptr(ELEMENTS[dtype], address, GLOBAL, assumed_align=16)
        strides = (cute.assume(Int64(stride), divby=4), 1)[-len(shape) :]
        return cute.make_tensor(start, cute.make_layout(shape, stride=strides))

    shapes = {"scalar": (1,), "row": (n,), "column": (m,), "tile": (m, n)}
    inputs = zip(signature.input_dtypes, signature.kinds, strict=True)
    return (
        take(signature.dtype, (m, k)),
        [take(signature.dtype, (n, k)) for _ in range(plan.halves)],
        [take(dtype, shapes[kind]) for dtype, kind in inputs],
        [take(dtype, (m, n)) for dtype in signature.output_dtypes],
    )


def _operand_layout(element, shape):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, element)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def _operand_map(matrix, rows: int, sharers: int):
    load = (
        cpasync.CopyBulkTensorTileG2SMulticastOp()
        if sharers > 1
        else cpasync.CopyBulkTensorTileG2SOp()
    )
    layout = _operand_layout(matrix.element_type, (rows, TERMS))
    return tma_map(load, matrix, layout, (rows, TERMS), sharers)


def _operand_maps(plan: Plan, x, weights, cluster: tuple[int, int]):
    maps = [_operand_map(weight, plan.width, cluster[0]) for weight in weights]
    return [_operand_map(x, ROWS, cluster[1]), *maps]


def _ring(block: Block, offset: int, rows: int, count: int):
    """``count`` swizzled matrices of ``rows`` x 64, from ``offset`` in shared memory."""
    element = ELEMENTS[block.plan.signature.dtype]
    layout = _operand_layout(element, (rows, TERMS, count))
    return cute.make_tensor(
        cute.recast_ptr(block.shared + offset, layout.inner, element), layout.outer
    )


@cute.kernel
def _kernel(plan: cutlass.Constexpr, epilogue: cutlass.Constexpr, sizes, operands, tensors):
    block = _block(plan, epilogue, *sizes)
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    if warp == 0:
        for operand in cutlass.range_constexpr(1 + plan.halves):
            cpasync.prefetch_descriptor(operands[0][operand][0])
        with cute.arch.elect_one():
            for stage in cutlass.range_constexpr(plan.stages):
                cute.arch.mbarrier_init(block.full + stage, 1)
                cute.arch.mbarrier_init(block.empty + stage, WARPS * CLUSTER)
            init_barriers(block)
    cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()

    if warp < CONSUMERS * WARPS:
        claim_registers(240)
        _consume(block, tensors, warp)
    else:
        keep_registers(24)
        if warp == CONSUMERS * WARPS:
            if block.cluster[0] == CLUSTER:
                _produce(block, STACKED, operands[0])
            else:
                _produce(block, ABREAST, operands[1])


def _cover(count, by):
    return divide(count + by - 1, by)[0]


def _cluster_tiles(plan: Plan, cluster, m, n):
    """How many tiles of a whole cluster cover M, and how many N."""
    return _cover(m, ROWS * cluster[0]), _cover(n, plan.width * cluster[1])


def _block(plan: Plan, epilogue, stacked, m, n, k) -> Block:
    cluster = (stacked, CLUSTER + 1 - stacked)
    down, across = _cluster_tiles(plan, cluster, m, n)
    tiles = _cover(down * across - cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0])
    place = divide(cute.arch.block_idx_in_cluster(), stacked)[::-1]
    shared = cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024)
    full, empty = (
        cute.recast_ptr(shared + offset, dtype=Int64)
        for offset in (plan.offsets.full, plan.offsets.empty)
    )
    return Block(plan, epilogue, m, n, _cover(k, TERMS), tiles, cluster, place, shared, full, empty)


def _locate(block: Block, tile):
    """The row and the column, counted in tiles, of the block's ``tile``-th."""
    plan = block.plan
    down, across = _cluster_tiles(plan, block.cluster, block.m, block.n)
    index = cute.arch.cluster_idx()[0] + tile * cute.arch.cluster_dim()[0]
    band, within = divide(index, BAND * across)
    column, row = divide(within, cutlass.min(down - band * BAND, BAND))
    row += band * BAND
    return row * block.cluster[0] + block.place[0], column * block.cluster[1] + block.place[1]


@cute.jit
def _advance(plan, stage, phase):
    stage += 1
    if stage == plan.stages:
        stage, phase = Int32(0), phase ^ 1
    return stage, phase


def _loader(operand, ring, sharers: int):
    """A function that loads this block's share of a stage, for all ``sharers``."""
    atom, matrix = operand
    tiled = cute.local_tile(matrix, (cute.size(ring, mode=[0]), TERMS), (None, None))
    targets, sources = cpasync.tma_partition(
        atom,
        cute.arch.block_idx_in_cluster() if sharers > 1 else 0,
        cute.make_layout(sharers),
        cute.group_modes(ring, 0, 2),
        cute.group_modes(tiled, 0, 2),
    )
    options = {"mcast_mask": Int16((1 << sharers) - 1)} if sharers > 1 else {}

    def load(tile, step, slot, barrier):
        source, target = sources[None, tile, step], targets[None, slot]
        cute.copy(atom, source, target, tma_bar_ptr=barrier, **options)

    return load


def _load_stage(block: Block, loaders, row, column, step, stage) -> None:
    plan, barrier = block.plan, block.full + stage
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, (ROWS + plan.columns) * TERMS * 2)
    loaders[0](row, step, stage, barrier)
    for half, load in enumerate(loaders[1:]):
        load(column, step, stage * plan.halves + half, barrier)


@cute.jit
def _produce(block, cluster, operands):
    plan = block.plan
    x_ring = _ring(block, plan.offsets.x, ROWS, plan.stages)
    weight_ring = _ring(block, plan.offsets.weight, plan.width, plan.stages * plan.halves)
    loaders = [_loader(operands[0], x_ring, cluster[1])]
    loaders += [_loader(weight, weight_ring, cluster[0]) for weight in operands[1:]]
    stage, phase = Int32(0), Int32(1)  # a new barrier's previous phase counts as complete
    for tile in cutlass.range(block.tiles, unroll=1):
        row, column = _locate(block, tile)
        for step in cutlass.range(block.steps, unroll=1):
            cute.arch.mbarrier_wait(block.empty + stage, phase)
            _load_stage(block, loaders, row, column, step, stage)
            stage, phase = _advance(plan, stage, phase)
    # The other block still arrives on these barriers, so this one must outlive that.
    for _ in cutlass.range(plan.stages, unroll=1):
        cute.arch.mbarrier_wait(block.empty + stage, phase)
        stage, phase = _advance(plan, stage, phase)


@cute.jit
def _consume(block, tensors, warp):
    plan = block.plan
    consumer = warp // WARPS
    for tile in cutlass.range(consumer, block.tiles, CONSUMERS, unroll=1):
        row, column = _locate(block, tile)
        work = Work(block, tensors, warp, tile // CONSUMERS, row, column)
        prepare(work)
        accumulator = cute.make_rmem_tensor(((2, 2, plan.columns // 8), ROWS // 64, 1), Float32)
        accumulator.fill(0.0)
        if tile > 0:
            cute.arch.barrier(barrier_id=TURN + consumer, number_of_threads=2 * THREADS)
        last = _multiply(block, accumulator, tile)
        if tile + 1 < block.tiles:
            cute.arch.barrier_arrive(barrier_id=TURN + 1 - consumer, number_of_threads=2 * THREADS)
        warpgroup.wait_group(0)
        _release(block, last, True)
        finish(work, accumulator)
    cute.arch.cp_async_bulk_wait_group(0, read=True)


def _multiplier(block: Block):
    """The WGMMA, and its descriptors of each stage of ``x`` and of the weight."""
    plan = block.plan
    element, shape = ELEMENTS[plan.signature.dtype], (64, plan.columns, 16)
    mma = cute.make_tiled_mma(
        warpgroup.MmaF16BF16Op(
            element, Float32, shape, warpgroup.OperandSource.SMEM, K_MAJOR, K_MAJOR
        )
    )
    mma.set(warpgroup.Field.ACCUMULATE, True)
    x = mma.get_slice(0).partition_A(_ring(block, plan.offsets.x, ROWS, plan.stages))
    weight = _ring(block, plan.offsets.weight, plan.columns, plan.stages)
    return mma, mma.make_fragment_A(x), mma.make_fragment_B(mma.get_slice(0).partition_B(weight))


@cute.jit
def _multiply(block, accumulator, tile):
    """Issue a tile's product. Returns its last stage, which is still being read."""
    plan = block.plan
    mma, x, weight = _multiplier(block)
    laps, stage = divide(tile * divide(block.steps, 2 * plan.stages)[1], plan.stages)
    phase, previous = laps & 1, stage
    for step in cutlass.range(block.steps, unroll=1):
        cute.arch.mbarrier_wait(block.full + stage, phase)
        warpgroup.fence()
        for terms in cutlass.range_constexpr(TERMS // 16):
            at = (None, None, terms, stage)
            cute.gemm(mma, accumulator, x[at], weight[at], accumulator)
        warpgroup.commit_group()
        warpgroup.wait_group(1)
        _release(block, previous, step > 0)
        previous = stage
        stage, phase = _advance(plan, stage, phase)
    return previous


@cute.jit
def _release(block, stage, wanted):
    lane = cute.arch.lane_idx()
    if (lane < CLUSTER) & wanted:
        cute.arch.mbarrier_arrive(block.empty + stage, lane)
