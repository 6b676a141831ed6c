"""The epilogue of a tile, in subtiles of 16 x 32 that each warp takes at its own pace.

A thread has 16 elements of a subtile: element ``i`` lies in row ``lane // 4 + 8 * (i // 2 % 2)``
and column ``2 * (lane % 4) + 8 * (i // 4) + i % 2``. The generated function gets them as one
fragment for each argument.

Before the product, scalars, rows and columns are put in shared memory as float32. Tiles and
outputs of 16 bits pass by TMA through small rings that belong to one warp, so warps never wait for
each other. Others go straight between registers and global memory.

Unless the plan unrolls them, the subtiles are a loop, which keeps the code small whatever the
epilogue. Registers cannot be indexed, so each turn branches to copy its part of the accumulator.
"""

# CuTeDSL gives annotations a meaning of its own, so traced functions leave most of them out.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync, warpgroup

from .cutedsl_plan import (
    CONSUMERS,
    ROWS,
    SUBTILE_BYTES,
    SUBTILE_COLUMNS,
    SUBTILE_ROWS,
    THREADS,
    WARPS,
    Plan,
)
from .cutedsl_ptx import (
    divide,
    fragment,
    load_matrices,
    pinned,
    prefetch,
    registers,
    store_matrices,
    tma_map,
)

SUBTILE = (SUBTILE_ROWS, SUBTILE_COLUMNS)
FRAGMENT = SUBTILE_ROWS * SUBTILE_COLUMNS // 32
VECTORS = 3  # the first of the named barriers that guard the vectors, one for each consumer
INPUTS, OUTPUTS, LOADS, STORES = range(4)  # the parts of what ``describe`` returns


class Work(NamedTuple):
    """One warp's view of a tile."""

    block: Any
    tensors: Any
    warp: Int32
    done: Int32  # tiles that this warp has finished
    row: Int32  # counted in tiles
    column: Int32


def _subtile_layout(element):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW64, element)
    return cute.tile_to_shape(atom, SUBTILE, order=(0, 1))


def describe(plan: Plan, inputs, outputs):
    """The tensors and their TMA maps, as an argument of the kernel."""

    def tma(copy, matrix):
        layout = _subtile_layout(matrix.element_type)
        return tma_map(copy, matrix, layout, SUBTILE)

    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    loads = [tma(load, inputs[index]) for index in plan.signature.tma_inputs]
    stores = [tma(store, outputs[index]) for index in plan.signature.tma_outputs]
    return [inputs, outputs, loads, stores]


def _loaded(block):
    return cute.recast_ptr(block.shared + block.plan.offsets.loaded, dtype=Int64)


def init_barriers(block) -> None:
    if block.plan.signature.tma_inputs:
        for index in range(CONSUMERS * WARPS * block.plan.load_slots):
            cute.arch.mbarrier_init(_loaded(block) + index, 1)


def prepare(work: Work) -> None:
    """Fetch what the epilogue will read, so that it arrives during the product."""
    plan = work.block.plan
    if plan.signature.tma_inputs:
        for subtile in range(plan.load_slots):
            _request(work, subtile)
    for index, tensor in enumerate(work.tensors[INPUTS]):
        if index not in (*plan.signature.vectors, *plan.signature.tma_inputs):
            _prefetch(work, tensor)
    if plan.signature.vectors:
        _stage_vectors(work)


def _thread():
    return cute.arch.thread_idx()[0] & (THREADS - 1)


def _prefetch(work: Work, tensor) -> None:
    block = work.block
    row = cutlass.min(work.row * ROWS + _thread(), block.m - 1)
    for offset in range(0, block.plan.width, 1024 // tensor.element_type.width):
        column = cutlass.min(work.column * block.plan.width + offset, block.n - 1)
        prefetch(tensor.iterator + cute.crd2idx((row, column), tensor.layout))


def _vector(work: Work, index: int):
    """Where this consumer keeps the input ``index``."""
    plan = work.block.plan
    vectors = plan.signature.vectors
    start = cute.recast_ptr(work.block.shared + plan.offsets.vectors, dtype=Float32)
    number = divide(work.warp, WARPS)[0] * len(vectors) + vectors.index(index)
    return start + cute.assume(number * plan.vector_length, divby=2)


def _stage_vectors(work: Work) -> None:
    plan, staged = work.block.plan, []
    for index in plan.signature.vectors:
        tensor, is_row = work.tensors[INPUTS][index], plan.signature.kinds[index] == "row"
        first, length = (
            (work.column * plan.width, plan.width) if is_row else (work.row * ROWS, ROWS)
        )
        for offset in range(0, length, THREADS):
            at = cutlass.min(_thread() + offset, length - 1)
            value = tensor[cutlass.min(first + at, cute.size(tensor) - 1)]
            staged.append((_vector(work, index) + at, value))
    barrier = VECTORS + divide(work.warp, WARPS)[0]
    cute.arch.barrier(barrier_id=barrier, number_of_threads=THREADS)  # the last tile's are read
    for pointer, value in staged:
        cute.make_tensor(pointer, 1)[0] = value.to(Float32)
    cute.arch.barrier(barrier_id=barrier, number_of_threads=THREADS)


def _position(work: Work, subtile):
    """The subtile's row and column within its tile, counted in subtiles."""
    half, column = divide(subtile, work.block.plan.width // SUBTILE_COLUMNS)
    return half * WARPS + (work.warp & (WARPS - 1)), column


def _slot(work: Work, subtile, slots: int):
    """The subtile's slot among those of all warps, and the parity of its lap around the ring."""
    earlier = work.done * (work.block.plan.subtiles % (2 * slots))
    laps, slot = divide(earlier + subtile, slots)
    return work.warp * slots + slot, laps & 1


def _buffer(work: Work, side: int, number: int, slot):
    """The subtile in shared memory of the ``number``-th load or store."""
    offsets = work.block.plan.offsets
    start = work.block.shared + (offsets.loads if side == LOADS else offsets.stores)
    offset = (slot * len(work.tensors[side]) + number) * SUBTILE_BYTES
    return start + cute.assume(offset, divby=SUBTILE_BYTES)


def _transfer(work: Work, side: int, number: int, slot, subtile):
    """The TMA atom, and the subtile in shared and in global memory."""
    plan = work.block.plan
    atom, matrix = work.tensors[side][number]
    layout = _subtile_layout(cutlass.Float16)  # only the width counts
    start = cute.recast_ptr(_buffer(work, side, number, slot), layout.inner, cutlass.Float16)
    row, column = _position(work, subtile)
    row += work.row * (ROWS // SUBTILE_ROWS)
    column += work.column * (plan.width // SUBTILE_COLUMNS)
    return atom, *cpasync.tma_partition(
        atom,
        0,
        cute.make_layout(1),
        cute.group_modes(cute.make_tensor(start, layout.outer), 0, 2),
        cute.group_modes(cute.local_tile(matrix, SUBTILE, (row, column)), 0, 2),
    )


def _request(work: Work, subtile) -> None:
    slot, _ = _slot(work, subtile, work.block.plan.load_slots)
    barrier, count = _loaded(work.block) + slot, len(work.tensors[LOADS])
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, count * SUBTILE_BYTES)
    for number in range(count):
        atom, near, far = _transfer(work, LOADS, number, slot, subtile)
        cute.copy(atom, far, near, tma_bar_ptr=barrier)


def _matrix_rows(buffer):
    """This lane's address in the left and the right 16 columns, under the 64-byte swizzle."""
    lane = cute.arch.lane_idx()
    offset = (lane & 15) * 64 + ((lane >> 4) ^ ((lane >> 1) & 3)) * 16
    return [Int32(buffer.toint()) + each for each in (offset, offset ^ 32)]


def _corner(work: Work, subtile):
    """The row and column, within the tile, of this thread's first element of the subtile."""
    row, column = _position(work, subtile)
    lane = cute.arch.lane_idx()
    return row * SUBTILE_ROWS + (lane >> 2), column * SUBTILE_COLUMNS + (lane & 3) * 2


def _pairs(work: Work, subtile):
    """The row and column, in the whole output, of each of this thread's pairs of elements."""
    row, column = _corner(work, subtile)
    row, column = row + work.row * ROWS, column + work.column * work.block.plan.width
    return [(row + 8 * (pair % 2), column + 8 * (pair // 2)) for pair in range(FRAGMENT // 2)]


def _pair_at(start, offset):
    return cute.make_tensor(start + cute.assume(offset, divby=2), 2)


def _read(work: Work, index: int, subtile, slot):
    """This thread's elements of the input ``index``, as float32."""
    block, tensor = work.block, work.tensors[INPUTS][index]
    signature = block.plan.signature
    if index in signature.tma_inputs:
        words = cute.make_rmem_tensor(FRAGMENT // 2, Int32)
        left, right = _matrix_rows(_buffer(work, LOADS, signature.tma_inputs.index(index), slot))
        for at, word in enumerate(load_matrices(left) + load_matrices(right)):
            words[at] = word
        return cute.recast_tensor(words, tensor.element_type).load().to(Float32).reshape(FRAGMENT)
    row, column = _corner(work, subtile)
    if signature.kinds[index] == "tile":
        inside = [
            (cutlass.min(row, block.m - 1), cutlass.min(column, block.n - 2))
            for row, column in _pairs(work, subtile)
        ]
        offsets = [cute.crd2idx(at, tensor.layout) for at in inside]
        pairs = [_pair_at(tensor.iterator, offset).load() for offset in offsets]
        return fragment([pair[at].to(Float32) for pair in pairs for at in (0, 1)])
    vector = _vector(work, index)
    if signature.kinds[index] == "row":
        pairs = [
            _pair_at(vector, column + offset).load() for offset in range(0, SUBTILE_COLUMNS, 8)
        ]
        return fragment([pairs[at // 4][at % 2] for at in range(FRAGMENT)])
    values = [cute.make_tensor(vector, ROWS)[row + offset] for offset in (0, 8)]
    return fragment([values[at // 2 % 2] for at in range(FRAGMENT)])


@cute.jit
def _store_pair(block, tensor, row, column, pair):
    if (row < block.m) & (column < block.n):
        offset = cute.crd2idx((row, column), tensor.layout)
        cute.autovec_copy(pair, _pair_at(tensor.iterator, offset))


def _write(work: Work, index: int, subtile, slot, result) -> None:
    tensor, by_tma = work.tensors[OUTPUTS][index], work.block.plan.signature.tma_outputs
    if result.dtype is cutlass.Boolean:
        result = cute.where(result, cute.full_like(result, 1, tensor.element_type), cutlass.Int8(0))
    held = cute.make_rmem_tensor(FRAGMENT, tensor.element_type)
    held.store(result.reshape(FRAGMENT))
    if index in by_tma:
        words = cute.recast_tensor(held, Int32)
        rows = _matrix_rows(_buffer(work, STORES, by_tma.index(index), slot))
        for side, address in enumerate(rows):
            store_matrices(address, [words[4 * side + at] for at in range(4)])
    else:
        for pair, (row, column) in enumerate(_pairs(work, subtile)):
            _store_pair(work.block, tensor, row, column, cute.local_tile(held, (2,), (pair,)))


def _part(plan: Plan, accumulator, subtile: int):
    """This thread's elements of a subtile, from each half of the product."""
    half, column = divmod(subtile, plan.width // SUBTILE_COLUMNS)
    first = half * plan.columns // 2 + column * FRAGMENT
    starts = [first + each * plan.width // 2 for each in range(plan.halves)]
    return [accumulator[start + at] for start in starts for at in range(FRAGMENT)]


@cute.jit
def _pick(plan, accumulator, subtile, low, high, part):
    """Copy the elements of ``subtile``, which lies in ``range(low, high)``, to ``part``."""
    middle = (low + high) // 2
    if cutlass.const_expr(high - low == 1):
        cute.autovec_copy(registers(map(pinned, _part(plan, accumulator, low))), part)
    else:
        if subtile < middle:
            _pick(plan, accumulator, subtile, low, middle, part)
        else:
            _pick(plan, accumulator, subtile, middle, high, part)


@cute.jit
def _refill(work, subtile):
    if subtile < work.block.plan.subtiles:
        _request(work, subtile)


def _run(work: Work, subtile, part) -> None:
    block, plan = work.block, work.block.plan
    slot, phase = _slot(work, subtile, plan.load_slots)
    if plan.signature.tma_inputs:
        cute.arch.mbarrier_wait(_loaded(block) + slot, phase)
    inputs = [_read(work, index, subtile, slot) for index in range(len(plan.signature.kinds))]
    halves = [cute.local_tile(part, (FRAGMENT,), (half,)) for half in range(plan.halves)]
    results = block.epilogue(*(half.load().reshape(FRAGMENT) for half in halves), *inputs)

    slot, _ = _slot(work, subtile, plan.store_slots)
    cute.arch.cp_async_bulk_wait_group(plan.store_slots - 1, read=True)
    cute.arch.sync_warp()
    for index, result in enumerate(results if isinstance(results, tuple) else [results]):
        _write(work, index, subtile, slot, result)
    # TMA may now read what the warp has written, and overwrite what it has read.
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()
    for number in range(len(plan.signature.tma_outputs)):
        cute.copy(*_transfer(work, STORES, number, slot, subtile))
    cute.arch.cp_async_bulk_commit_group()
    if plan.signature.tma_inputs:
        _refill(work, Int32(subtile + plan.load_slots))


@cute.jit
def finish(work, accumulator):
    plan = work.block.plan
    for early in cutlass.range_constexpr(plan.unrolled):
        _run(work, early, registers(_part(plan, accumulator, early)))
    if cutlass.const_expr(plan.unrolled < plan.subtiles):
        for subtile in cutlass.range(plan.unrolled, plan.subtiles, unroll=1):
            part = cute.make_rmem_tensor(plan.halves * FRAGMENT, Float32)
            _pick(plan, accumulator, subtile, plan.unrolled, plan.subtiles, part)
            _run(work, subtile, part)
