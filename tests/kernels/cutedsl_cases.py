"""Epilogues that between them take every path of the CuTeDSL product."""

import torch

from fxsurgery.epilogue.builder import Builder
from fxsurgery.epilogue.expression import OPERATIONS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_SUM = "; ".join(f"t{index} = add(t{index - 1}, tile{index})" for index in range(1, 8))

# The text, the dtype of the product's operands, and the dtypes of the inputs.
CASES = {
    "gelu": (
        "v1; t0 = add(acc, row0); t1 = gelu(t0); t2 = add(t1, tile1); return bf16 t2",
        BF16,
        (BF16, BF16),
    ),
    "gated": ("v1; t0 = silu(acc); t1 = mul(t0, acc2); return bf16 t1", BF16, ()),
    "gated with inputs": (
        "v1; t0 = add(acc, row0); t1 = gelu_tanh(t0); t2 = add(acc2, row1); t3 = mul(t1, t2); "
        "t4 = add(t3, tile2); return f16 t1, f16 t4",
        F16,
        (F16, F32, F16),
    ),
    "every kind and dtype": (
        "v1; t0 = add(acc, column0); t1 = mul(t0, scalar1); t2 = sub(t1, tile2); "
        "t3 = ne(tile3, 0.0); t4 = where(t3, t2, tile4); t5 = mul(t4, row5); "
        "t6 = gt(t5, 99.0); t7 = xor(t3, t6); return f16 t2, bool t7, f32 t5, bf16 acc",
        F16,
        (BF16, F32, F32, torch.bool, F16, torch.bool),
    ),
    "most tiles": (
        f"v1; t0 = add(acc, tile0); {_SUM}; return bf16 t0, bf16 t3, f16 t5, bf16 t7",
        BF16,
        (BF16, F16) * 4,
    ),
}


def _results(builder, names):
    """Each operation's result, on ``acc * tile0`` and further tiles."""
    first, second, third = (builder.input(f"b{index}", "tile") for index in range(3))
    first = builder.apply("mul", builder.accumulators[0], first)
    truths = [builder.apply("lt", first, second), builder.apply("gt", third, 0.0)]
    for name in names:
        pools = {"n": [first, second, third], "t": list(truths)}
        yield builder.apply(name, *(pools[letter].pop(0) for letter in OPERATIONS[name].takes))


def applying(names):
    """An epilogue with one output for each operation."""
    builder = Builder()
    results = zip(_results(builder, names), names, strict=True)
    return builder.finish([(v, torch.bool if v.is_truth else F32, name) for v, name in results])


def every_operation():
    builder = Builder()
    total = builder.accumulators[0]
    for value in _results(builder, OPERATIONS):
        total = builder.apply("add", total, builder.number(value))
    return builder.finish([(total, BF16, "total")])
