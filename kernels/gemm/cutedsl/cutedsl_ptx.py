"""Single instructions, and the names that differ between releases of CuTeDSL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm
from cutlass.cute.nvgpu import warpgroup

# How each dtype lies in memory.
ELEMENTS = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: Float32,
    torch.bool: cutlass.Int8,
}
K_MAJOR = (getattr(cute.nvgpu, "OperandMajorMode", None) or warpgroup.OperandMajorMode).K
GLOBAL = (getattr(cutlass, "AddressSpace", None) or cute.AddressSpace).gmem
_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l"}


def instruction(text: str, gives: Sequence[Any], *operands: Any, pure: bool = False) -> list[Any]:
    """Inline PTX. ``$0, $1, ...`` are the results, of the types ``gives``, then the operands."""
    types = [each.mlir_type for each in gives]
    packed = ir.Type.parse(f"!llvm.struct<({', '.join(map(str, types))})>") if gives[1:] else None
    constraints = [f"={_CONSTRAINTS[each]}" for each in gives]
    constraints += [_CONSTRAINTS[type(each)] for each in operands]
    result = llvm.inline_asm(
        packed if gives[1:] else next(iter(types), None),
        [each.ir_value() for each in operands],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
        is_align_stack=False,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if gives[1:]:
        return [each(llvm.extractvalue(types[i], result, [i])) for i, each in enumerate(gives)]
    return [each(result) for each in gives]


def keep_registers(count: int) -> None:
    instruction(f"setmaxnreg.dec.sync.aligned.u32 {count};", [])


def claim_registers(count: int) -> None:
    instruction(f"setmaxnreg.inc.sync.aligned.u32 {count};", [])


def pinned(value: Float32) -> Float32:
    """A copy that stays in its branch, where a plain one would become a chain of selects."""
    return instruction("mov.f32 $0, $1;", [Float32], value)[0]


def prefetch(pointer: cute.Pointer) -> None:
    instruction("prefetch.global.L2 [$0];", [], Int64(pointer.toint()))


def load_matrices(address: Int32) -> list[Int32]:
    text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return instruction(text, [Int32] * 4, address)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
    instruction(text, [], address, *words)


def divide(count: Int32 | int, by: Int32 | int) -> tuple[Any, Any]:
    """Quotient and remainder of numbers that are not negative, which spares the sign's fix-up."""
    if isinstance(count, int) and isinstance(by, int):
        return divmod(count, by)
    quotient = Int32(arith.divui(Int32(count).ir_value(), Int32(by).ir_value()))
    return quotient, Int32(arith.remui(Int32(count).ir_value(), Int32(by).ir_value()))


def registers(values: Iterable[Float32]) -> cute.Tensor:
    listed = list(values)
    tensor = cute.make_rmem_tensor(len(listed), Float32)
    for index, value in enumerate(listed):
        tensor[index] = value
    return tensor


def fragment(values: Iterable[Float32]) -> cute.TensorSSA:
    return registers(values).load()


def tma_map(*arguments: Any) -> list[Any]:
    """A TMA atom and its tensor of coordinates."""
    atom, coordinates = cute.nvgpu.cpasync.make_tiled_tma_atom(*arguments)
    return [atom, coordinates]
